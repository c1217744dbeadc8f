"""A request as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from tierline.core.retention import Retention


class Parked(NamedTuple):
    """A paused request's blocks that only it can use."""

    first_block: int
    keys: list[bytes]
    tokens: int  # how many it had computed


@dataclass(slots=True, eq=False)
class Request:
    """Tokens known against tokens computed: prompts, chunks, hits and resuming are all that gap."""

    id: int
    tokens: "array[int]"  # the prompt, and then the output so far
    max_length: int
    stop_tokens: frozenset[int] = frozenset()
    scores_prompt: bool = False
    root: bytes | None = None  # of its chain of keys; None neither reuses nor leaves blocks
    retention: Retention | None = None

    prompt_length: int = field(init=False)
    scheduled: int = 0  # tokens whose keys and values are cached, or will be by a Plan in flight
    computed: int = 0  # those of them that are committed
    scored: int = 0  # prompt tokens after the first that a Plan has scored
    cached_tokens: int | None = None  # found in the cache when the request first started
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its leading full blocks
    parked: Parked | None = None
    started: int = 0  # when it last started, in microseconds
    resumed: bool = False
    loading: bool = False  # blocks are on their way from disk
    held: bool = False  # it may not be scheduled, since its next draw is not ready
    finished: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def in_flight(self) -> bool:
        return self.loading or self.scheduled > self.computed

    @property
    def awaits_scores(self) -> bool:
        return self.scores_prompt and self.scored < self.prompt_length - 1
