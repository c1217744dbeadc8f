"""Holds an output to a grammar, with llguidance."""

import copy
import json
import re
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import tokenizers
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tierline.errors import InputError
from tierline.text.json_schema import enforceable
from tierline.text.tokenizer import Tokenizer

_LARGE_GRAMMAR = 4096  # characters. A token's cost can grow with the cube of a schema's size
# With free whitespace, a model can pad its JSON until it runs out of tokens. These also replace a
# schema's own options, with which it could have keywords ignored.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule for JSON on one line."""
    own = {**enforceable(schema), "x-guidance": _JSON_OPTIONS}
    return f"%json {json.dumps(own, ensure_ascii=False)}"


def _brief(error: str) -> str:
    """Without the place in our own grammar and the listing of that."""
    error = re.split(r"\n *\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0]
    return " ".join(re.sub("Enable 'coerce_one_of'.*", "Use anyOf", error).split())[:300]


class _TokenTable:
    """Left alone, llguidance takes any added <token> for a special one, which text cannot hold.

    It would also spell a schema's strings with special tokens where they match.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_token: int) -> None:
        description, size = tokenizer.as_json(), max(size, tokenizer.vocab_size)
        read = LLTokenizer(description, size, end_token, slices=[])
        self.tokens = [read.decode_bytes([token]) for token in range(size)]
        self.special_token_ids = [*tokenizer.special_tokens, *range(tokenizer.vocab_size, size)]
        self.eos_token_id = end_token
        plain = json.loads(description)
        # Text goes on from earlier text, so it gets no leading space.
        for part in ("normalizer", "pre_tokenizer"):
            plain[part] = _without_leading_space(plain[part])
        self._encoder = tokenizers.Tokenizer.from_str(json.dumps(plain))
        self._encoder.encode_special_tokens = True

    def __call__(self, text: str) -> list[int]:
        return list(self._encoder.encode(text, add_special_tokens=False).ids)


def _without_leading_space(part: Any) -> Any:
    if isinstance(part, list):
        return [kept for own in part if (kept := _without_leading_space(own)) is not None]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return None
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, _without_leading_space(value)) for key, value in part.items()}


class _Consumer(threading.local):
    """llguidance keeps the GIL while a matcher takes a token, unless two do so at once."""

    def __init__(self, tokens: LLTokenizer) -> None:
        self._executor, self._dead_matcher = LLExecutor(1), LLMatcher(tokens, "", log_level=0)

    def consume(self, matcher: LLMatcher, token: int) -> None:
        self._executor.consume_token_par([(matcher, token), (self._dead_matcher, token)])


@dataclass(eq=False)
class Family:
    """What a guide shares with its forks."""

    is_large: bool  # so that a single token could take long, however quick the others were
    was_slow: bool = False


class Guide:
    """One output's place in a grammar."""

    def __init__(
        self, matcher: LLMatcher, vocab_size: int, consumer: _Consumer, family: Family
    ) -> None:
        self._matcher, self._mask_bytes, self._consumer = matcher, -(-vocab_size // 8), consumer
        self.family = family
        self.mask = b""  # as a Draw takes it
        if error := self._look_ahead():
            raise InputError(error)

    def advance(self, token: int, release_gil: bool = False) -> str | None:
        """Returns an error if the output cannot go on."""
        if release_gil:
            self._consumer.consume(self._matcher, token)
        else:
            self._matcher.consume_token(token)
        error = self._look_ahead()
        return error and f"the grammar cannot be followed further: {error}"

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _look_ahead(self) -> str | None:
        self.mask = self._matcher.compute_bitmask()[: self._mask_bytes]
        return _brief(self._matcher.get_error()) if self._matcher.is_error() else None


class Vocabulary:
    """The tokens as bytes. It takes a moment to build."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        """`size` is the model's, which may differ from the tokenizer's."""
        self._size, self._has_end = size, bool(end_tokens)
        try:
            ends = sorted(end_tokens) or [0]
            table = _TokenTable(tokenizer, size, ends[0])
            table.special_token_ids += ends if end_tokens else ()
            self._tokens = LLTokenizer(TokenizerWrapper(table), eos_token=ends)
        except ValueError as error:
            raise InputError(f"llguidance cannot read this tokenizer: {error}") from None
        self._bytes, self._consumer = table.tokens, _Consumer(self._tokens)
        self._special = {table.tokens[token] for token in table.special_token_ids}

    def bytes_of(self, token: int) -> bytes:
        return self._bytes[token]

    def is_special(self, text: str) -> bool:
        """Whether a grammar has to name the text as a token, because no string would match it."""
        return text.encode() in self._special

    def guide(self, lark: str) -> Guide:
        if not self._has_end:
            raise InputError("the model has no end token with which to close the output")
        limits = LLParserLimits(verbose_errors=False)
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        return Guide(matcher, self._size, self._consumer, Family(len(lark) > _LARGE_GRAMMAR))
