"""Holds an output to a grammar, with llguidance."""

import copy
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tierline.errors import InputError
from tierline.text.tokenizer import Tokenizer

# With free whitespace, a model can pad its JSON until it runs out of tokens. These also replace a
# schema's own options, with which it could have keywords ignored.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule for JSON on one line."""
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}"


def _brief(error: str) -> str:
    """Without the place in our own grammar, and the listing of that."""
    return re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])[:300]


class Guide:
    """One output's place in a grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._mask_bytes = matcher, -(-vocab_size // 8)
        self.mask = b""  # as a Draw takes it
        if error := self._look_ahead():
            raise InputError(error)

    def advance(self, token: int) -> str | None:
        """Returns an error if the output cannot go on."""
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
            self._tokens = LLTokenizer(
                tokenizer.as_json(), max(size, tokenizer.vocab_size), sorted(end_tokens) or None
            )
        except ValueError as error:
            raise InputError(f"llguidance cannot read this tokenizer: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def is_special(self, text: str) -> bool:
        """Whether a grammar has to name the text as a token, because no string would match it."""
        tokens = self._tokens.tokenize_str(text, parse_special=True)
        return len(tokens) == 1 and self._tokens.is_special_token(tokens[0])

    def guide(self, lark: str) -> Guide:
        if not self._has_end:
            raise InputError("the model has no end token with which to close the output")
        limits = LLParserLimits(verbose_errors=False)
        grammar = LLMatcher.grammar_from_lark(lark)
        return Guide(LLMatcher(self._tokens, grammar, log_level=0, limits=limits), self._size)
