"""A scheduler under a Pacer, in simulated time."""

import pytest

from tests.core.driving import add, commit, scheduler_with
from tierline import SamplingParams
from tierline.config.step_time import parse_step_time
from tierline.engine.pacing import Pacer

FIXED_MS = 8


def step_ms(plan):
    """Attention costs twice what the Pacer is told."""
    positions = (at for s in plan.spans for at in range(s.position, s.position + len(s.tokens)))
    return FIXED_MS + sum(0.3 * (1 + at / 1000) for at in positions)


def simulate(bound, streams=1):
    """The times of the steps in which a long prompt is read."""
    scheduler = scheduler_with(9999, max_num_tokens=2048, max_batch_size=99, short_first=True)
    pacer, times = Pacer(parse_step_time(bound), 2000), []

    def step():
        plan = scheduler.schedule(
            pacer.budget(sum(map(scheduler.is_generating, scheduler.running.values())))
        )
        pacer.observe(plan, any(len(s.tokens) > 1 for s in plan.spans), int(step_ms(plan) * 1e6))
        commit(scheduler, plan)
        return step_ms(plan)

    for number in range(streams):
        add(scheduler, number, [number] * 5, outputs=1000)
    for _ in range(10):
        usual = step()
    long_one = add(scheduler, 99, [99] * 4000)
    while not long_one.finished:
        times.append(step())
    return usual, times


@pytest.mark.parametrize("streams", [1, 30])
def test_steps_settle_at_the_multiple(streams):
    usual, times = simulate("6x", streams)
    assert max(times) < 6.5 * usual
    assert min(times[4:-1]) > 5 * usual


def test_steps_settle_at_the_time():
    _, times = simulate("0.1s")
    assert max(times) < 110 and min(times[4:-1]) > 85


def test_a_prompt_goes_on_under_a_bound_that_cannot_be_kept():
    assert len(simulate("1ms")[1]) < 1100


@pytest.mark.parametrize(("idle_tokens", "expected"), [(None, 100), (30, 30)])
def test_steps_with_nothing_generating(idle_tokens, expected):
    scheduler = scheduler_with(99)
    add(scheduler, 0, [1] * 200)
    [span] = scheduler.schedule(Pacer(parse_step_time("6x"), 2000, idle_tokens).budget(0)).spans
    assert len(span.tokens) == expected


def test_a_batch_that_could_not_be_measured_is_tried_again():
    pacer = Pacer(parse_step_time("6x"), 2000)
    assert [step for step in range(20) if not pacer.budget(1).work] == [0, 8, 16]


def test_a_bound_changes_no_output(make_llm):
    params = SamplingParams(seed=1, max_tokens=12, logprobs=1, ignore_eos=True)
    prompts = [[1 + n] * length for n, length in enumerate([3, 400, 90, 5, 200])]
    plain = make_llm().generate(prompts, params)
    paced = make_llm(max_step_time="0.01ms", max_num_tokens=64, scheduling_policy="priority")
    results = paced.generate(prompts, params, priority=[0, 1, 1, 2, 1])
    assert [r.outputs for r in results] == [r.outputs for r in plain]
