"""Log-probabilities in the two shapes of the API."""

import codecs
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from tierline.config.sampling import SamplingParams
from tierline.outputs import Logprob

_LOWEST = -9999.0  # JSON has no infinity
Scored = Iterable[tuple[int, dict[int, Logprob] | None]]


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


class Spellings(NamedTuple):
    bytes_of: Callable[[int], bytes]
    special_tokens: Container[int]


class Scores:
    """Of one choice."""

    def __init__(self, spellings: Spellings, params: SamplingParams) -> None:
        self._bytes_of, self._special_tokens = spellings
        self._listed, self._skips_special = params.logprobs or 0, params.skip_special_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def for_completion(self, scored: Scored, echo: str) -> dict[str, Any]:
        tokens, own, likeliest, offsets = [], [], [], []
        for token, scores in scored:
            raw = self._bytes_of(token)
            tokens.append(_label(raw))
            own.append(_value(scores[token]) if scores else None)
            listed = {_label(self._bytes_of(t)): _value(s) for t, s in _ranked(scores or {})}
            likeliest.append(listed or None)
            offsets.append(self._offset)
            echoing = self._offset < len(echo)
            shown = (
                echo.startswith(tokens[-1], self._offset) if echoing else not self._skips_special
            )
            if shown or token not in self._special_tokens:
                self._offset += len(self._characters.decode(raw))
        lists = {"tokens": tokens, "token_logprobs": own, "top_logprobs": likeliest}
        return {**lists, "text_offset": offsets}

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
