"""Turns tokens into text as they arrive, and watches for stop strings."""

from collections.abc import Sequence

from tierline.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# How a token is spelt can depend on those just before it, through leading spaces.
_CONTEXT_TOKENS = 4
_MOST_PENDING = 32


class Detokenizer:
    """Gives out text only in whole characters."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens that are already out
        self._set_context(list(prompt[-_CONTEXT_TOKENS:]))
        if _INCOMPLETE in self._context_text:
            self._set_context([])

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        self._given += len(new)
        if text == whole:
            # Tokens without text, such as skipped special ones, cannot serve as context.
            self._set_context(self._pending if text else self._context)
            self._pending, self._given = [], 0
        elif len(self._pending) > _MOST_PENDING:
            new += self._release(text)
        return new

    def flush(self) -> str:
        """What is left when the output ends inside a character."""
        return self._pending_text()[self._given :]

    def _release(self, text: str) -> str:
        """Lets go of a long run of invalid bytes, which would be decoded again for each token."""
        for kept in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):
            tail = self._tokenizer.decode(self._pending[-kept:], self._skip_special)
            if len(tail) > 1 and not tail.strip(_INCOMPLETE) and text.endswith(tail):
                head = self._tokenizer.decode(
                    self._context + self._pending[:-kept], self._skip_special
                )
                if head + tail == self._context_text + text:
                    new = text[self._given : -len(tail)]
                    self._pending, self._given = self._pending[-kept:], 0
                    self._set_context([])
                    return new
        return ""

    def _set_context(self, tokens: list[int]) -> None:
        self._context = tokens
        self._context_text = self._tokenizer.decode(tokens, self._skip_special)

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending, self._skip_special)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of byte tokens while its end is incomplete.
        return self._tokenizer.decode(self._pending, self._skip_special)


class StopText:
    """Text that ends at the first stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self.text = ""
        self._stops = stops
        self._keep_stop = keep_stop
        self._settled = 0  # no stop string can begin before this

    def append(self, piece: str, may_stop: bool = True) -> str | None:
        """Returns the stop string that the piece completes, if any."""
        before = len(self.text)
        self.text += piece
        matches = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := self.text.find(stop, max(0, before - len(stop) + 1))) >= 0
        ]
        if not matches:
            return None
        end, start, stop = min(matches)
        self.text = self.text[: end if self._keep_stop else start]
        return stop

    def settled(self) -> str:
        """The text without a tail that may yet turn out to begin a stop string."""
        if self._keep_stop or not self._stops:
            return self.text
        self._settled = max(self._settled, len(self.text) - max(map(len, self._stops)) + 1)
        while (tail := self.text[self._settled :]) and not any(
            stop.startswith(tail) for stop in self._stops
        ):
            self._settled += 1
        return self.text[: self._settled]
