"""Decides which requests run, and which of their tokens each step computes."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from operator import attrgetter

from tierline.core.cache import Cache
from tierline.core.counters import Counters
from tierline.core.groups import CacheGroup, FullAttention, Recurrent
from tierline.core.manager import CacheManager
from tierline.core.overtaking import overtakers
from tierline.core.plan import Plan, Span
from tierline.core.prefix import Hit
from tierline.core.queue import WaitingQueue
from tierline.core.request import Request, Status
from tierline.core.step import Budget, Policy, Step

_MOST_LOOKED_AT = 64  # waiting requests, in the search for one that may overtake


@dataclass
class _Admissions:
    """What is left in this step for requests that start."""

    headroom: int
    coming: set[bytes]  # keys that running requests are going to publish


class Scheduler:
    """By priority, and then first come, first served. Commit Plans in the order of their making.

    Any call may leave transfers in the cache, which come before the next Plan is run.
    """

    def __init__(
        self,
        policy: Policy,
        cache: Cache,
        groups: Sequence[CacheGroup] = (FullAttention(),),
        recurrent: Recurrent | None = None,
    ) -> None:
        self.policy = policy
        self.cache = cache
        self.waiting = WaitingQueue()
        self.running: dict[int, Request] = {}  # oldest first, those that are loading included
        self._draining: dict[int, Request] = {}
        self._manager = CacheManager(cache, groups, recurrent)
        self._length = _final_length if policy.reserve_outputs else _known_length

    @property
    def counters(self) -> Counters:
        return self.cache.counters

    def is_generating(self, request: Request) -> bool:
        """After a rejected draft, a recurrent state has a few tokens to catch up on."""
        behind = len(request.tokens) - request.computed
        return request.has_output and behind <= self.cache.tiers.block_tokens

    def add(self, request: Request) -> None:
        if not 0 < request.prompt_length < request.max_length:
            raise ValueError("a request needs a prompt and room for one more token")
        if not self._manager.can_ever_fit(request, _final_length(request)):
            raise ValueError("the request can never fit the pool")
        self.waiting.add(request)

    def abort(self, request_id: int) -> None:
        if request := self.waiting.get(request_id):
            self.waiting.remove(request)
            request.status = Status.FINISHED
            self._manager.unpark(request)
        elif request := self.running.get(request_id):
            self._finish(request)

    def schedule(self, budget: Budget | None = None) -> Plan:
        """Requests that generate go first, then prompts, and drafts get what is left.

        Waiting requests start only if all running ones have their blocks.
        """
        step = Step(self.policy, len(self.running) + len(self.waiting), budget)
        ready, may_start = self._ready()
        prompts = []
        for request in ready:
            if not self.is_generating(request):
                prompts.append(request)
            elif count := step.fitting(_outstanding(request)):
                step.add(self._next_span(request, count), is_prompt=False)
        generating = len(step.spans)
        if prompts and step.takes_prompts:
            overtaken = self._let_overtake(step, prompts, may_start)
            prompts = [request for request in prompts if request not in overtaken]
        for request in prompts:
            may_start &= self._read_prompt(request, step)
        if may_start and step.takes_prompts and (places := self._places()):
            # One that waits for a prefix keeps its place, so the walk never grows with the queue.
            admissions = self._admissions()
            for request in self.waiting.first(places):
                if not self._admit(request, step, admissions):
                    break
        drafted = [self._with_drafts(span, step) for span in step.spans[:generating]]
        return Plan((*drafted, *step.spans[generating:]))

    def commit(
        self, plan: Plan, sampled: Mapping[int, int], accepted: Mapping[int, int] | None = None
    ) -> None:
        """Each request that was sampled for gains its `accepted` drafts, and then its new token."""
        for span in plan.spans:
            end = span.position + len(span.tokens) - span.drafts
            if request := self._draining.get(span.request_id):
                request.computed = end
                if not request.in_flight:
                    self._retire(self._draining.pop(request.id))
                continue
            request = self.running[span.request_id]
            if span.drafts:
                end = self._accept(request, span, (accepted or {}).get(request.id, 0))
            request.computed = end
            if span.position < request.prompt_length:
                prefilled = min(end, request.prompt_length) - span.position
                self.counters.computed_prompt_tokens += prefilled
            self._manager.commit(request, span.position)
            if span.samples:
                token = sampled[request.id]
                request.tokens.append(token)
                request.drafts = ()
                request.steps += 1
                if token in request.stop_tokens or len(request.tokens) == request.max_length:
                    self._finish(request)

    def finish_look_up(self, request_id: int, found: Set[bytes]) -> None:
        if request := self.waiting.get(request_id):
            request.is_looking_up, request.remote_keys = False, found
            request.look_ups, request.answered = request.look_ups + 1, self.cache.now

    def finish_load(self, request_id: int, blocks: int) -> None:
        """This many of a Load's leading blocks have arrived. The rest will be computed."""
        if request := self._draining.pop(request_id, None):
            self._retire(request)
            return
        request = self.running[request_id]
        if self._manager.finish_load(request, blocks):
            request.status = Status.RUNNING
            if not request.preemptions:
                request.cached_tokens = request.computed
        else:
            self._requeue(request)

    def _by_urgency(self) -> list[Request]:
        return sorted(self.running.values(), key=attrgetter("priority"))

    def _ready(self) -> tuple[list[Request], bool]:
        """The running requests that can go on, and whether there were blocks for them all."""
        ready, preemptions, held_up = [], self.counters.preemptions, False
        for request in self._by_urgency():
            if not _outstanding(request) or request.held or request.status is not Status.RUNNING:
                continue
            if not self._allocate(request):
                held_up = True
            elif request.scheduled < request.allocated:  # or else a commit has to come first
                ready.append(request)
        return ready, not held_up and preemptions == self.counters.preemptions

    def _allocate(self, request: Request) -> bool:
        """Gets blocks for the request's tokens, preempting the least urgent if it has to."""
        if len(request.tokens) <= request.allocated:
            return True
        while not self._manager.can_allocate(request):
            last = self._by_urgency()[-1]
            if last.in_flight or self._draining:
                return False
            self._preempt(last)
            if last is request:
                return False
        self._manager.allocate(request)
        return True

    def _preempt(self, request: Request) -> None:
        self._manager.park(request)
        self._requeue(request)
        request.look_ups, request.remote_keys = 0, frozenset()
        request.preemptions += 1
        self.counters.preemptions += 1

    def _requeue(self, request: Request) -> None:
        self._manager.free(self.running.pop(request.id))
        request.status = Status.WAITING
        request.scheduled = request.computed = 0
        self.waiting.add(request, at_front=True)

    def _places(self) -> int:
        return min(self.policy.max_batch_size - len(self.running), len(self.waiting))

    def _let_overtake(self, step: Step, prompts: list[Request], may_start: bool) -> list[Request]:
        """Gives others than the first prompt up to half of the step. Returns those of them."""
        head, *others = prompts
        needed = _outstanding(head)
        if step.chunk(head.scheduled, needed) == needed:
            return []
        queue = self.waiting.first(min(self._places(), _MOST_LOOKED_AT)) if may_start else []
        passing = overtakers(
            head, others, queue, self._tokens_left, self._may_be_within, self.policy.short_first
        )
        admissions = None
        with step.half_kept():
            for request in passing:
                if request.status is not Status.WAITING:
                    self._read_prompt(request, step)
                elif may_start:
                    admissions = admissions or self._admissions()
                    may_start = self._admit(request, step, admissions)
        served = {span.request_id for span in step.spans}
        return [request for request in others if request.id in served]

    def _tokens_left(self, request: Request) -> int:
        if request.status is Status.WAITING:
            return len(request.tokens) - self._manager.find_in_memory(request).tokens
        return _outstanding(request)

    def _may_be_within(self, request: Request, tokens: int) -> bool:
        needed = len(request.tokens) - tokens
        return request.status is not Status.WAITING or self._manager.may_hit(request, needed)

    def _read_prompt(self, request: Request, step: Step) -> bool:
        if count := step.chunk(request.scheduled, _outstanding(request)):
            step.add(self._next_span(request, count), is_prompt=True)
        return count > 0

    def _admissions(self) -> _Admissions:
        running = self.running.values()
        headroom = self._manager.headroom(running, self._length)
        return _Admissions(headroom, self._manager.keys_to_come(running))

    def _admit(self, request: Request, step: Step, admissions: _Admissions) -> bool:
        """Starts a waiting request if it can. False means that those behind it must wait too."""
        if not step.takes_prompts:
            return False
        manager = self._manager
        hit = manager.find_in_memory(request)
        waits = self.policy.wait_for_prefixes and not admissions.coming.isdisjoint(hit.awaits)
        if request.held or waits:
            return True
        if (cost := manager.cost(request, hit, self._length(request))) > admissions.headroom:
            return False
        if manager.awaits_look_up(request, hit):
            admissions.headroom -= cost  # it keeps its room too
            return True
        hit = manager.find_in_stores(request, hit)
        if not (hit.to_load or step.chunk(hit.tokens, len(request.tokens) - hit.tokens)):
            return False
        self._start(request, hit)
        admissions.headroom -= cost
        admissions.coming |= manager.keys_to_come([request])
        return bool(hit.to_load) or self._read_prompt(request, step)

    def _start(self, request: Request, hit: Hit) -> None:
        self._manager.start(request, hit)
        request.status = Status.LOADING if hit.to_load else Status.RUNNING
        self.waiting.remove(request)
        self.running[request.id] = request
        if request.cached_tokens is None:
            self.counters.started += 1
            self.counters.prompt_tokens += request.prompt_length
        if not request.preemptions:
            request.cached_tokens = request.computed

    def _next_span(self, request: Request, count: int) -> Span:
        """Schedules this many tokens, or as many of them as have blocks."""
        start = request.scheduled
        end = request.scheduled = min(start + count, request.allocated)
        first_scored = 0
        scored_tokens: tuple[int, ...] = ()
        if request.awaits_scores and request.scored < end:
            first = request.scored
            request.scored = min(end, request.prompt_length - 1)
            first_scored = first - start
            scored_tokens = tuple(request.tokens[first + 1 : request.scored + 1])
        tokens, samples = tuple(request.tokens[start:end]), end == len(request.tokens)
        tables, firsts = self._manager.tables_from(request, start)
        return Span(request.id, start, tokens, tables, samples, first_scored, scored_tokens, firsts)

    def _with_drafts(self, span: Span, step: Step) -> Span:
        request = self.running[span.request_id]
        if not (request.drafts and span.samples and span.position == request.computed):
            return span
        wanted = min(len(request.drafts), step.tokens_left)
        if not (count := self._manager.make_room_for_drafts(request, wanted)):
            return span
        step.tokens_left -= count
        tables, _ = self._manager.tables_from(request, span.position, has_drafts=True)
        tokens = span.tokens + request.drafts[:count]
        return span._replace(tokens=tokens, block_tables=tables, drafts=count)

    def _accept(self, request: Request, span: Span, count: int) -> int:
        """Takes this many of a Span's drafts. Returns how far the request is then computed."""
        self.counters.count_draft(span.drafts, count)
        request.tokens.extend(span.tokens[-span.drafts :][:count])
        stays = self._manager.take_drafts(request, all_right=count == span.drafts)
        request.scheduled = len(request.tokens) if stays else span.position
        return request.scheduled

    def _finish(self, request: Request) -> None:
        del self.running[request.id]
        if request.in_flight:
            request.status = Status.DRAINING
            self._draining[request.id] = request
        else:
            self._retire(request)

    def _retire(self, request: Request) -> None:
        request.status = Status.FINISHED
        self._manager.free(request)


def _outstanding(request: Request) -> int:
    return len(request.tokens) - request.scheduled


def _known_length(request: Request) -> int:
    return len(request.tokens)


def _final_length(request: Request) -> int:
    return request.max_length - 1  # the last token is never computed
