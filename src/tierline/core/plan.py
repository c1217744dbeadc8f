"""One step's work, as immutable integers."""

from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one request.

    A recurrent state has two tables: the blocks with the state before the span, which are not read
    at position 0, and the blocks for the state after it. They may be the same.
    """

    request_id: int
    position: int  # of the first token
    tokens: tuple[int, ...]
    block_tables: tuple[tuple[int, ...], ...]  # by cache group, and then any state's two
    samples: bool  # whether the last token's logits choose the next token
    first_scored: int  # from this token of the span on, logits score the known next tokens
    scored_tokens: tuple[int, ...]
    first_blocks: tuple[int, ...] = (0,)  # the index at which each table starts
    drafts: int = 0  # so many of its last tokens are guesses, and the token before each is sampled


class Plan(NamedTuple):
    spans: tuple[Span, ...]
