"""Words that an output may not hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tierline.errors import InputError
from tierline.text.tokenizer import Tokenizer

_MOST_TOKENS = 64


@dataclass(slots=True)
class _Ending:
    """Of an output: the tokens that may not follow it, and the longer endings that ban more."""

    banned: set[int] = field(default_factory=set)
    longer: dict[int, "_Ending"] = field(default_factory=dict)


class BadWords:
    """As in vLLM, a word's last token is banned after its others, with a leading space or none."""

    def __init__(self, tokenizer: Tokenizer, words: Iterable[str], vocab_size: int) -> None:
        self._any = _Ending()
        self.context = 0  # how many of the output's tokens matter
        for word in words:
            for spelt in word.lstrip() or word, f" {word.lstrip() or word}":
                tokens = tokenizer.encode(spelt, add_special_tokens=False)
                if len(tokens) > _MOST_TOKENS:
                    raise InputError(f"one of bad_words has over {_MOST_TOKENS} tokens")
                if tokens and tokens[-1] < vocab_size:
                    self._add(tokens)

    def banned_after(self, output: Sequence[int]) -> set[int]:
        ending, banned = self._any, set(self._any.banned)
        for token in reversed(output):
            if token not in ending.longer:
                break
            ending = ending.longer[token]
            banned |= ending.banned
        return banned

    def _add(self, tokens: Sequence[int]) -> None:
        ending, self.context = self._any, max(self.context, len(tokens) - 1)
        for token in reversed(tokens[:-1]):
            ending = ending.longer.setdefault(token, _Ending())
        ending.banned.add(tokens[-1])
