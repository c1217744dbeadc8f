"""Turns tokens into text as they arrive."""

from collections.abc import Collection, Sequence
from itertools import islice

from tierline.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# How a token is spelt can depend on those just before it, through leading spaces.
_CONTEXT_TOKENS = 4
_MOST_PENDING = 32


class Detokenizer:
    """Gives what each token adds to the prompt's text, in whole characters. It can be copied."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        kept: Collection[int] = (),
    ) -> None:
        """`kept` are special tokens that are not skipped."""
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_tokens if skip_special else frozenset()
        self._hidden = self._hidden.difference(kept) if kept else self._hidden
        self._pending: tuple[int, ...] = ()  # their text ends inside a character
        self._given = 0  # characters of the pending tokens that are already out
        self._in_prompt = 0  # replacement characters that the prompt's own text ends with
        self._set_context(())
        for token in self._end_of(prompt):
            self.add(token)
        self._in_prompt = len(self.flush())

    def is_hidden(self, token: int) -> bool:
        """Whether the token has no text. A model may have more tokens than its tokenizer."""
        return token in self._hidden or token >= self._tokenizer.vocab_size

    def add(self, token: int) -> str:
        if self.is_hidden(token):
            return ""
        self._pending += (token,)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        self._given += len(new)
        if text == whole:
            self._set_context(self._pending)
            self._pending, self._given = (), 0
        elif len(self._pending) > _MOST_PENDING:
            new += self._release(text)
        return self._beyond_prompt(new)

    def flush(self) -> str:
        """What is left when the output ends inside a character."""
        return self._beyond_prompt(self._pending_text()[self._given :])

    def _end_of(self, prompt: Sequence[int]) -> list[int]:
        """Its last tokens, from the start of a character if there is one nearby."""
        shown = (token for token in reversed(prompt) if not self.is_hidden(token))
        last = [*islice(shown, 2 * _CONTEXT_TOKENS)][::-1]
        ends = [last[-count:] for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS)]
        return next((end for end in ends if not self._broken_start(end)), last)

    def _broken_start(self, tokens: Sequence[int]) -> bool:
        """A character has up to four bytes, and one decoder spoils them all if more follow."""
        starts = (self._decode(tokens[:count]) for count in range(1, 5))
        return all(text.startswith(_INCOMPLETE) for text in starts)

    def _beyond_prompt(self, text: str) -> str:
        if not (self._in_prompt and text):
            return text
        head, rest, self._in_prompt = text[: self._in_prompt], text[self._in_prompt :], 0
        return head.lstrip(_INCOMPLETE) + rest

    def _release(self, text: str) -> str:
        """Lets go of a long run of invalid bytes, which would be decoded again for each token."""
        kept_text, kept = "", tuple[int, ...]()
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):
            head = self._decode(self._context + self._pending[:-count])
            tail = self._decode(self._pending[-count:])
            is_clean_cut = head + tail == self._context_text + text and text.endswith(tail)
            if is_clean_cut and len(tail) > 1 and not tail.strip(_INCOMPLETE):
                kept_text, kept = tail, self._pending[-count:]
                break
        if not kept and len(self._pending) <= 2 * _MOST_PENDING:
            return ""
        new = text[self._given : len(text) - len(kept_text)]
        self._set_context(() if kept else self._pending[-1:])
        self._pending, self._given = kept, 0
        return new

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, False)

    def _set_context(self, tokens: tuple[int, ...]) -> None:
        self._context, self._context_text = tokens, self._decode(tokens)

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of byte tokens while its end is incomplete.
        return self._decode(self._pending)
