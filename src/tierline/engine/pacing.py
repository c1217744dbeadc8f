"""Bounds a step's time while requests generate, by giving prompts a budget of work."""

from collections.abc import Iterable

from tierline.config.step_time import StepTime
from tierline.core.plan import Plan
from tierline.core.request import Request
from tierline.core.step import Budget, work_of

_LEAST_TOKENS = 8  # so that prompts go on, even if generating alone breaks the bound


class Pacer:
    """It measures the time per unit of work in the very steps that it sizes, fixed costs included.

    So it starts too low rather than too high, and settles where a step takes the bound.
    """

    def __init__(self, bound: StepTime, token_work: int) -> None:
        self._bound, self._token_work = bound, token_work
        self._prompt_ns = self._prompt_work = 0.0  # fading sums, over steps with prompts
        # Of recent steps that only generated.
        self._usual_ns, self._usual_work, self._usual_requests = 0.0, 0, 0

    def budget(self, running: Iterable[Request]) -> Budget | None:
        if not (generating := sum(request.has_output for request in running)):
            return None
        if not self._usual_requests <= 2 * generating <= 4 * self._usual_requests:
            self._usual_ns, self._usual_requests = 0, generating
            return Budget(0, self._token_work)  # this step measures the new batch by itself
        allowed_ns = self._bound.nanoseconds(self._usual_ns)
        work = allowed_ns * self._prompt_work / (self._prompt_ns or 1) - self._usual_work
        return Budget(max(int(work), _LEAST_TOKENS * self._token_work), self._token_work)

    def observe(self, plan: Plan, has_prompts: bool, nanoseconds: int) -> None:
        work = sum(work_of(span, self._token_work) for span in plan.spans)
        if has_prompts:
            self._prompt_ns = self._prompt_ns / 2 + nanoseconds
            self._prompt_work = self._prompt_work / 2 + work
        else:
            # One step that was held up must not let the following ones grow with it.
            earlier = self._usual_ns or nanoseconds
            self._usual_ns = earlier + (min(nanoseconds, 2 * earlier) - earlier) / 4
            self._usual_work = work
