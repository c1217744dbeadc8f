"""What the scheduler and its cache have done."""

from dataclasses import dataclass
from itertools import zip_longest


@dataclass
class Counters:
    started: int = 0
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0  # counts what is computed again after a preemption
    missed_blocks: int = 0
    allocated_blocks: int = 0
    preemptions: int = 0

    # These count what is found each time a request starts again. With several cache groups,
    # a token counts once, for the slowest tier that any of its blocks came from.
    primary_hit_tokens: int = 0
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    remote_hit_tokens: int = 0
    recomputed_remote_tokens: int = 0  # the remote tier had them, but computing was quicker

    # These matched an earlier request's, but no window or recurrent state was left to resume from.
    state_miss_tokens: int = 0

    # Of speculation. A draft is the tokens that are guessed for one request in one step.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()

    # In blocks.
    primary_evictions: int = 0
    host_evictions: int = 0
    offloaded: int = 0
    restored: int = 0
    below_threshold: int = 0  # kept from a lower tier by their priority

    @property
    def hit_tokens(self) -> int:
        stored = self.disk_hit_tokens + self.remote_hit_tokens
        return self.primary_hit_tokens + self.host_hit_tokens + stored

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    def count_draft(self, tokens: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += tokens
        pairs = zip_longest(self.accepted_by_position, [1] * accepted, fillvalue=0)
        self.accepted_by_position = tuple(map(sum, pairs))
