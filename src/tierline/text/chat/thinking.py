"""Follows a reply's reasoning token by token, to count it and to end it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tierline.text.chat.formats import ReasoningFormat

_MOST_LEADING_SPACES = 16


@dataclass(slots=True)
class ReasoningWatch:
    """For the reasoning that a reply starts with. Each choice has a copy of its own."""

    form: ReasoningFormat
    spelling: Callable[[int], str]
    closing_tokens: Sequence[int]
    phase: Literal["before", "within", "after"]
    tokens: int = 0  # of the reasoning, without the marker that opens it
    _text: str = ""  # the reply's start, and later its end, as far as it can hold a marker
    _latest: tuple[int, ...] = ()

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.phase != "after":
                self._add(token)

    def _add(self, token: int) -> None:
        opening, closing, text = self.form.opening, self.form.closing, self._text
        text += self.spelling(token)
        if self.phase == "within":
            self.tokens += 1
            self._latest = (*self._latest, token)[-len(self.closing_tokens) :]
        elif text.lstrip().startswith(opening):
            self.phase = "within"
        elif opening.startswith(text.lstrip()) and len(text) < len(opening) + _MOST_LEADING_SPACES:
            self._text = text
            return
        else:
            self.phase = "after"
        if closing in text:
            self.phase = "after"
        self._text = text[-len(closing) :]

    def forced_token(self, budget: int) -> int | None:
        """The next token of the closing marker, once the budget is spent."""
        if self.phase != "within" or self.tokens < budget:
            return None
        closing, latest = tuple(self.closing_tokens), self._latest
        begun = (n for n in range(len(closing) - 1, 0, -1) if latest[-n:] == closing[:n])
        return closing[next(begun, 0)]
