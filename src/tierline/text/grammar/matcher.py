"""Compiles and follows a grammar with llguidance. This runs in a sandboxed worker."""

import contextlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from tierline.errors import InputError
from tierline.text.grammar.json_schema import enforceable
from tierline.text.grammar.token_table import TokenTable

# With free whitespace, a model can pad its JSON until it runs out of tokens. These also replace a
# schema's own options, with which it could have keywords ignored.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_VALUE = "no value fits the schema; check for a $ref that has no way out, and for contradictions"
_DRAFT_SECONDS = 0.003  # a slow grammar gets short drafts, or the engine would not wait for it
_TOO_COMPLEX = "a pattern or a length limit is too complex"
# llguidance's complaints about its own parts and options, and what each means for a schema.
_MEANINGS = {
    "NoExtension": _NO_VALUE,
    "look-around": "a pattern looks ahead or behind, as (?=, (?! and (?<= do; write it without",
    "lookarounds": r"a pattern has \b, or has ^ or $ elsewhere than at its ends",
    "Regex is empty": "no string fits a pattern together with its other limits",
    "oneOf constraints": "the alternatives of a oneOf may overlap; use anyOf",
    "fuel|lexer|Unable to determine|too many (states|expressions)": _TOO_COMPLEX,
    "[Tt]oo many items|items_in_row|step_max_items|row has": "the schema has too many alternatives",
    "stack level|too (big|large|deep)|[Rr]ecursion": "the schema is too large or too deeply nested",
}


class Source(NamedTuple):
    """A grammar in llguidance's Lark syntax."""

    rules: Sequence[str]
    schemas: Mapping[str, Any]  # of the other rules, by name; each is JSON on one line
    grammars: Mapping[str, str] = {}  # a client's own, in Lark or GBNF, which rules name as @name


class Step(NamedTuple):
    choice: int
    tokens: Sequence[int]
    drafts: Sequence[int] = ()  # these are only tried
    ended: Sequence[int] = ()  # other choices, which can be forgotten


def _explained(error: str) -> str:
    # The place in our own grammar and the listing of that mean nothing to a client.
    error = re.split(r"\n *\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0]
    error = " ".join(re.sub("failed to compile JSON schema: |<non-verbose/>", "", error).split())
    error = re.sub(r"Unimplemented keys: \[(.*?)\]", r"the keyword \1 is not supported", error)
    if error.startswith("regex parse error"):
        error = f"a pattern cannot be read: {error.rpartition(' error: ')[2]}"
    meanings = (meaning for sign, meaning in _MEANINGS.items() if re.search(sign, error[:80]))
    return next(meanings, error[:300])


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise InputError(f"the grammar is neither Lark nor GBNF ({str(error)[:200]})") from None


def _without_leading_space(part: Any) -> Any:
    if isinstance(part, list):
        return [kept for item in part if (kept := _without_leading_space(item)) is not None]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return None
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, _without_leading_space(value)) for key, value in part.items()}


class _Encoder:
    """Left alone, llguidance takes any added <token> for a special one, which text cannot hold.

    It would also spell a schema's strings with special tokens where they match.
    """

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        self.tokens, self.special_token_ids = table.tokens, table.special_tokens
        self.eos_token_id = table.end_tokens[0]
        plain = json.loads(table.description)
        # Text goes on from earlier text, so it gets no leading space.
        for part in ("normalizer", "pre_tokenizer"):
            plain[part] = _without_leading_space(plain[part])
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(plain))
        self._tokenizer.encode_special_tokens = True

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class Matchers:
    """One grammar, and the place in it of each of a request's choices."""

    def __init__(self, table: TokenTable) -> None:
        if not table.end_tokens:
            raise InputError("the model has no end token with which to close the output")
        try:
            wrapper = TokenizerWrapper(_Encoder(table))
            self._tokenizer = LLTokenizer(wrapper, eos_token=table.end_tokens)
        except ValueError as error:
            raise InputError(f"llguidance cannot read this tokenizer: {error}") from None
        self._mask_bytes = -(-table.size // 8)
        self._by_choice: dict[int, LLMatcher] = {}

    def __call__(self, message: Source | Sequence[Step]) -> list[bytes] | InputError:
        """The masks of the tokens that may come next: the first, or those after each step.

        A step's masks are joined: one after its tokens, and one after each draft that is allowed.
        """
        try:
            if isinstance(message, Source):
                return [self._compile(message)]
            return [self._advance(*step) for step in message]
        except InputError as error:
            return error

    def _compile(self, source: Source) -> bytes:
        rules = list(source.rules)
        for name, schema in source.schemas.items():
            enforced = {**enforceable(schema), "x-guidance": _JSON_OPTIONS}
            rules.append(f"{name}: %json {json.dumps(enforced, ensure_ascii=False)}")
        given = [{"name": n, "lark_grammar": _as_lark(text)} for n, text in source.grammars.items()]
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *given]})
        limits = LLParserLimits(verbose_errors=False)
        self._at_start = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return self._mask(self._at_start)

    def _advance(
        self, choice: int, tokens: Sequence[int], drafts: Sequence[int], ended: Sequence[int]
    ) -> bytes:
        for other in ended:
            self._by_choice.pop(other, None)
        if choice not in self._by_choice:
            self._by_choice[choice] = self._at_start.deep_copy()
        matcher = self._by_choice[choice]
        matcher.consume_tokens(list(tokens))
        deadline, masks = time.thread_time() + _DRAFT_SECONDS, [self._mask(matcher)]
        trial = matcher.deep_copy() if drafts else matcher
        with contextlib.suppress(InputError):  # a fault counts only if the output gets there
            for token in drafts:
                if not masks[-1][token // 8] >> token % 8 & 1 or time.thread_time() > deadline:
                    break
                trial.consume_token(token)
                masks.append(self._mask(trial))
        return b"".join(masks)

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask = matcher.compute_bitmask()[: self._mask_bytes]
        if matcher.is_error():
            raise InputError(_explained(matcher.get_error()))
        return mask
