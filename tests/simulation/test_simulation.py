import random
from array import array
from collections import Counter, OrderedDict
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierline.bench.load import Load
from tierline.bench.planning.probes import GREEDY
from tierline.bench.planning.simulated import joined_blocks, simulate
from tierline.bench.planning.step_timing import fit_steps
from tierline.bench.workloads.sample import Sample, TracePrompt, Vocabulary
from tierline.config.settings import Settings
from tierline.core.groups import FullAttention, Recurrent, Window
from tierline.engine.pacing import Pacer
from tierline.runtime import CacheGroups
from tierline.simulation.costs import Attention, Costs, StepCosts, Work
from tierline.simulation.fleet import Layout
from tierline.simulation.replica import Engine, Replica
from tierline.simulation.routing import router_for
from tierline.simulation.stores import Store

WORDS = Vocabulary(50_000, set())
PLAIN = CacheGroups(8, (FullAttention(),), None)
WINDOWS = CacheGroups(8, (FullAttention(), Window(20, 8, 9)), None)
STATES = CacheGroups(8, (FullAttention(),), Recurrent(2, 8, 64))
# 10 ms for a step, and 1 ms for each token after the first.
STEP = StepCosts(((1, 0.01), (2, 0.011)), ((1, 0), (2, 0)), 0, 0, 0)
TRACE = Load(GREEDY, arrivals="trace")


def layout(groups=PLAIN, costs=None, blocks=10_000, **values):
    own = {name: values.pop(name) for name in values.keys() & Layout.__dataclass_fields__}
    return Layout(
        Engine(Settings(**values), groups, 500, False, costs or Costs(STEP), blocks), **own
    )


def row(number, length, outputs, at=0, ids=(), block=16):
    return Sample(TracePrompt(ids, number, length, block, 1, WORDS), outputs, "", at)


def times(run):
    """Of the first and the last token, in milliseconds."""
    done = sorted(run.results.measurements, key=lambda m: m.index)
    return [(round(m.time_to_first_token / 1e6), round(m.latency / 1e6)) for m in done]


def hits(run):
    return [m.cached_tokens for m in sorted(run.results.measurements, key=lambda m: m.index)]


def test_times_that_can_be_worked_out_by_hand():
    first, second = row(0, 91, 50, ids=[1, 2]), row(1, 43, 3, at=0.205, ids=[1, 2])
    # The second waits 5 ms for a step to end, computes 11 tokens beside a decode, and then decodes.
    run = simulate(layout(), [first, second], TRACE)
    assert times(run) == [(100, 590 + 11 + 2), (26, 48)] and hits(run) == [0, 32]
    assert run.busy_share == 1 and run.decode_share == pytest.approx(492 / 603, abs=1e-3)

    server = Costs(STEP, request=0.004, streamed_step=0.002, streamed_token=0.001)
    assert times(simulate(layout(costs=server), [first], TRACE)) == [(107, 107 + 49 * 13)]


def test_the_first_request_of_a_burst_starts_before_the_others_are_in():
    samples = [row(number, 11, 1) for number in range(3)]
    run = simulate(layout(costs=Costs(STEP, request=0.002)), samples, TRACE)
    assert [first for first, _ in times(run)] == [2 + 20, 22 + 31, 22 + 31]


@pytest.mark.parametrize(("share", "lost"), [(0, 0), (0.25, 1), (1, 4)])
def test_a_request_holds_up_running_steps_by_its_share(share, lost):
    costs = Costs(STEP, request=0.004, request_share=share)
    run = simulate(layout(costs=costs), [row(0, 1, 20), row(1, 1, 1, at=0.055)], TRACE)
    assert times(run)[0] == (14, 4 + 20 * 10 + 1 + lost)


def test_a_queue_is_as_long_as_theory_says():
    """One at a time, at random: M/D/1."""
    samples = [row(number, 1, 10) for number in range(4000)]
    load = Load(GREEDY, arrivals="rate", request_rate=6)
    run = simulate(layout(max_batch_size=1), samples, load)
    expected = 100 + 100 * 0.6 / (2 * (1 - 0.6))
    assert fmean(last for _, last in times(run)) == pytest.approx(expected, rel=0.05)
    assert run.busy_share == pytest.approx(0.6, rel=0.05)


def test_a_turn_follows_its_pause_and_finds_the_answer_before_it():
    opening = Sample(array("i", range(20)), 21, "", session="a")
    later = Sample(array("i", [7]), 1, "", history_tokens=41, session="a", delay=2)
    run = simulate(layout(), [opening, later], Load(GREEDY, 1))
    first, second = run.results.measurements
    assert second.start - first.end == 2 * 10**9 and hits(run) == [0, 40]


def workload(seed, count):
    rng, samples, at = random.Random(seed), [], 0
    for number in range(count):
        ids = [rng.randrange(3), rng.randrange(2), rng.randrange(2)][: rng.randrange(4)]
        at += rng.expovariate(1.5)
        samples.append(row(number, rng.randint(48, 500), rng.randint(1, 90), at, ids))
    return samples


def step_by_step(given):
    return replace(given, engine=replace(given.engine, takes_stretches=False))


@settings(max_examples=15)
@given(st.integers(), st.sampled_from([PLAIN, WINDOWS, STATES]), st.sampled_from([170, 9000]))
def test_stretches_change_nothing_where_steps_are_not_paced(seed, groups, blocks):
    """Or next to nothing: a state's stops and a preemption may fall a step away."""
    quick, samples = layout(groups, blocks=blocks, max_num_tokens=64), workload(seed, 25)
    runs = [simulate(each, samples, TRACE) for each in (quick, step_by_step(quick))]
    if groups is PLAIN and blocks > 170:
        assert times(runs[0]) == times(runs[1]) and hits(runs[0]) == hits(runs[1])
    means = [fmean(last for _, last in times(run)) for run in runs]
    assert means[0] == pytest.approx(means[1], rel=0.05)


def test_stretches_keep_the_pacers_effect_and_save_most_steps(monkeypatch):
    steps, start = [], Replica.start_step
    monkeypatch.setattr(Replica, "start_step", lambda *given: steps.append(start(*given)))
    costs = Costs(replace(STEP, decode_context=2e-6, prefill_pairs=2e-6))
    paced, samples, means = layout(costs=costs, max_step_time="3x"), workload(1, 300), []
    for each in paced, step_by_step(paced), layout(costs=costs):
        done = times(simulate(each, samples, TRACE))
        means.append((*map(fmean, zip(*done, strict=True)), len(steps)))
        steps.clear()
    quick, slow, unpaced = means
    assert quick[:2] == pytest.approx(slow[:2], rel=0.03) and quick[2] < slow[2] / 2
    assert unpaced[0] < 0.85 * quick[0]


def test_joined_blocks_give_the_same_hits():
    samples = [row(n, 2500 + 7 * n, 5, n, [0, n % 3, n % 2], 128) for n in range(12)]
    as_tokens = [replace(sample, prompt=sample.tokens) for sample in samples]
    assert (joined_blocks(samples, 8), joined_blocks(as_tokens, 8)) == (16, 1)
    joined, plain = (simulate(layout(), each, TRACE) for each in (samples, as_tokens))
    assert hits(joined) == hits(plain) and times(joined) == times(plain)
    assert joined_blocks([row(0, 2500, 1, ids=[1], block=24)], 8) == 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"policy": "round_robin"}, {}),
        ({"policy": "cache_aware"}, {"primary": 64}),
        ({"policy": "round_robin", "remote_blocks": 99}, {"remote": 64}),
        ({"policy": "round_robin", "remote_blocks": 99, "costs": Costs(STEP, remote_block=1)}, {}),
        ({"policy": "round_robin", "disk_blocks": 99}, {}),
        ({"policy": "round_robin", "disk_blocks": 99, "shares_disk": True}, {"disk": 64}),
    ],
)
def test_where_a_second_replica_finds_a_prefix(values, expected):
    samples = [row(n, 70, 500, n, [1, 2, 3, 4]) for n in range(2)]
    found = simulate(layout(replicas=2, **values), samples, TRACE).hit_tokens
    assert {tier: tokens for tier, tokens in found.items() if tokens} == expected


def test_loads_and_writes_take_time():
    samples = [row(0, 65, 1, 0, [1] * 4), row(1, 65, 1, 1), row(2, 65, 1, 2, [1] * 4)]
    costs = Costs(STEP, disk_block=0.003, store_write=0.002)
    run = simulate(layout(costs=costs, blocks=9, disk_blocks=99), samples, TRACE)
    assert times(run) == [(74, 74), (74 + 16,) * 2, (10 + 24 + 16,) * 2]


def test_a_blocks_memory_costs_time_only_when_it_is_first_used():
    samples = [row(n, length, 1, n) for n, length in enumerate((64, 64, 64))]
    run = simulate(layout(costs=Costs(STEP, fresh_block=0.002), blocks=12), samples, TRACE)
    assert [first for first, _ in times(run)] == [73 + 8 * 2, 73 + 4 * 2, 73]


def test_the_pacer_sees_neither_streaming_nor_new_memory(monkeypatch):
    seen, costs = [], Costs(STEP, streamed_step=0.005, fresh_block=0.002)
    monkeypatch.setattr(Pacer, "observe", lambda *given: seen.append(round(given[-1] / 1e6)))
    simulate(layout(costs=costs, max_step_time="3x"), [row(0, 21, 40)], TRACE)
    assert seen[0] == 30 and set(seen[1:]) == {10}


def test_the_cache_aware_router_draws_among_the_idlest_replicas():
    route = router_for("cache_aware", 3, 2)
    chosen = Counter(route(array("i", [n, n]), [1, 2, 1]) for n in range(200))
    assert chosen.keys() == {0, 2} and min(chosen.values()) > 80


def test_the_cache_aware_router_follows_a_long_enough_prefix_until_the_loads_are_far_apart():
    route, prompt = router_for("cache_aware", 3, 2), array("i", range(10))
    assert route(prompt, [5, 0, 1]) == 1
    assert route(prompt[:4] + array("i", [-1] * 6), [0, 64, 0]) == 1
    assert route(prompt[:2] + array("i", [-2] * 8), [1, 1, 0]) == 2
    assert route(prompt, [200, 290, 200]) == 1
    assert route(prompt, [0, 65, 1]) == 0 == route(prompt, [9, 0, 0])


@given(st.lists(st.integers(0, 9), max_size=60), st.integers(1, 6))
def test_a_store_is_a_naive_lru(keys, capacity):
    store, naive = Store(capacity), OrderedDict()
    for stamp, key in enumerate(bytes([key]) for key in keys):
        assert store.save(key, stamp) == (key not in naive)
        naive[key] = naive.pop(key, None)
        if len(naive) > capacity:
            naive.popitem(last=False)
    assert [key for key in range(10) if bytes([key]) in store] == sorted(key[0] for key in naive)


def test_a_window_hides_what_is_behind_it():
    work = Attention(WINDOWS).work_of([(100, 1, True), (0, 10, False), (200, 4, True)])
    assert work == Work(15, 2, (100 + 20) / 2, (200 + 20) / 2, 10 * 5 + 4 * (202 + 20) / 2)


def test_costs_are_found_again_in_noisy_steps_and_extrapolated():
    true = StepCosts(((1, 0.005), (8, 0.006), (512, 0.2)), ((1, 0), (64, 0.01)), 2e-6, 1e-6, 2e-7)
    rng, attention = random.Random(0), Attention(PLAIN)

    def work(most):
        pieces = [(rng.randrange(3000), 1, True) for _ in range(round(2 ** rng.uniform(-1, 5)))]
        chunk = rng.choice([0, rng.randrange(3000)]), round(2 ** rng.uniform(0, most)), not pieces
        return attention.work_of([*pieces, chunk][: len(pieces) + rng.randrange(2) or 1])

    works = [work(9) for _ in range(1500)]
    fitted = fit_steps(works, [true.seconds(each) * rng.uniform(0.6, 1.4) for each in works])
    ratios = [fitted.seconds(each) / true.seconds(each) for each in (work(11) for _ in range(200))]
    assert fmean(ratios) == pytest.approx(1, abs=0.02) and 0.85 < min(ratios) < max(ratios) < 1.15
