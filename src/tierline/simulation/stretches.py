"""Takes many like steps at once, which is what makes a simulation quick.

A *stretch* is a run of steps in which no request starts, ends or finishes its prompt.
"""

import math
from array import array
from typing import NamedTuple

from tierline.core.plan import Plan
from tierline.core.request import Request
from tierline.core.scheduler import Scheduler
from tierline.core.step import Budget, work_of
from tierline.simulation.costs import Piece

_LIKENESS = 8  # chunks that differ by less than one part in this many count as alike


def made_up_token(request: Request) -> int:
    """No prompt has it, and no two answers are the same."""
    return ~request.id


def are_alike(first: Plan, second: Plan) -> bool:
    """The pacer has settled once two steps in a row are."""
    return len(first.spans) == len(second.spans) and all(
        one.request_id == other.request_id
        and abs(len(one.tokens) - len(other.tokens)) * _LIKENESS <= len(one.tokens)
        for one, other in zip(first.spans, second.spans, strict=True)
    )


class _Prefill(NamedTuple):
    request: Request
    most_tokens: int  # in a step
    work: float  # of a step; as the position grows, it buys fewer tokens
    token_work: int

    def tokens_in(self, steps: int) -> int:
        first = self.token_work + self.request.computed
        bought = math.isqrt(first * first + int(2 * steps * self.work)) - first
        return max(steps, min(steps * self.most_tokens, bought))

    def steps_left(self) -> int:
        """Before the one that finishes the prompt."""
        left = len(self.request.tokens) - self.request.computed - 1
        work = left * (self.token_work + self.request.computed + left / 2)
        return min(left, max(left // self.most_tokens, int(work / self.work)))


class Stretch:
    def __init__(self, decodes: list[Request], prefills: list[_Prefill]) -> None:
        self.decodes, self.prefills = decodes, prefills
        ends = (request.max_length - len(request.tokens) - 1 for request in decodes)
        self.steps = min([*ends, *(prefill.steps_left() for prefill in prefills)])

    def mean_step(self, steps: int) -> list[Piece]:
        """Of the first so many."""
        pieces: list[Piece] = [(r.computed + (steps - 1) / 2, 1, True) for r in self.decodes]
        for prefill in self.prefills:
            tokens = prefill.tokens_in(steps)
            middle = prefill.request.computed + (tokens - tokens / steps) / 2
            pieces.append((middle, tokens / steps, False))
        return pieces


class StretchingScheduler(Scheduler):
    def stretch_after(self, plan: Plan, budget: Budget | None, token_work: int) -> Stretch | None:
        """More steps like this one, which has been committed and has ended no request."""
        decodes, prefills = [], []
        chunks = [span for span in plan.spans if not span.samples]
        token_work = budget.token_work if budget else token_work
        used = sum(work_of(span, token_work) for span in chunks)
        to_spare = max(1, budget.work / (used or 1)) if budget else 1 << 30
        for span in plan.spans:
            request = self.running[span.request_id]
            if span.samples:
                decodes.append(request)
            else:
                work = work_of(span, token_work) * to_spare
                prefills.append(_Prefill(request, len(span.tokens), work, token_work))
        stretch, growing = Stretch(decodes, prefills), set(decodes)

        def length(request: Request) -> int:
            return len(request.tokens) + stretch.steps * (request in growing)

        while stretch.steps and self._manager.headroom(self.running.values(), length) < 0:
            stretch.steps //= 2  # a step that may preempt is taken by itself
        return stretch if stretch.steps > 1 else None

    def take(self, stretch: Stretch) -> None:
        for request in stretch.decodes:
            request.tokens += array("i", [made_up_token(request)]) * stretch.steps
            self._compute(request, stretch.steps)
        for prefill in stretch.prefills:
            self._compute(prefill.request, prefill.tokens_in(stretch.steps))

    def _compute(self, request: Request, tokens: int) -> None:
        end = request.computed + tokens
        while (since := request.computed) < end:
            if request.allocated <= since:
                self._manager.allocate(request)
            request.scheduled = request.computed = min(end, request.allocated)
            self._manager.commit(request, since)
