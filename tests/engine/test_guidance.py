"""Grammars that take as long as the test wants."""

import queue
from array import array
from concurrent.futures import Future

import pytest

from tests.server.running import eventually
from tierline import InputError, SamplingParams
from tierline.probe import runtime_of
from tierline.runtime import GenerationRequest
from tierline.text.grammar.compiler import Grammar, Guide

PLAIN = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
GUIDED_TOKENS = [10, 11, 12, 13, 14]


def only(token):
    return (1 << token).to_bytes(33, "little")


class Calls:
    """Stands for the supervisor. Its grammars allow only the token after the last one."""

    def __init__(self):
        self.made = {}

    def call_all(self, messages):
        futures = [Future() for _ in messages]
        for (worker, steps), future in zip(messages.items(), futures, strict=True):
            self.made[worker].put((steps, future))
        return futures


class Guided:
    def __init__(self, calls, llm, prompt=(7,), n=1):
        runtime, grammar = runtime_of(llm), Grammar(None, calls, self)
        self._calls = calls.made[self] = queue.SimpleQueue()
        params = runtime.model.complete(SamplingParams(max_tokens=5, n=n))
        guides = [Guide(grammar, choice, [only(10)]) for choice in range(n)]
        request = GenerationRequest(array("i", prompt), params, guides=guides)
        self.generation = runtime.prepare(request)
        runtime.submit([self.generation])
        self.steps, self.future = self._calls.get(timeout=60)
        self._steps_left = 4 * n

    def finish(self):
        while True:
            self.future.set_result([only(step.tokens[-1] + 1) for step in self.steps])
            self._steps_left -= len(self.steps)
            if not self._steps_left:
                return [output.token_ids for output in self.generation.result(60).outputs]
            self.steps, self.future = self._calls.get(timeout=60)


@pytest.fixture
def calls():
    return Calls()


def test_a_slow_grammar_holds_back_only_its_own_request(make_llm, calls):
    llm = make_llm()
    slow = Guided(calls, llm)
    assert Guided(calls, llm).finish() == [GUIDED_TOKENS]
    assert llm.generate("a", PLAIN)[0].outputs[0].finish_reason == "length"
    assert not slow.generation.finished
    assert eventually(lambda: runtime_of(llm).seconds_without_progress() == 0)
    assert slow.finish() == [GUIDED_TOKENS]


def test_a_request_that_is_paused_meanwhile_still_waits_for_its_mask(make_llm, calls):
    llm = make_llm(
        kv_cache_config={"max_tokens": 128, "tokens_per_block": 16},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    )
    older, newer = Guided(calls, llm, [7] * 62), Guided(calls, llm, [8] * 60)
    assert older.finish() == [GUIDED_TOKENS]
    assert runtime_of(llm).stats().counters.preemptions == 1
    llm.generate("a", PLAIN)
    assert not newer.generation.finished
    assert newer.finish() == [GUIDED_TOKENS]


def test_choices_in_different_steps_share_a_grammar_one_call_at_a_time(make_llm, calls):
    llm = make_llm(max_num_tokens=2)
    guided = Guided(calls, llm, n=5)
    llm.generate("a", PLAIN)
    assert len(guided.steps) == 2 and calls.made[guided].empty()
    assert guided.finish() == [GUIDED_TOKENS] * 5


@pytest.mark.parametrize("crashed", [False, True])
def test_a_grammar_that_fails_ends_only_its_request(make_llm, calls, crashed):
    llm = make_llm()
    failing, other = Guided(calls, llm, n=3), Guided(calls, llm)
    (failing.future.set_exception if crashed else failing.future.set_result)(InputError("too deep"))
    assert failing.generation.result(60).error == "the grammar cannot be followed further: too deep"
    assert other.finish() == [GUIDED_TOKENS]


@pytest.mark.parametrize("shut_down", [False, True])
def test_a_held_request_can_be_ended(make_llm, calls, shut_down):
    llm = make_llm()
    held = Guided(calls, llm).generation
    llm.shutdown() if shut_down else held.abort()
    assert held.result(60).outputs[0].finish_reason == "abort"
