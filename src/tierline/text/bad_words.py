"""Words that an output may not hold."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tierline.text.tokenizer import Tokenizer


class BadWords:
    """As in vLLM, a word's last token is banned after its others, with a leading space or none."""

    def __init__(self, tokenizer: Tokenizer, words: Iterable[str], vocab_size: int) -> None:
        self._last_tokens = defaultdict[tuple[int, ...], set[int]](set)
        for word in words:
            for spelt in word.lstrip() or word, f" {word.lstrip() or word}":
                tokens = tokenizer.encode(spelt, add_special_tokens=False)
                if tokens and tokens[-1] < vocab_size:
                    self._last_tokens[tuple(tokens[:-1])].add(tokens[-1])
        self._lengths = set(map(len, self._last_tokens))
        self.context = max(self._lengths, default=0)  # how many of the output's tokens matter

    def banned_after(self, output: Sequence[int]) -> set[int]:
        ends = (tuple(output[len(output) - n :]) for n in self._lengths if n <= len(output))
        return set().union(*(self._last_tokens.get(end, ()) for end in ends))
