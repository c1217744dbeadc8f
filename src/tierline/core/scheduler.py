"""Decides which tokens each step computes, and in which blocks."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from tierline.core.keys import extend_keys
from tierline.core.plan import Plan, Span
from tierline.core.pool import BlockPool
from tierline.core.request import Request


@dataclass(frozen=True)
class Policy:
    block_tokens: int
    max_batch_size: int
    max_num_tokens: int
    chunk_prompts: bool = True
    reuse_blocks: bool = True
    wait_for_prefixes: bool = True
    reserve_outputs: bool = False  # start a request only if it will never have to be paused


@dataclass
class Counters:
    started: int = 0
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0  # counts what is computed again after a pause
    hit_tokens: int = 0  # counts what is found again after a pause
    missed_blocks: int = 0
    allocated_blocks: int = 0
    pauses: int = 0


class Scheduler:
    """First come, first served. Several Plans may be in flight; commit them in order."""

    def __init__(self, policy: Policy, block_count: int) -> None:
        self.policy = policy
        self.pool = BlockPool(block_count)
        self.counters = Counters()
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # oldest first
        self._draining: dict[int, Request] = {}  # aborted, but a Plan still uses their blocks

    def add(self, request: Request) -> None:
        if not 0 < request.prompt_length < request.max_length:
            raise ValueError("a request needs a prompt and room for one more token")
        if self._blocks_at_most(request) > self.pool.capacity:
            raise ValueError("the request can never fit the pool")
        self.waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        if request := self.waiting.pop(request_id, None):
            request.finished = True
        elif request := self.running.get(request_id):
            self._finish(request)

    def schedule(self) -> Plan:
        spans: list[Span] = []
        budget = self.policy.max_num_tokens
        pauses = self.counters.pauses
        short_of_blocks = False
        for request in list(self.running.values()):
            count = min(len(request.tokens) - request.scheduled, budget)
            if count == 0 or request.id not in self.running:
                continue
            if self._make_room(request):
                spans.append(self._take(request, count))
                budget -= count
            else:
                short_of_blocks = True
        if self.waiting and budget and pauses == self.counters.pauses and not short_of_blocks:
            spans += self._start_waiting(budget)
        return Plan(tuple(spans))

    def commit(self, plan: Plan, sampled: Mapping[int, int]) -> None:
        """`sampled` gives the new token of each request that the Plan sampled for."""
        for span in plan.spans:
            end = span.position + len(span.tokens)
            if request := self._draining.get(span.request_id):
                request.computed = end
                if not request.in_flight:
                    self._release(self._draining.pop(request.id))
                continue
            request = self.running[span.request_id]
            request.computed = end
            new_prompt_tokens = min(end, request.prompt_length) - span.position
            self.counters.computed_prompt_tokens += max(0, new_prompt_tokens)
            self._publish(request, span.position)
            if span.samples:
                token = sampled[request.id]
                request.tokens.append(token)
                if token in request.stop_tokens or len(request.tokens) == request.max_length:
                    self._finish(request)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.policy.block_tokens)

    def _blocks_at_most(self, request: Request) -> int:
        return self._blocks_for(request.max_length - 1)  # the last token is never computed

    def _blocks_wanted(self, request: Request) -> int:
        """How many blocks must be within a request's reach for it to run."""
        if self.policy.reserve_outputs:
            return self._blocks_at_most(request)
        return self._blocks_for(len(request.tokens))

    def _grow(self, request: Request) -> None:
        while len(request.blocks) < self._blocks_for(len(request.tokens)):
            request.blocks.append(self.pool.allocate())
            self.counters.allocated_blocks += 1

    def _make_room(self, request: Request) -> bool:
        """Gets blocks for the request's tokens, pausing the newest requests if it has to."""
        while self._blocks_for(len(request.tokens)) - len(request.blocks) > self.pool.available:
            newest = next(reversed(self.running.values()))
            if newest.in_flight or self._draining:
                return False
            self._pause(newest)
            if newest is request:
                return False
        self._grow(request)
        return True

    def _pause(self, request: Request) -> None:
        self._release(self.running.pop(request.id))
        request.scheduled = request.computed = 0
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        self.counters.pauses += 1

    def _start_waiting(self, budget: int) -> list[Span]:
        places = self.policy.max_batch_size - len(self.running)
        if places == 0:
            return []
        promised = sum(self._blocks_wanted(r) - len(r.blocks) for r in self.running.values())
        coming = {key for r in self.running.values() for key in self._keys_to_come(r)}
        spans = []
        # A request that waits for a prefix keeps its place, so the walk never grows with the queue.
        for request in islice(self.waiting.values(), places):
            keys = self._reusable_keys(request)
            hits = self.pool.find_prefix(keys)
            if len(hits) < len(keys) and keys[len(hits)] in coming:
                continue
            wanted = self._blocks_wanted(request)
            count = len(request.tokens) - len(hits) * self.policy.block_tokens
            must_be_whole = not self.policy.chunk_prompts and count <= self.policy.max_num_tokens
            if budget < (count if must_be_whole else 1):
                break
            if wanted - self.pool.count_held(hits) > self.pool.available - promised:
                break
            self._start(request, hits)
            promised += wanted - len(request.blocks)
            coming.update(self._keys_to_come(request))
            spans.append(self._take(request, min(count, budget)))
            budget -= len(spans[-1].tokens)
        for span in spans:
            del self.waiting[span.request_id]
        return spans

    def _reusable_keys(self, request: Request) -> list[bytes]:
        if not self.policy.reuse_blocks:
            return []
        extend_keys(request.keys, request.tokens, self.policy.block_tokens)
        # A token whose logits are needed has to be computed, in a block of the request's own.
        reusable = request.scored if request.awaits_scores else len(request.tokens) - 1
        return request.keys[: reusable // self.policy.block_tokens]

    def _keys_to_come(self, request: Request) -> list[bytes]:
        if not self.policy.wait_for_prefixes:
            return []
        return request.keys[request.computed // self.policy.block_tokens :]

    def _start(self, request: Request, hits: list[int]) -> None:
        self.pool.hold(hits)
        request.blocks = list(hits)
        request.scheduled = request.computed = len(hits) * self.policy.block_tokens
        self._grow(request)
        self.running[request.id] = request
        self.counters.hit_tokens += request.computed
        self.counters.missed_blocks += len(request.blocks) - len(hits)
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.counters.started += 1
            self.counters.prompt_tokens += request.prompt_length

    def _take(self, request: Request, count: int) -> Span:
        start, end = request.scheduled, request.scheduled + count
        request.scheduled = end
        first_scored = 0
        scored_tokens: tuple[int, ...] = ()
        if request.awaits_scores and request.scored < end:
            first = request.scored
            request.scored = min(end, request.prompt_length - 1)
            first_scored = first - start
            scored_tokens = tuple(request.tokens[first + 1 : request.scored + 1])
        tokens, samples = tuple(request.tokens[start:end]), end == len(request.tokens)
        blocks = tuple(request.blocks)
        return Span(request.id, start, tokens, blocks, samples, first_scored, scored_tokens)

    def _publish(self, request: Request, since: int) -> None:
        if not self.policy.reuse_blocks:
            return
        size = self.policy.block_tokens
        for index in range(since // size, request.computed // size):
            extend_keys(request.keys, request.tokens, size)
            self.pool.publish(request.blocks[index], request.keys[index])

    def _finish(self, request: Request) -> None:
        request.finished = True
        del self.running[request.id]
        if request.in_flight:
            self._draining[request.id] = request
        else:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        request.blocks = []
