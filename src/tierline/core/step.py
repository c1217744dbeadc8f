"""The limits on a step, and what is left of them while it is being filled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tierline.core.plan import Span


@dataclass(frozen=True)
class Policy:
    max_batch_size: int
    max_num_tokens: int
    chunk_prompts: bool = True
    wait_for_prefixes: bool = True
    reserve_outputs: bool = False  # start a request only if it will never have to be preempted
    plans_in_flight: int = 1  # the requests are spread over this many, to keep a pipeline full
    longest_chunk: int | None = None  # of one prompt in one step
    short_first: bool = False  # whether a short prompt may overtake a long one


class Budget(NamedTuple):
    """The work that prompts may add to a step. A token takes `token_work` plus its position."""

    work: int
    token_work: int


def work_of(span: Span, token_work: int) -> int:
    count = len(span.tokens)
    return count * (token_work + span.position) + count * count // 2


class Step:
    def __init__(self, policy: Policy, requests: int, budget: Budget | None) -> None:
        self.spans: list[Span] = []
        self.tokens_left = policy.max_num_tokens
        self._policy, self._budget = policy, budget
        self._most_spans = -(-min(requests, policy.max_batch_size) // policy.plans_in_flight)
        self._work_left = budget.work if budget else 1

    @property
    def takes_prompts(self) -> bool:
        return self._work_left > 0 and self.fitting(1) > 0

    def fitting(self, tokens: int) -> int:
        """How many of these tokens have room, whatever work they take."""
        return min(tokens, self.tokens_left) if len(self.spans) < self._most_spans else 0

    def chunk(self, position: int, tokens: int) -> int:
        """How many of a prompt's outstanding tokens it takes. The last may overdraw the budget."""
        policy, count = self._policy, self.fitting(tokens) if self._work_left > 0 else 0
        if not policy.chunk_prompts and tokens <= policy.max_num_tokens:
            return count if count == tokens else 0
        if self._budget and count:
            first = self._budget.token_work + position
            count = min(count, math.isqrt(first * first + 2 * self._work_left) - first + 1)
        return min(count, policy.longest_chunk or count)

    def add(self, span: Span, is_prompt: bool) -> None:
        self.spans.append(span)
        self.tokens_left -= len(span.tokens)
        if self._budget and is_prompt:
            self._work_left -= work_of(span, self._budget.token_work)

    @contextmanager
    def half_kept(self) -> Iterator[None]:
        """Sets aside one span, and half of the tokens and the work that are left."""
        tokens = -(-self.tokens_left // 2)
        work = -(-self._work_left // 2) if self._budget else 0
        self.tokens_left -= tokens
        self._work_left -= work
        self._most_spans -= 1
        yield
        self.tokens_left += tokens
        self._work_left = max(0, self._work_left) + work
        self._most_spans += 1
