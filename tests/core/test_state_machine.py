"""A fake backend writes each token's history into its slot, and every request must read its own."""

from array import array
from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tierline.core.request import Request
from tierline.core.scheduler import Policy, Scheduler

STOP = 2
POLICIES = st.builds(
    Policy,
    block_tokens=st.sampled_from([2, 4]),
    max_batch_size=st.integers(1, 5),
    max_num_tokens=st.integers(1, 16),
    chunk_prompts=st.booleans(),
    reuse_blocks=st.booleans(),
    wait_for_prefixes=st.booleans(),
    reserve_outputs=st.booleans(),
)


def next_token(history):
    return (sum(history) + len(history)) % 3


class Scheduling(RuleBasedStateMachine):
    @initialize(policy=POLICIES, spare=st.integers(0, 6))
    def start(self, policy, spare):
        self.policy = policy
        self.scheduler = Scheduler(policy, 20 // policy.block_tokens + spare)
        self.requests, self.scored, self.aborted = [], {}, set()
        self.plans, self.slots = deque(), {}

    @rule(
        stem=st.integers(0, 8),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=4),
        outputs=st.integers(1, 9),
        stops=st.booleans(),
        scores=st.booleans(),
    )
    def add(self, stem, tail, outputs, stops, scores):
        tokens = array("i", [1] * stem + tail)
        stop_tokens = frozenset([STOP] if stops else [])
        request = Request(len(self.requests), tokens, len(tokens) + outputs, stop_tokens, scores)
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
        self.scheduler.pool.forget()

    @precondition(lambda self: len(self.plans) < 3)
    @rule()
    def schedule(self):
        plan = self.scheduler.schedule()
        assert sum(len(span.tokens) for span in plan.spans) <= self.policy.max_num_tokens
        assert len({span.request_id for span in plan.spans}) == len(plan.spans)
        self.plans.append(plan)

    @precondition(lambda self: self.plans)
    @rule()
    def run_and_commit(self):
        """Runs as late as it may, and writes before it reads, as a layer does."""
        plan, sampled = self.plans.popleft(), {}
        for span in plan.spans:
            for position in range(span.position, span.position + len(span.tokens)):
                self.slots[self.slot(span, position)] = self.history(span, position)
        for span in plan.spans:
            end = span.position + len(span.tokens)
            assert span.tokens == self.history(span, end - 1)[span.position :]
            for position in range(end):
                assert self.slots[self.slot(span, position)] == self.history(span, position)
            assert 0 <= span.first_scored <= len(span.tokens) - len(span.scored_tokens)
            first = span.position + span.first_scored
            self.scored[span.request_id] += enumerate(span.scored_tokens, first + 1)
            if span.samples:
                sampled[span.request_id] = next_token(self.history(span, end - 1))
        self.scheduler.commit(plan, sampled)

    @rule(count=st.integers(1, 5))
    def step(self, count):
        for _ in range(count):
            self.schedule()
            self.run_and_commit()

    def slot(self, span, position):
        index, offset = divmod(position, self.policy.block_tokens)
        return span.blocks[index], offset

    def history(self, span, position):
        return tuple(self.requests[span.request_id].tokens[: position + 1])

    @invariant()
    def limits_hold(self):
        assert len(self.scheduler.running) <= self.policy.max_batch_size
        assert self.scheduler.pool.held == len({b for r in self.requests for b in r.blocks})
        assert not (self.policy.reserve_outputs and self.scheduler.counters.pauses)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        while self.plans:
            self.run_and_commit()
        while self.scheduler.running or self.scheduler.waiting:
            self.schedule()
            assert self.plans[0].spans, "the scheduler has stalled"
            self.run_and_commit()
        assert self.scheduler.pool.held == 0
        for request in (r for r in self.requests if r.id not in self.aborted):
            expected = list(request.tokens[: request.prompt_length])
            scores = list(enumerate(expected))[1:] if request.scores_prompt else []
            while len(expected) < request.max_length:
                expected.append(next_token(expected))
                if expected[-1] in request.stop_tokens:
                    break
            assert list(request.tokens) == expected
            assert self.scored[request.id] == scores


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=300, stateful_step_count=40)
