"""Drafts by finding a request's last tokens in earlier text, and copying what followed them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from tierline.engine.job import Job
from tierline.engine.speculation.drafter import Draft
from tierline.engine.speculation.estimates import Prices

_POOL_TOKENS = 1 << 16  # in each of its two generations
_POOL_KEY_TOKENS = 3
_LONGEST_MATCH = 32  # a longer one is no surer
_CHARACTERS = 0x110000


def _as_text(tokens: "array[int]") -> str:
    """A character for each token, since Python searches strings at the speed of C."""
    return "".join([chr(token % _CHARACTERS) for token in tokens])


def _matched(source: str, end: int, text: str) -> int:
    """How many characters before `end` equal those at the end of the text."""
    most = min(end, len(text), _LONGEST_MATCH)
    return next((n for n in range(most) if source[end - 1 - n] != text[-1 - n]), most)


def _confidence(matched: int) -> float:
    least = 1 << min(matched, _LONGEST_MATCH).bit_length() - 1
    return least / (least + 3)


class Pool:
    """The text of requests that have ended. The older half is dropped when it is full.

    Requests see each other's text only if they have the same root, and so may share blocks.
    """

    def __init__(self, key_tokens: int) -> None:
        self._size, self._tokens = key_tokens, 0
        self._new: dict[tuple[bytes, str], tuple[str, int]] = {}
        self._old, self._last_prompt = dict(self._new), (b"", "")

    def add(self, root: bytes, text: str, prompt_length: int) -> None:
        prompt = root, text[:prompt_length]
        if prompt == self._last_prompt:  # of another choice
            text = text[max(0, prompt_length - _LONGEST_MATCH) :]
        self._last_prompt = prompt
        text, size = text[-_POOL_TOKENS:], self._size
        if self._tokens + len(text) > _POOL_TOKENS:
            self._old, self._new, self._tokens = self._new, {}, 0
        self._tokens += len(text)
        self._new |= {(root, text[end - size : end]): (text, end) for end in range(size, len(text))}

    def find(self, root: bytes, text: str) -> tuple[str, int] | None:
        """An earlier text, and where in it this one's last tokens end."""
        key = root, text[-self._size :]
        return self._new.get(key) or self._old.get(key)


@dataclass(eq=False)
class Lookup:
    shortest: int  # match, in tokens
    longest: int | None  # a match of this length is as good as any
    prefers_oldest: bool
    has_pool: bool

    def __post_init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._longest = min(self.longest or _LONGEST_MATCH, _LONGEST_MATCH)
        self.forget()

    def fill(self, drafts: Sequence[Draft], prices: Prices) -> None:
        for draft in drafts:
            text = self._text_of(draft.job)
            source, end, matched = self._best_match(draft.job, text)
            following = source[end : end + draft.most]
            if source is text:  # a match near the end is a repeat, which may go on
                following *= draft.most // max(1, len(following)) + 1
            for character in following:
                has_room = draft.add(ord(character), _confidence(matched + len(draft.tokens)))
                if not has_room or draft.chance <= prices.least_chance:
                    break

    def release(self, job: Job) -> None:
        if self.has_pool and job.request.root is not None and job.request.has_output:
            self._pool.add(job.request.root, self._text_of(job), job.request.prompt_length)
        self._texts.pop(job.request.id, None)

    def forget(self) -> None:
        self._pool = Pool(max(self.shortest, min(_POOL_KEY_TOKENS, self._longest)))

    def _text_of(self, job: Job) -> str:
        text = self._texts.get(job.request.id, "")
        text = self._texts[job.request.id] = text + _as_text(job.request.tokens[len(text) :])
        return text

    def _best_match(self, job: Job, text: str) -> tuple[str, int, int]:
        """The text that has it, where it ends there, and its length."""
        best, size = ("", 0, 0), self.shortest
        find = text.find if self.prefers_oldest else text.rfind
        while size < len(text) and (start := find(text[-size:], 0, -1)) >= 0:
            best = text, start + size, max(size, _matched(text, start + size, text))
            if best[2] >= self._longest:
                break
            size = best[2] + 1
        if job.request.root is not None and (found := self._pool.find(job.request.root, text)):
            return max(best, (*found, _matched(*found, text)), key=lambda match: match[2])
        return best
