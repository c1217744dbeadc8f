"""Gives requests drafts for their next step, as long as those are likely to save time."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tierline.core.plan import Plan
from tierline.engine.job import Job
from tierline.engine.speculation.drafter import Draft, Drafter
from tierline.engine.speculation.estimates import Acceptance, StepCosts


class Speculator:
    """Belongs to the engine's thread."""

    def __init__(self, drafter: Drafter, longest_draft: Callable[[int], int]) -> None:
        """`longest_draft` gives the user's limit for a batch of some size."""
        self.drafter, self._longest_draft = drafter, longest_draft
        self._acceptance = Acceptance()
        self._costs = defaultdict[int, StepCosts](StepCosts)  # by the batch size's bit length
        self._drafts: dict[int, Draft] = {}

    def observe(
        self, plan: Plan, new_tokens: Mapping[int, Sequence[int]], nanoseconds: int | None
    ) -> None:
        """A step with prompts in it has no time, since that would say nothing about drafts."""
        self._acceptance.fade()
        for request_id, tokens in new_tokens.items():
            if draft := self._drafts.pop(request_id, None):
                self._acceptance.learn(draft.tokens, draft.kinds, tokens)
        if nanoseconds and new_tokens:
            count, rows = len(plan.spans), sum(len(span.tokens) for span in plan.spans)
            tokens_in_all = sum(map(len, new_tokens.values()))
            self._costs[count.bit_length()].observe(count, rows - count, tokens_in_all, nanoseconds)

    def propose(self, jobs: Sequence[Job], running: int) -> int:
        """For the jobs that have just gained tokens. Returns the nanoseconds that it took."""
        costs, longest = self._costs[len(jobs).bit_length()], self._longest_draft(running)
        if not (longest and (prices := costs.prices(len(jobs)))):
            return 0
        started, drafts = time.perf_counter_ns(), []
        for job in jobs:
            request, known = job.request, len(job.request.tokens)
            # Tokens that a recurrent state has to compute again take the place of drafts.
            most = min(longest + 1 - (known - request.computed), request.max_length - known - 1)
            if most > 0:
                drafts.append(Draft(job, most, self._acceptance))
        self.drafter.fill(drafts, prices)
        for draft in drafts:
            worth_running = sum(chance > prices.least_chance for chance in draft.chances)
            draft.job.request.drafts = tuple(draft.tokens[:worth_running])
            self._drafts[draft.job.request.id] = draft
        elapsed = time.perf_counter_ns() - started
        costs.add_drafting(elapsed)
        return elapsed

    def release(self, job: Job) -> None:
        self._drafts.pop(job.request.id, None)
        self.drafter.release(job)
