"""Bounds a step's time while requests generate, by giving prompts a budget of work."""

from tierline.config.step_time import StepTime
from tierline.core.plan import Plan
from tierline.core.step import Budget, work_of

_LEAST_TOKENS = 8  # so that prompts go on, even if generating alone breaks the bound
_FLAT = 1 << 30  # with this much work for a token, its position does not count
_STEPS_BETWEEN_TRIES = 8


class Pacer:
    """It measures the time per unit of work in the very steps that it sizes, fixed costs included.

    So it starts too low rather than too high, and settles where a step takes the bound.
    """

    def __init__(self, bound: StepTime, token_work: int, idle_tokens: int | None = None) -> None:
        """While nothing generates, a step has up to `idle_tokens`, so new requests wait less."""
        self._bound, self._token_work = bound, token_work
        self._idle = Budget(idle_tokens * _FLAT - _FLAT // 2, _FLAT) if idle_tokens else None
        self._prompt_ns = self._prompt_work = 0.0  # fading sums, over steps with prompts
        # Of recent steps that only generated.
        self._usual_ns, self._usual_work, self._usual_requests = 0.0, 0, 0
        self._steps_unmeasured = 0  # since the batch changed

    def budget(self, generating: int) -> Budget | None:
        if not generating:
            return self._idle
        if not self._usual_requests <= 2 * generating <= 4 * self._usual_requests:
            self._usual_requests, self._steps_unmeasured = generating, 1
        elif self._steps_unmeasured:  # its requests may have been waiting for their grammars
            self._steps_unmeasured += 1
        if self._steps_unmeasured % _STEPS_BETWEEN_TRIES == 1:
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
            earlier = nanoseconds if self._steps_unmeasured else self._usual_ns or nanoseconds
            self._usual_ns = earlier + (min(nanoseconds, 2 * earlier) - earlier) / 4
            self._usual_work, self._steps_unmeasured = work, 0
