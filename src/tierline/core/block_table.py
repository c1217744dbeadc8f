"""One request's blocks in one cache group."""

from dataclasses import dataclass, field

from tierline.core.groups import CacheGroup

NO_BLOCK = -1


@dataclass(slots=True)
class BlockTable:
    """The block at index `i` holds the tokens from `i * block_tokens` on."""

    group: CacheGroup
    root: bytes | None  # of the group's chain of keys
    keys: list[bytes] = field(default_factory=list)  # of the leading full blocks, held or not
    blocks: list[int] = field(default_factory=list)
    first: int = 0  # the request holds the blocks from here on, and those before are NO_BLOCK

    def shortfall(self, length: int) -> int:
        """How many more blocks it takes to work towards a length of this many blocks."""
        return max(0, self.first + self.group.holds_at_most(length - self.first) - len(self.blocks))


@dataclass(slots=True)
class StateTable:
    """One request's recurrent state. Each list is empty, or has the blocks of a whole state."""

    stopped: int = 0  # the position at which it started, or last saved its state
    saved: list[int] = field(default_factory=list)  # the state there; others may hold it too
    working: list[int] = field(default_factory=list)  # what its steps write
    spare: list[int] = field(default_factory=list)  # what a step with drafts writes
    is_published: bool = False  # of the saved state
    saves: set[int] = field(default_factory=set)  # where it is going to publish states

    def blocks_from(self, position: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What a step that starts here reads, and what it writes."""
        working = tuple(self.working)
        return tuple(self.saved) if self.saved and position == self.stopped else working, working
