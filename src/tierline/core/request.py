"""A request as the scheduler sees it."""

from array import array
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tierline.core.block_table import BlockTable, StateTable
from tierline.core.retention import ORDINARY, Retention, Standing


class Status(Enum):
    WAITING = auto()  # new or preempted, and holds no blocks
    LOADING = auto()  # has a place in the batch, but its prefix is on its way from a store
    RUNNING = auto()  # in prefill or decode
    DRAINING = auto()  # has ended, but a Plan or a Load in flight still uses its blocks
    FINISHED = auto()


_ENDED = Status.DRAINING, Status.FINISHED


class Parked(NamedTuple):
    """What a preempted request left in the cache. From `first_private` on, no other can use it."""

    keys: list[list[bytes]]  # by group and index
    first_private: int
    tokens: int  # how many it had computed
    state_keys: Sequence[bytes] = ()  # of its recurrent state there, if only it can use that


class PendingLoad(NamedTuple):
    """Where a Load's blocks belong in the request's tables."""

    indices: list[int]  # in the Load's order, which never falls
    end: int  # the request resumes at this block if they all arrive
    first_writable: int  # blocks before this one may be shared
    remote: Set[int] = frozenset()  # the indices that depend on a block from the remote tier


@dataclass(slots=True, eq=False)
class Request:
    """Tokens known against tokens computed: prefill, decode, hits and resuming are all that gap."""

    id: int
    tokens: "array[int]"  # the prompt, and then the output so far
    max_length: int
    stop_tokens: frozenset[int] = frozenset()
    scores_prompt: bool = False
    root: bytes | None = None  # of its chain of keys; None neither reuses nor leaves blocks
    retention: Retention | None = None
    priority: int = 0  # lower is more urgent

    prompt_length: int = field(init=False)
    status: Status = Status.WAITING
    held: bool = False  # set by the owner, in any status: its next draw is not ready
    drafts: tuple[int, ...] = ()  # set by the owner: guesses at its next tokens, short of its end
    scheduled: int = 0  # known tokens whose state is cached, or will be by a Plan in flight
    computed: int = 0  # those of them that are committed
    scored: int = 0  # prompt tokens after the first that a Plan has scored
    cached_tokens: int | None = None  # found in the cache before any preemption
    preemptions: int = 0
    steps: int = 0  # that gave it tokens

    # Only the cache manager writes these.
    tables: list[BlockTable] = field(default_factory=list)  # by group, from its first look-up on
    block_tables: tuple[tuple[int, ...], ...] = ()  # their blocks, as a Span carries them
    first_blocks: tuple[int, ...] = ()
    state: StateTable = field(default_factory=StateTable)
    allocated: int = 0  # every group has blocks for the tokens from `computed` up to here
    started: int = 0  # when it last started, in microseconds
    parked: Parked | None = None
    load: PendingLoad | None = None
    load_limit: int | None = None  # its next start looks in stores only before this block
    is_looking_up: bool = False
    look_ups: int = 0  # that the remote tier has answered since it last ran
    answered: int = 0  # when, in microseconds
    remote_keys: Set[bytes] = frozenset()  # those that it had then

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.status in _ENDED

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def in_flight(self) -> bool:
        return self.load is not None or self.scheduled > self.computed

    @property
    def awaits_scores(self) -> bool:
        return self.scores_prompt and self.scored < self.prompt_length - 1

    def standing(self, position: int, now: int) -> Standing:
        """What the request asks for its blocks that start at this position."""
        if self.retention is None:
            return ORDINARY
        return self.retention.claim(position, self.prompt_length).standing(now)
