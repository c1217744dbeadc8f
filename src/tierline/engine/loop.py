"""The engine's step: schedule, run, commit."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tierline.backends.interface import Backend, Draw, Outcome, Pending
from tierline.core.counters import Counters
from tierline.core.plan import Plan, Span
from tierline.core.scheduler import Scheduler
from tierline.core.transfers import Transfer
from tierline.engine.guidance import Guidance
from tierline.engine.job import Job, Update
from tierline.engine.pacing import Pacer
from tierline.engine.remote_tier import RemoteTier
from tierline.engine.speculation.speculator import Speculator
from tierline.storage import disk

_NO_TOKEN = (
    "no token could be chosen: the model's logits are not finite, or min_tokens or bad_words bans"
    " every token"
)


class StepRecord(NamedTuple):
    started_ns: int
    ended_ns: int
    prefill_requests: int  # those that computed more than their newest output token
    prefill_tokens: int
    decode_requests: int
    finished_requests: int
    queued_ns: int  # how long the requests that started in this step had waited, together
    drafted_requests: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafting_ns: int = 0  # for the next step
    spans: Sequence[Span] = ()  # too large to keep for a whole run


class _InFlight(NamedTuple):
    """A Plan that has been started."""

    plan: Plan
    pending: Pending
    ranges: list[slice]  # of each span's draws
    started_ns: int
    decodes: list[Span]
    queued_ns: int


Move = Callable[[Sequence[Transfer], Callable[[int, int], None]], None]


class Engine:
    """Belongs to one thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        move: Move,
        vocab_size: int,
        pacer: Pacer | None = None,
        speculator: Speculator | None = None,
        remote: RemoteTier | None = None,
    ) -> None:
        self.pacer, self.speculator, self.remote = pacer, speculator, remote
        self.scheduler = scheduler
        self.backend = backend
        self._move = move
        self.wake: Callable[[], None] = lambda: None  # called, on any thread, when a wait is over
        self.observers: list[Callable[[StepRecord], None]] = []
        self.jobs: dict[int, Job] = {}
        self._vocab_size = vocab_size
        self._in_flight: deque[_InFlight] = deque()
        self._loaded: deque[tuple[int, int]] = deque()
        self.guidance = Guidance()

    def add(self, job: Job) -> None:
        self.jobs[job.request.id] = job
        self.scheduler.add(job.request)

    def abort(self, request_id: int, error: str | None = None) -> None:
        if job := self.jobs.get(request_id):
            self._set_clock()
            self._drop(job)
            job.listener(Update(finish_reason="error" if error else "abort", error=error))

    def reset_counters(self) -> None:
        self.scheduler.cache.counters = Counters()

    def forget(self) -> None:
        """Drops all that memory keeps of requests that have ended."""
        self.scheduler.cache.forget()
        if self.speculator:
            self.speculator.drafter.forget()

    def step(self) -> bool:
        """Returns False if there is nothing to do until a job is added or `wake` is called."""
        started = time.perf_counter_ns()
        self._set_clock()
        while self._loaded:
            self.scheduler.finish_load(*self._loaded.popleft())
        for answer in self.remote.take_answers() if self.remote else ():
            self.scheduler.finish_look_up(*answer)
        for request, error in self.guidance.take_done(self.wake):
            if error:
                self.abort(request.id, error)
        generating = map(self.scheduler.is_generating, self.scheduler.running.values())
        budget = self.pacer.budget(sum(generating)) if self.pacer else None
        plan = self.scheduler.schedule(budget)
        self._transfer()
        if plan.spans:
            self._in_flight.append(self._start(plan, started))
            if len(self._in_flight) < self.scheduler.policy.plans_in_flight:
                return True
        if not self._in_flight:
            return budget is not None and budget.work == 0  # prompts were kept out of this one
        self._finish(self._in_flight.popleft())
        return True

    def _start(self, plan: Plan, now: int) -> _InFlight:
        decodes = [span for span in plan.spans if self._is_decode(span)]
        queued = sum(self._time_queued(span, now) for span in plan.spans)
        draws: list[Draw] = []
        ranges, row = [], 0
        for span in plan.spans:
            first = len(draws)
            draws += self.jobs[span.request_id].draws(span, row, self._vocab_size)
            ranges.append(slice(first, len(draws)))
            row += len(span.tokens)
        return _InFlight(plan, self.backend.start(plan, draws), ranges, now, decodes, queued)

    def _finish(self, flight: _InFlight) -> None:
        plan, pending, ranges, started, decodes, queued = flight
        drawn, open_jobs = pending(), len(self.jobs)
        outcomes = [drawn[draws] for draws in ranges]
        new_tokens = {}
        for span, span_outcomes in zip(plan.spans, outcomes, strict=True):
            if span.drafts:
                del span_outcomes[_accepted(span, span_outcomes) + 1 :]
            if any(token < 0 for token, _ in span_outcomes):
                self.abort(span.request_id, _NO_TOKEN)
            elif span.samples:
                drawn_tokens = span_outcomes[len(span.scored_tokens) :]
                new_tokens[span.request_id] = [token for token, _ in drawn_tokens]
        self._set_clock()
        sampled = {request_id: tokens[-1] for request_id, tokens in new_tokens.items()}
        accepted = {request_id: len(tokens) - 1 for request_id, tokens in new_tokens.items()}
        self.scheduler.commit(plan, sampled, accepted)
        self._transfer()  # before a caller hears of its result, and may shut down
        has_prompts, elapsed = len(decodes) < len(plan.spans), time.perf_counter_ns() - started
        rows = sum(len(span.tokens) for span in plan.spans)
        if self.remote and has_prompts:
            self.remote.computed(rows, elapsed)
        if self.speculator:
            self.speculator.observe(plan, new_tokens, None if has_prompts else elapsed)
        for span, span_outcomes in zip(plan.spans, outcomes, strict=True):
            if span_outcomes and (job := self.jobs.get(span.request_id)):
                self._report(job, span, span_outcomes)
        drafting_ns = self._prepare_next([self.jobs[i] for i in sampled if i in self.jobs])
        if self.pacer:
            self.pacer.observe(plan, has_prompts, elapsed + drafting_ns)

        if self.observers:
            record = StepRecord(
                started_ns=started,
                ended_ns=time.perf_counter_ns(),
                prefill_requests=len(plan.spans) - len(decodes),
                prefill_tokens=rows - sum(len(span.tokens) for span in decodes),
                decode_requests=len(decodes),
                finished_requests=open_jobs - len(self.jobs),
                queued_ns=queued,
                drafted_requests=sum(span.drafts > 0 for span in decodes),
                draft_tokens=sum(span.drafts for span in decodes),
                accepted_tokens=sum(accepted.values()),
                drafting_ns=drafting_ns,
                spans=plan.spans,
            )
            for observer in self.observers:
                observer(record)

    def _prepare_next(self, jobs: list[Job]) -> int:
        """Gets drafts, and then masks for them. Returns the time that drafting took."""
        running = len(self.scheduler.running)
        drafting_ns = self.speculator.propose(jobs, running) if self.speculator else 0
        if guided := [(job.request, job.guide) for job in jobs if job.guide]:
            self.guidance.start(guided, self.wake)
        return drafting_ns

    def _drop(self, job: Job) -> None:
        del self.jobs[job.request.id]
        self.scheduler.abort(job.request.id)
        if self.speculator:
            self.speculator.release(job)

    def _set_clock(self) -> None:
        self.scheduler.cache.now = disk.now()

    def _transfer(self) -> None:
        cache = self.scheduler.cache
        transfers = cache.take_transfers()
        if self.remote:
            self.remote.look_up(cache.look_ups, self.wake)
            cache.look_ups, transfers = [], list(map(self.remote.timed, transfers))
        if transfers:
            self._move(transfers, self._on_load)

    def _on_load(self, request_id: int, blocks: int) -> None:
        if self.remote:
            self.remote.loaded(request_id, blocks)
        self._loaded.append((request_id, blocks))
        self.wake()

    def _is_decode(self, span: Span) -> bool:
        """It may have drafts, or the few tokens that rejected drafts have left to compute."""
        request = self.jobs[span.request_id].request
        most = self.scheduler.cache.tiers.block_tokens if self.speculator else 1
        is_short = len(span.tokens) <= most
        return span.drafts > 0 or (
            span.samples and is_short and span.position >= request.prompt_length
        )

    def _time_queued(self, span: Span, now: int) -> int:
        job = self.jobs[span.request_id]
        if job.started_ns is not None:
            return 0
        job.started_ns = now
        return now - job.queued_ns

    def _report(self, job: Job, span: Span, outcomes: list[Outcome]) -> None:
        scored, request = len(span.scored_tokens), job.request
        updates = [Update(*outcome) for outcome in outcomes[scored:]] or [Update()]
        if scored:
            updates[0] = updates[0]._replace(
                prompt_scores=[scores for _, scores in outcomes[:scored]]
            )
        if span.samples and request.finished:
            stopped = updates[-1].token in request.stop_tokens
            updates[-1] = updates[-1]._replace(finish_reason="stop" if stopped else "length")
        if any(map(job.listener, updates)) or updates[-1].finish_reason:
            self._drop(job)


def _accepted(span: Span, outcomes: Sequence[Outcome]) -> int:
    """A draft is right if it is the token that was drawn. A failed draw waits for a later step."""
    for index, draft in enumerate(span.tokens[-span.drafts :]):
        if outcomes[index][0] != draft or outcomes[index + 1][0] < 0:
            return index
    return span.drafts
