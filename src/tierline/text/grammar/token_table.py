"""A tokenizer's tokens as bytes."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple, Self

from llguidance import LLTokenizer

from tierline.errors import InputError

if TYPE_CHECKING:  # the workers have no use for all that it imports
    from tierline.text.tokenizer import Tokenizer


class TokenTable(NamedTuple):
    description: str  # the tokenizer, as JSON
    size: int  # of the model's vocabulary, which may differ from the tokenizer's
    tokens: list[bytes]
    special_tokens: list[int]  # those that text cannot hold
    end_tokens: list[int]

    @classmethod
    def of(cls, tokenizer: "Tokenizer", size: int, end_tokens: Collection[int]) -> Self:
        """Takes a moment."""
        description, count = tokenizer.as_json(), max(size, tokenizer.vocab_size)
        try:
            read = LLTokenizer(description, count, min(end_tokens, default=0), slices=[])
        except ValueError as error:
            raise InputError(f"llguidance cannot read this tokenizer: {error}") from None
        tokens = [read.decode_bytes([token]) for token in range(count)]
        special = [*tokenizer.special_tokens, *range(tokenizer.vocab_size, count), *end_tokens]
        return cls(description, size, tokens, special, sorted(end_tokens))
