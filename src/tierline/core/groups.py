"""The kinds of state that layers keep, each described by the blocks that it needs."""

from dataclasses import dataclass
from typing import Protocol


class CacheGroup(Protocol):
    """Layers that keep one kind of state, and share a block table.

    Every group cuts a request at the same positions, and takes its blocks from the same pool.
    """

    @property
    def slides(self) -> bool:
        """Whether a long enough request stops needing its first block."""

    def needs(self, index: int) -> range:
        """The earlier blocks that the tokens of this block read.

        The range stops at `index`, and its start never falls as `index` grows.
        """

    def holds_at_most(self, blocks: int) -> int:
        """How many blocks a request holds at once while it works through this many.

        That must leave room for one block beside those it needs. Any more lengthen its chunks.
        """


class FullAttention:
    """Every token reads the keys and values of all the tokens before it."""

    slides = False

    def needs(self, index: int) -> range:
        return range(index)

    def holds_at_most(self, blocks: int) -> int:
        return blocks


@dataclass(frozen=True)
class Window:
    """A token reads the keys and values of the last `tokens` tokens, its own included."""

    tokens: int
    block_tokens: int
    ahead: int = 1  # how many blocks a chunk may fill

    slides = True

    def needs(self, index: int) -> range:
        return range(max(0, index - self.blocks_behind), index)

    def holds_at_most(self, blocks: int) -> int:
        return min(blocks, self.blocks_behind + self.ahead)

    @property
    def blocks_behind(self) -> int:
        return -(-(self.tokens - 1) // self.block_tokens)


# The most tokens at a prompt's end that a chat template may write differently in the next turn.
_REWRITTEN_TOKENS = 16


@dataclass(frozen=True)
class Recurrent:
    """Layers that sum up all earlier tokens in one state, which can be saved between two blocks.

    A state cannot be wound back, so a prefix hits only where one was saved.
    """

    blocks: int  # that one state fills
    block_tokens: int
    interval: int  # the most tokens between two saved states; whole blocks
    has_spare: bool = False  # a step with drafts writes another state, which may be thrown away

    def holds_at_most(self) -> int:
        """The state that is being updated, the last one that was saved, and any spare."""
        return (2 + self.has_spare) * self.blocks

    def saves(self, resumed: int, matched: int, prompt_length: int) -> set[int]:
        """Where in its prompt a request saves a state, beside the multiples of the interval.

        It resumes at one position, though its tokens matched an earlier request's up to another.
        """
        size = self.block_tokens
        first = (prompt_length - max(size, _REWRITTEN_TOKENS)) // size
        positions = {index * size for index in range(first, prompt_length // size)}
        if matched - resumed > size:  # requests branch here
            positions.add(matched)
        return {position for position in positions if position > resumed}
