"""Grammars that take as long as the test wants."""

import threading
import time
from array import array

import pytest

from tierline import SamplingParams
from tierline.runtime.generation import Generation, jobs_of
from tierline.text.grammar import Family

PLAIN = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
GUIDED_TOKENS = [10, 11, 12, 13, 14]


class SlowGuide:
    """Allows only the token after the last one."""

    def __init__(self, family=None, error=None):
        self.family, self.error, self.tokens = family or Family(is_large=True), error, []
        self.entered, self.proceed = threading.Event(), threading.Event()

    @property
    def mask(self):
        return (1 << 10 + len(self.tokens)).to_bytes(33, "little")

    def advance(self, token, release_gil):
        self.released_gil = release_gil
        self.entered.set()
        assert self.proceed.wait(120)
        self.tokens.append(token)
        return self.error


def guided(llm, guides, prompt=(7,)):
    runtime = llm._runtime
    params = runtime.model.complete(SamplingParams(max_tokens=5, n=len(guides)))
    generation = Generation(runtime, array("i", prompt), params)
    jobs = jobs_of([generation])
    for job, guide in zip(jobs, guides, strict=True):
        job.guide = guide
    runtime.thread.submit(jobs)
    assert guides[0].entered.wait(60)
    return generation


def test_a_slow_grammar_holds_back_only_its_own_request(make_llm):
    llm, slow, quick = make_llm(), SlowGuide(), SlowGuide()
    quick.proceed.set()
    held = guided(llm, [slow])
    assert guided(llm, [quick]).result(60).outputs[0].token_ids == GUIDED_TOKENS
    assert llm.generate("a", PLAIN)[0].outputs[0].finish_reason == "length" and not held.finished
    slow.proceed.set()
    assert held.result(60).outputs[0].token_ids == GUIDED_TOKENS


def test_a_request_that_is_paused_meanwhile_still_waits_for_its_mask(make_llm):
    llm = make_llm(
        kv_cache_config={"max_tokens": 128, "tokens_per_block": 16},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    )
    older, newer = SlowGuide(), SlowGuide()
    first, second = guided(llm, [older], [7] * 62), guided(llm, [newer], [8] * 60)
    older.proceed.set()
    assert first.result(60).outputs[0].token_ids == GUIDED_TOKENS
    assert llm._runtime.engine.scheduler.counters.pauses == 1
    llm.generate("a", PLAIN)
    assert not second.finished
    newer.proceed.set()
    assert second.result(60).outputs[0].token_ids == GUIDED_TOKENS


def test_a_small_grammar_leaves_the_engines_thread_once_it_is_slow(make_llm):
    llm, family = make_llm(), Family(is_large=False)
    first, second = SlowGuide(family), SlowGuide(family)
    held = guided(llm, [first, second])
    time.sleep(0.02)
    assert not first.released_gil
    first.proceed.set()
    assert second.entered.wait(60) and second.released_gil
    assert llm.generate("a", PLAIN)[0].outputs[0].finish_reason == "length"
    second.proceed.set()
    assert [output.token_ids for output in held.result(60).outputs] == [GUIDED_TOKENS] * 2


@pytest.mark.parametrize("is_large", [False, True])
def test_the_first_choice_to_fail_spares_the_others_the_work(make_llm, is_large):
    llm, family = make_llm(), Family(is_large)
    guides = [SlowGuide(family, "too deep") for _ in range(3)]
    guides[0].proceed.set()
    assert guided(llm, guides).result(60).error == "too deep"
    assert [guide.entered.is_set() for guide in guides] == [True, False, False]


@pytest.mark.parametrize("shut_down", [False, True])
def test_a_held_request_can_be_ended(make_llm, shut_down):
    llm, slow = make_llm(), SlowGuide()
    held = guided(llm, [slow])
    llm.shutdown() if shut_down else held.abort()
    assert held.result(60).outputs[0].finish_reason == "abort"
    slow.proceed.set()
