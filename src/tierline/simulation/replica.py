"""One engine in simulated time, which is in nanoseconds."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from tierline.config.settings import Settings
from tierline.core.cache import Cache, Tiers
from tierline.core.plan import Plan
from tierline.core.request import Request
from tierline.core.step import Budget
from tierline.core.transfers import Load, Save, Swap
from tierline.runtime.cache_groups import CacheGroups
from tierline.runtime.scheduling import pacer_of, policy_of
from tierline.simulation.costs import Attention, Costs, Piece, Work
from tierline.simulation.stores import Store
from tierline.simulation.stretches import Stretch, StretchingScheduler, are_alike, made_up_token

NEVER = 1 << 200
_LOOK_UP_SECONDS = 0.001
_STEPS_TO_SETTLE = 8  # for the pacer's average


@dataclass(frozen=True)
class Engine:
    """What every replica is like."""

    settings: Settings
    groups: CacheGroups
    token_work: int
    on_gpu: bool
    costs: Costs
    primary_blocks: int
    host_blocks: int = 0
    takes_stretches: bool = True


class _Step(NamedTuple):
    plan: Plan
    budget: Budget | None
    has_prompts: bool
    is_steady: bool  # it finishes no prompt, and is like the one before
    paced_ns: int  # its time as the pacer sees it


class Replica:
    """At the time `due`, call `finish_step` and then `start_step`."""

    def __init__(self, engine: Engine, disk: Store | None, remote: Store | None) -> None:
        settings, groups = engine.settings, engine.groups
        self._engine, self._costs, self._disk, self._remote = engine, engine.costs, disk, remote
        self._attention = Attention(groups)
        tiers = Tiers(
            groups.block_tokens,
            engine.primary_blocks,
            engine.host_blocks,
            disk.__contains__ if disk else None,
            settings.kv_cache_config.secondary_offload_min_priority,
            self if remote else None,
        )
        self.cache = Cache(tiers)
        self._scheduler = StretchingScheduler(
            policy_of(settings), self.cache, groups.tables, groups.recurrent
        )
        self._pacer = pacer_of(settings, engine.token_work, engine.on_gpu)
        self._events: list[tuple[int, int, Callable[[], None]]] = []  # a heap
        self._turns = count()
        self._step: _Step | None = None
        self._last = Plan(())
        self._stretch: Stretch | None = None
        self._started = self._intake_end = self._loads_end = 0
        self._lost = 0.0  # seconds that other work takes from the next step
        self._touched = 0  # blocks whose first use has been charged
        self.due = NEVER
        self.busy_ns = 0
        self.decode_ns = 0  # of that, what the steps would have taken without prompts

    def is_worth_asking(self, tokens: int) -> bool:
        return True

    def is_quicker(self, blocks: int, tokens: int) -> bool:
        computing = self._costs.step.seconds(self._attention.work_of([(0, tokens, False)]))
        return _LOOK_UP_SECONDS + blocks * self._costs.remote_block < computing

    def add(self, request: Request, now: int) -> None:
        """The server takes requests in one by one, so the first of a burst starts by itself."""
        if self._step:
            self._lost += self._costs.request * self._costs.request_share
        self._intake_end = max(now, self._intake_end) + _ns(self._costs.request)
        self._later(self._intake_end, partial(self._scheduler.add, request))

    def finish_step(self, now: int) -> list[Request]:
        """Returns the requests that have got their first token or their last."""
        step, stretch, elapsed = self._step, self._stretch, now - self._started
        self._step = self._stretch = None
        if not step:
            return []
        self.cache.now, self.busy_ns = now // 1000, self.busy_ns + elapsed
        if stretch:
            self._finish_stretch(stretch, step, elapsed)
            return []
        running = self._scheduler.running
        sampled = [running[span.request_id] for span in step.plan.spans if span.samples]
        self._scheduler.commit(step.plan, {r.id: made_up_token(r) for r in sampled})
        self._transfer(now)
        if self._pacer:
            self._pacer.observe(step.plan, step.has_prompts, step.paced_ns)
        changed = [r for r in sampled if r.finished or len(r.tokens) == r.prompt_length + 1]
        if step.is_steady and not changed and self._next_event > now:
            self._start_stretch(step, now)
        return changed

    def start_step(self, now: int) -> None:
        if self._step:  # a stretch has begun
            return
        scheduler, self.cache.now = self._scheduler, now // 1000
        while self._next_event <= now:
            heapq.heappop(self._events)[2]()
        generating = {r.id for r in scheduler.running.values() if scheduler.is_generating(r)}
        while True:
            budget = self._pacer.budget(len(generating)) if self._pacer else None
            plan = scheduler.schedule(budget)
            self._transfer(now)
            if plan.spans or not budget or budget.work:
                break
        if not plan.spans:
            self.due = self._next_event
            return
        prompts = [span for span in plan.spans if span.request_id not in generating]
        is_steady = are_alike(plan, self._last) and not any(span.samples for span in prompts)
        is_steady &= not budget or budget.work > 0
        pieces = [(span.position, len(span.tokens), span.samples) for span in plan.spans]
        work = self._attention.work_of(pieces)
        computing, streaming = self._costs.step.seconds(work), self._streaming(work)
        if decodes := pieces[: len(pieces) - len(prompts)]:
            self.decode_ns += _ns(self._seconds(decodes) if prompts else computing + streaming)
        paced, self._lost = computing + self._lost, 0
        self._step, self._last = _Step(plan, budget, bool(prompts), is_steady, _ns(paced)), plan
        self._started, self.due = now, now + max(1, _ns(paced + streaming + self._touch()))

    @property
    def _next_event(self) -> int:
        return self._events[0][0] if self._events else NEVER

    def _later(self, time: int, action: Callable[[], None]) -> None:
        """The action comes before the first step that starts at this time or after."""
        heapq.heappush(self._events, (time, next(self._turns), action))
        if not self._step:
            self.due = min(self.due, time)
        elif self._stretch and time < self.due:
            self._end_stretch_by(self._stretch, time)

    def _seconds(self, pieces: Iterable[Piece]) -> float:
        work = self._attention.work_of(pieces)
        return self._costs.step.seconds(work) + self._streaming(work)

    def _streaming(self, work: Work) -> float:
        """The server takes this between two steps, so the pacer does not see it."""
        costs = self._costs
        return costs.streamed_step + costs.streamed_token * work.samples if work.samples else 0

    def _touch(self) -> float:
        """A real replica pays this bit by bit as it writes, so it must not jolt the pacer."""
        fresh = self.cache.pool.touched - self._touched
        self._touched += fresh
        return fresh * self._costs.fresh_block

    def _start_stretch(self, step: _Step, now: int) -> None:
        if not self._engine.takes_stretches:
            return
        stretch = self._scheduler.stretch_after(step.plan, step.budget, self._engine.token_work)
        if stretch:
            self._step, self._stretch, self._started = step, stretch, now
            self.due = self._end_of(stretch, stretch.steps)
            if self._next_event < self.due:
                self._end_stretch_by(stretch, self._next_event)

    def _end_of(self, stretch: Stretch, steps: int) -> int:
        return self._started + max(steps, _ns(steps * self._seconds(stretch.mean_step(steps))))

    def _end_stretch_by(self, stretch: Stretch, time: int) -> None:
        """With the step that is running then."""
        lengths = range(stretch.steps)
        stretch.steps = bisect_left(lengths, time, lo=1, key=partial(self._end_of, stretch))
        self.due = self._end_of(stretch, stretch.steps)

    def _finish_stretch(self, stretch: Stretch, step: _Step, elapsed: int) -> None:
        if decodes := stretch.mean_step(stretch.steps)[: len(stretch.decodes)]:
            self.decode_ns += _ns(stretch.steps * self._seconds(decodes))
        self._scheduler.take(stretch)
        self._transfer(self._started + elapsed)
        if self._pacer and not step.has_prompts:
            paced = _ns(self._costs.step.seconds(self._attention.work_of(decodes)))
            for _ in range(min(stretch.steps, _STEPS_TO_SETTLE)):
                self._pacer.observe(step.plan, False, paced)

    def _transfer(self, now: int) -> None:
        costs, disk, remote = self._costs, self._disk, self._remote
        for transfer in self.cache.take_transfers():
            if isinstance(transfer, Swap):
                copies = (transfer.save_to is not None) + (transfer.restore_from is not None)
                self._lost += copies * costs.host_block / 2
            elif isinstance(transfer, Save):
                # The remote store knows no stamps, only when a block was last used.
                written: int = bool(disk and disk.save(transfer.key, transfer.stamp))
                written += bool(remote and remote.save(transfer.key, now))
                self._lost += written * costs.store_write
            else:
                self._load(transfer, now)
        while remote and self.cache.look_ups:
            request_id, keys = self.cache.look_ups.pop(0)
            found = frozenset(key for key in keys if key in remote)
            answer = partial(self._scheduler.finish_look_up, request_id, found)
            self._later(now + _ns(_LOOK_UP_SECONDS), answer)

    def _load(self, load: Load, now: int) -> None:
        """One after another, beside the steps."""
        far, seconds, arrived = set(load.remote), 0.0, 0
        for place, key in enumerate(load.keys):
            store = self._remote if place in far else self._disk
            if not (store and key in store):
                break
            seconds += self._costs.remote_block if place in far else self._costs.disk_block
            arrived += 1
        self._loads_end = max(now, self._loads_end) + _ns(seconds)
        self._later(self._loads_end, partial(self._scheduler.finish_load, load.request_id, arrived))


def _ns(seconds: float) -> int:
    return math.ceil(seconds * 1e9)
