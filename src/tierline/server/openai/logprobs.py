"""Log-probabilities in the two shapes of the API."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from tierline.config.sampling import SamplingParams
from tierline.outputs import Logprob, RequestOutput
from tierline.text.detokenizer import Detokenizer
from tierline.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
Scored = Iterable[tuple[int, dict[int, Logprob] | None]]
Spellings = Callable[[int], bytes]


def _label(raw: bytes) -> str:
    """Parts of characters stay distinct."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _value(score: Logprob) -> float:
    return max(score.logprob, _LOWEST)


def _ranked(scores: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: item[1].rank)


def for_prompt(output: RequestOutput) -> list[dict[int, Any] | None]:
    """In vLLM's shape."""
    return [
        scores and {token: replace(s, logprob=_value(s)) for token, s in scores.items()}
        for scores in output.prompt_logprobs or ()
    ]


class TextOffsets:
    """Where each token's text starts, counted in characters from `start`."""

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], skip_special: bool, start: int = 0
    ) -> None:
        self._tokenizer, self._length = tokenizer, start
        self._detokenizer = Detokenizer(tokenizer, before, skip_special)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _detokenizer=copy.copy(self._detokenizer))
        return twin

    def add(self, token: int) -> int:
        piece = self._detokenizer.add(token)
        self._length += len(piece)
        # Earlier bytes that turn out not to be a character come out with this token.
        spelt = self._tokenizer.spelling(token).lstrip(_INCOMPLETE)
        broken = (
            len(piece) - len(piece.lstrip(_INCOMPLETE)) if spelt and piece.endswith(spelt) else 0
        )
        return self._length - len(piece) + broken


class Scores:
    def __init__(self, spellings: Spellings, params: SamplingParams) -> None:
        self._bytes_of, self._listed = spellings, params.logprobs or 0

    def for_completion(self, scored: Scored) -> dict[str, Any]:
        tokens, logprobs, likeliest = [], [], []
        for token, scores in scored:
            tokens.append(_label(self._bytes_of(token)))
            logprobs.append(_value(scores[token]) if scores else None)
            listed = {_label(self._bytes_of(t)): _value(s) for t, s in _ranked(scores or {})}
            likeliest.append(listed or None)
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": likeliest}

    def for_chat(self, scored: Scored) -> dict[str, Any]:
        content = [
            self._entry(token, scores[token])
            | {"top_logprobs": [self._entry(*item) for item in _ranked(scores)[: self._listed]]}
            for token, scores in scored
            if scores
        ]
        return {"content": content}

    def _entry(self, token: int, score: Logprob) -> dict[str, Any]:
        raw = self._bytes_of(token)
        return {"token": _label(raw), "logprob": _value(score), "bytes": list(raw)}
