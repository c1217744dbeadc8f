"""The runtime's face, as the server, the benchmark and the CLI use it."""

import gc
import weakref
from array import array

import pytest

from tests.checkpoints import prompt_of
from tierline import EngineError, SamplingParams
from tierline import runtime as face
from tierline.config.resolve import from_mapping, resolve
from tierline.runtime import GenerationRequest, Model, Runtime


class Observer:
    def __init__(self):
        self.tokens, self.endings = 0, []

    def on_token(self):
        self.tokens += 1

    def on_finish(self, reason, queued_ns, started_ns):
        self.endings.append((reason, started_ns and started_ns >= queued_ns))


@pytest.fixture
def runtime(tiny):
    settings = {"model": str(tiny), "load_format": "dummy", "max_seq_len": 128}
    config = resolve(from_mapping(settings, "test"))
    with Runtime(config, Model(config.settings)) as runtime:
        yield runtime


def prepare(runtime, length, n=1, **fields):
    params = runtime.model.complete(SamplingParams(max_tokens=3, ignore_eos=True, n=n))
    return runtime.prepare(GenerationRequest(array("i", prompt_of(length)), params, **fields))


def run(runtime, length, **fields):
    runtime.submit([generation := prepare(runtime, length, **fields)])
    return generation.result(timeout=60)


@pytest.mark.parametrize("name", face.__all__)
def test_every_name_of_the_face_imports(name):
    assert getattr(face, name).__name__ == name


def test_a_request_without_the_cache_neither_finds_blocks_nor_leaves_any(runtime):
    hits = [run(runtime, 70, use_cache=use).num_cached_tokens for use in (False, True, False, True)]
    assert hits == [0, 0, 0, 64]


def test_a_refused_request_ends_at_once_and_the_others_run(runtime):
    observer = Observer()
    refused, fitting = prepare(runtime, 128, make_observer=lambda: observer), prepare(runtime, 5)
    runtime.submit([refused, fitting])
    assert refused.result(timeout=0).error == runtime.refusal(128)
    assert (observer.tokens, observer.endings) == (0, [("error", None)])
    assert fitting.result(timeout=60).outputs[0].finish_reason == "length"


def test_each_choice_has_an_observer(runtime):
    observers = [Observer(), Observer()]
    run(runtime, 5, n=2, make_observer=iter(observers).__next__)
    runtime.stop()  # an observer hears of the end just after the reader does
    assert [(each.tokens, each.endings) for each in observers] == [(3, [("length", True)])] * 2


def test_an_observed_request_is_freed_without_the_cycle_collector(runtime):
    gc.disable()
    try:
        runtime.submit([generation := prepare(runtime, 5, make_observer=Observer)])
        generation.result(timeout=60)
        reference = weakref.ref(generation)
        del generation
        runtime.stop()
        assert reference() is None
    finally:
        gc.enable()


def test_statistics_are_a_snapshot_and_outlive_the_engine(runtime):
    before = runtime.stats()
    run(runtime, 70)
    run(runtime, 70)
    runtime.close()
    after = runtime.stats()
    assert (before.counters.prompt_tokens, after.counters.prompt_tokens) == (0, 140)
    assert [tier.hit_tokens for tier in after.tiers.values()] == [64, 0, 0, 0]
    assert (after.running, after.waiting, after.held_blocks) == (0, 0, 0)
    assert after.primary.used_blocks == 2
    runtime.reset_counters()
    assert runtime.stats().counters.prompt_tokens == 0
    with pytest.raises(EngineError, match="shut down"):
        run(runtime, 5)


def test_steps_count_prefills_and_decodes(runtime):
    steps = []
    runtime.observe_steps(steps.append)
    run(runtime, 9)
    runtime.stop()
    work = [(step.prefill_requests, step.prefill_tokens, step.decode_requests) for step in steps]
    assert work == [(1, 9, 0), (0, 0, 1), (0, 0, 1)]
