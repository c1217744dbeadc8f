"""Fake tiers hold each token's history in its slot, and every request must read back its own."""

import random
from array import array
from collections import Counter, deque
from itertools import product

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.core.window import first_read, random_groups
from tierline.core.block_table import NO_BLOCK
from tierline.core.cache import Cache, Tiers
from tierline.core.counters import Counters
from tierline.core.groups import FullAttention, Recurrent
from tierline.core.keys import state_keys
from tierline.core.manager import CacheManager
from tierline.core.request import Request, Status
from tierline.core.retention import Claim, Retention
from tierline.core.scheduler import Scheduler
from tierline.core.step import Budget, Policy
from tierline.core.transfers import Save, Swap

STOP = 2
POLICIES = st.builds(
    Policy,
    max_batch_size=st.integers(1, 5),
    max_num_tokens=st.integers(1, 16),
    chunk_prompts=st.booleans(),
    wait_for_prefixes=st.booleans(),
    reserve_outputs=st.booleans(),
    plans_in_flight=st.integers(1, 3),
    longest_chunk=st.sampled_from([None, None, 3]),
    short_first=st.booleans(),
)
CLAIMS = st.builds(Claim, st.sampled_from([0, 35, 90]), st.sampled_from([None, 0, 50]))
RETENTIONS = st.none() | st.builds(
    lambda start, claim, output: Retention(((range(start, 8), claim),), output),
    st.integers(0, 6),
    CLAIMS,
    CLAIMS,
)


def next_token(history):
    return (sum(history) + len(history)) % 3


class FickleRemote:
    def __init__(self, seed):
        self.generator = random.Random(seed)

    def is_worth_asking(self, tokens):
        return self.generator.random() < 0.9

    def is_quicker(self, blocks, tokens):
        return self.generator.random() < 0.7


class Scheduling(RuleBasedStateMachine):
    def __init__(self, windows, states, seen):
        super().__init__()
        self.windows, self.states, self.seen = windows, states, seen

    @initialize(
        policy=POLICIES,
        size=st.sampled_from([2, 4]),
        spare=st.integers(0, 4),
        host=st.sampled_from([0, 1, 4, 30]),
        disk=st.booleans(),
        remote=st.booleans(),
        seed=st.integers(0, 1000),
    )
    def start(self, policy, size, spare, host, disk, remote, seed):
        self.policy, self.size = policy, size
        self.primary, self.host, self.disk = {}, {}, {}
        groups = random_groups(random.Random(seed), size) if self.windows else [FullAttention()]
        self.guesses = random.Random(seed) if seed % 5 < 2 else None
        self.budget = Budget(10 * (seed % 7), 10) if seed % 7 > 3 else None
        shape = 1 + seed % 3, size, size * (1 + seed % 4), bool(self.guesses)
        recurrent = Recurrent(*shape) if self.states else None
        blocks = sum(group.holds_at_most(20 // size) for group in groups) + spare
        blocks += recurrent.holds_at_most() * (1 + seed % 2) if recurrent else 0

        def on_disk(key):
            """`self.disk` stands for both stores. Beside a remote tier, the disk has only half."""
            return key in self.disk and not (remote and key[0] % 2)

        shared = FickleRemote(seed) if remote else None
        tiers = Tiers(size, blocks, host, on_disk if disk else None, 30, shared)
        self.groups, self.recurrent = groups, recurrent
        self.cache = Cache(tiers)
        self.scheduler = Scheduler(policy, self.cache, groups, recurrent)
        self.requests, self.scored, self.aborted = [], {}, set()
        self.plans, self.loads, self.saves = deque(), [], []

    @rule(
        stem=st.integers(0, 8),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=4),
        outputs=st.integers(1, 9),
        stops=st.booleans(),
        scores=st.sampled_from([False, False, True]),
        root=st.sampled_from([b"a", b"a", b"a", b"b", None]),
        retention=RETENTIONS,
        copies=st.integers(1, 3),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
    )
    def add(self, stem, tail, outputs, stops, scores, root, retention, copies, priority):
        for copy in range(copies):
            tokens = array("i", [copy] * stem + tail)
            limits = len(tokens) + outputs, frozenset([STOP] if stops else [])
            request = Request(
                len(self.requests), tokens, *limits, scores, root, retention, priority
            )
            self.requests.append(request)
            self.scored[request.id] = []
            self.scheduler.add(request)

    @precondition(lambda self: self.requests)
    @rule(choice=st.integers(0, 100))
    def abort(self, choice):
        self.aborted.add(choice % len(self.requests))
        self.scheduler.abort(choice % len(self.requests))

    @rule()
    def forget(self):
        self.cache.forget()

    @precondition(lambda self: len(self.plans) < 3)
    @rule()
    def schedule(self):
        self.cache.now += 10
        plan = self.scheduler.schedule(self.budget)
        assert sum(len(span.tokens) for span in plan.spans) <= self.policy.max_num_tokens
        assert len({span.request_id for span in plan.spans}) == len(plan.spans)
        self.plans.append(plan)
        self.transfer()

    def transfer(self):
        for transfer in self.cache.take_transfers():
            if isinstance(transfer, Swap):
                block, save_to, restore_from = transfer
                self.write([save for save in self.saves if save.block == block])
                incoming = self.host[restore_from] if restore_from is not None else {}
                if save_to is not None:
                    assert save_to < self.cache.tiers.host_blocks
                    self.host[save_to] = self.primary[block]
                self.primary[block] = dict(incoming)
            elif isinstance(transfer, Save):
                self.saves.append(transfer)
            else:
                self.loads.append(transfer)

    def write(self, saves):
        for save in saves:
            content = dict(self.primary[save.block])
            assert len(content) == self.size or set(content) == {"state"}
            assert self.disk.setdefault(save.key, content) == content
            self.saves.remove(save)

    @precondition(lambda self: self.saves)
    @rule(dropped=st.integers(0, 1))
    def write_to_disk(self, dropped):
        del self.saves[:dropped]
        self.write(list(self.saves))

    @precondition(lambda self: self.disk)
    @rule(choice=st.integers(0, 100))
    def lose_a_file(self, choice):
        del self.disk[list(self.disk)[choice % len(self.disk)]]

    @precondition(lambda self: self.cache.look_ups)
    @rule(is_late=st.sampled_from([False, False, False, True]))
    def finish_look_ups(self, is_late):
        """An answer that comes too late is that nothing is there."""
        while self.cache.look_ups:
            request_id, keys = self.cache.look_ups.pop()
            found = frozenset(key for key in keys if key in self.disk and not is_late)
            self.scheduler.finish_look_up(request_id, found)

    @precondition(lambda self: self.loads)
    @rule(choice=st.integers(0, 10), damaged=st.integers(0, 5))
    def finish_load(self, choice, damaged):
        """Writes as late as it may, and leaves rubbish from the first failure on."""
        load = self.loads.pop(choice % len(self.loads))
        failures = (i for i, key in enumerate(load.keys) if i == damaged or key not in self.disk)
        good = next(failures, len(load.keys))
        for index, (key, block) in enumerate(zip(load.keys, load.blocks, strict=True)):
            rubbish = dict.fromkeys(range(self.size))
            self.primary[block] = dict(self.disk[key]) if index < good else rubbish
        self.scheduler.finish_load(load.request_id, good)
        self.seen["failed_loads"] += good < len(load.keys)
        self.seen["restarts"] += self.requests[load.request_id].status is Status.WAITING

    @precondition(lambda self: self.plans)
    @rule()
    def run_and_commit(self):
        """Runs as late as it may, and writes before it reads, as a layer does."""
        plan, sampled, accepted = self.plans.popleft(), {}, {}
        for span, group in product(plan.spans, range(len(self.groups))):
            for position in range(span.position, span.position + len(span.tokens)):
                block = self.block(span, group, position)
                block[position % self.size] = self.content(span, group, position)
        for span in plan.spans:
            end = span.position + len(span.tokens)
            known, tokens = end - span.drafts, self.requests[span.request_id].tokens
            assert span.tokens[: known - span.position] == tuple(tokens[span.position : known])
            for group, kind in enumerate(self.groups):
                for position in range(first_read(kind, span.position), end):
                    stored = self.block(span, group, position)[position % self.size]
                    assert stored == self.content(span, group, position)
            if self.recurrent:
                self.update_state(span, end)
            assert 0 <= span.first_scored <= len(span.tokens) - len(span.scored_tokens)
            first = span.position + span.first_scored
            self.scored[span.request_id] += enumerate(span.scored_tokens, first + 1)
            if span.samples:
                history = self.history(span, end - 1)
                wrong = (at for at in range(known, end) if history[at] != next_token(history[:at]))
                kept = next(wrong, end)
                sampled[span.request_id], accepted[span.request_id] = (
                    next_token(history[:kept]),
                    kept - known,
                )
                self.seen["rejected"] += end - kept
        self.scheduler.commit(plan, sampled, accepted)
        for request_id in sampled if self.guesses else ():
            self.guess(self.requests[request_id])

    def guess(self, request):
        tokens = list(request.tokens)
        for _ in range(min(self.guesses.randrange(7), request.max_length - len(tokens) - 1)):
            if (token := (next_token(tokens) + (self.guesses.random() < 0.2)) % 3) == STOP:
                break
            tokens.append(token)
        request.drafts = tuple(tokens[len(request.tokens) :])

    def update_state(self, span, end):
        before, after = span.block_tables[-2:]
        assert len(set(after)) == self.recurrent.blocks
        for part, (old, new) in enumerate(zip(before, after, strict=True)):
            if span.position:
                assert self.primary[old] == {"state": self.content(span, ~part, span.position - 1)}
            self.primary[new] = {"state": self.content(span, ~part, end - 1)}

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            self.finish_look_ups(is_late=False)
            self.schedule()
            self.run_and_commit()

    def block(self, span, group, position):
        index = position // self.size - span.first_blocks[group]
        assert index >= 0
        block = span.block_tables[group][index]
        assert 0 <= block < self.cache.tiers.primary_blocks
        return self.primary.setdefault(block, {})

    def history(self, span, position):
        earlier = self.requests[span.request_id].tokens[: span.position]
        return (*earlier, *span.tokens)[: position + 1]

    def content(self, span, group, position):
        """Marked with those who may read it."""
        owner = self.requests[span.request_id].root or span.request_id
        return owner, group, self.history(span, position)

    @invariant()
    def limits_hold(self):
        assert len(self.scheduler.running) <= self.policy.max_batch_size
        tables = [table for request in self.requests for table in request.tables]
        held = {block for table in tables for block in table.blocks} - {NO_BLOCK}
        held |= {
            block
            for r in self.requests
            for block in r.state.saved + r.state.working + r.state.spare
        }
        assert self.cache.pool.held == len(held)
        assert len(self.cache.host) <= self.cache.tiers.host_blocks
        keys = {key for table in tables for key in table.keys}
        keys |= {key for r in self.requests if r.parked for chain in r.parked.keys for key in chain}
        if self.recurrent:
            keys |= {part for key in keys for part in state_keys(key, self.recurrent.blocks)}
            keys |= {key for r in self.requests if r.parked for key in r.parked.state_keys}
        in_host = [key for key in keys if key in self.cache.host]
        assert len(in_host) == len(self.cache.host)
        assert not any(key in self.cache.pool for key in in_host)
        assert not (self.policy.reserve_outputs and self.scheduler.counters.preemptions)

    @invariant()
    def the_quick_check_rules_out_no_hit(self):
        manager = CacheManager(self.cache, self.groups, self.recurrent)
        for request in self.scheduler.waiting.first(3):
            assert manager.may_hit(request, manager.find_in_memory(request).tokens)

    @invariant()
    def statuses_are_true(self):
        loading = {load.request_id for load in self.loads}
        in_use = loading | {span.request_id for plan in self.plans for span in plan.spans}
        for request in self.requests:
            if request.id in self.scheduler.waiting:
                expected = Status.WAITING
            elif request.id in self.scheduler.running:
                expected = Status.LOADING if request.id in loading else Status.RUNNING
            else:
                expected = Status.DRAINING if request.id in in_use else Status.FINISHED
            assert request.status is expected
            if expected in (Status.WAITING, Status.FINISHED):
                assert not any(table.blocks for table in request.tables)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        while self.plans:
            self.run_and_commit()
        while self.scheduler.running or self.scheduler.waiting or self.loads:
            self.schedule()
            idle = not self.plans[0].spans and (self.scheduler.running or self.scheduler.waiting)
            assert self.loads or self.cache.look_ups or not idle, "the scheduler has stalled"
            self.finish_look_ups(is_late=False)
            self.run_and_commit()
            if self.loads:
                self.finish_load(0, len(self.requests) % 4)
        assert self.cache.pool.held == 0
        for request in (r for r in self.requests if r.id not in self.aborted):
            expected = list(request.tokens[: request.prompt_length])
            scores = list(enumerate(expected))[1:] if request.scores_prompt else []
            while len(expected) < request.max_length:
                expected.append(next_token(expected))
                if expected[-1] in request.stop_tokens:
                    break
            assert list(request.tokens) == expected
            assert self.scored[request.id] == scores
        counters = self.scheduler.counters
        self.seen.update(vars(counters) | {"accepted_by_position": counters.accepted_tokens})


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("windows", [False, True])
def test_every_request_reads_its_own_history(windows, states):
    seen = Counter()  # over all examples
    run_state_machine_as_test(
        lambda: Scheduling(windows, states, seen),
        settings=settings(max_examples=400, stateful_step_count=40),
    )
    never = {name for name in vars(Counters()) if not seen[name]}
    assert never == (set() if windows or states else {"state_miss_tokens"})
    assert seen["failed_loads"] and seen["rejected"]
    assert bool(seen["restarts"]) == (windows or states)
