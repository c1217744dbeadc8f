"""Text that arrives in pieces, for parsers that are written as generators.

A parser yields when it needs more text. It decides nothing until the text that decides it has come,
so its result does not depend on how the text was cut up.
"""

import io
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from tierline.text.chat.formats import parts_of

T = TypeVar("T")
Parse: TypeAlias = Generator[None, None, T]

_SPACES = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what the parser is for."""


@cache
def _first_characters(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")


class Scanner:
    def __init__(self) -> None:
        self._all = io.StringIO(newline="")
        # The end of the text, from `_offset` on. It stays short, so that adding to it is cheap.
        self._window, self._offset, self._at = "", 0, 0
        self._ended = False

    def feed(self, piece: str, last: bool) -> None:
        self._all.seek(0, io.SEEK_END)
        self._all.write(piece)
        self._window, self._offset, self._at = self._window[self._at :] + piece, self.position, 0
        self._ended = last

    @property
    def position(self) -> int:
        return self._offset + self._at

    def seek(self, position: int) -> None:
        if position < self._offset:
            self._all.seek(position)
            self._window, self._offset = self._all.read(), position
        self._at = position - self._offset

    def since(self, position: int) -> str:
        self._all.seek(position)
        return self._all.read(self.position - position)

    def peek(self) -> Parse[str]:
        """The next character, which is empty at the end."""
        while self._at == len(self._window) and not self._ended:
            yield
        return self._window[self._at : self._at + 1]

    def take_character(self) -> Parse[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def take(self, *literals: str) -> Parse[str]:
        """The longest of them that comes next, or else nothing."""
        while not self._ended and any(map(self._may_come, literals)):
            yield
        found = (literal for literal in literals if self._window.startswith(literal, self._at))
        longest = max(found, key=len, default="")
        self._at += len(longest)
        return longest

    def run(self, characters: re.Pattern[str]) -> Parse[str]:
        """The pattern is a class of characters with a star."""
        start = self.position
        while match := characters.match(self._window, self._at):
            self._at = match.end()
            if self._at < len(self._window) or self._ended:
                break
            yield
        return self.since(start)

    def skip_spaces(self) -> Parse[str]:
        return self.run(_SPACES)

    def expect(self, literal: str, may_end: bool = False) -> Parse[None]:
        """Takes its parts, with any white space before each. With `may_end`, the end will do."""
        for part in parts_of(literal):
            yield from self.skip_spaces()
            if not (yield from self.take(part)) and (not may_end or (yield from self.peek())):
                raise MismatchError

    def until(self, markers: tuple[str, ...], sink: Callable[[str], object]) -> Parse[str]:
        """Takes the next of the markers, which is empty at the end. `sink` gets what precedes."""
        candidates = _first_characters(markers)
        while (yield from self.peek()):
            match = candidates.search(self._window, self._at)
            end = match.start() if match else len(self._window)
            sink(self._window[self._at : end])
            self._at = end
            if match:
                if marker := (yield from self.take(*markers)):
                    return marker
                sink((yield from self.take_character()))
        return ""

    def text_before(self, marker: str) -> Parse[str]:
        """Takes the marker too, which has to come."""
        pieces: list[str] = []
        if not (yield from self.until((marker,), pieces.append)):
            raise MismatchError
        return "".join(pieces)

    def _may_come(self, literal: str) -> bool:
        is_short = len(self._window) - self._at < len(literal)
        return is_short and literal.startswith(self._window[self._at :])
