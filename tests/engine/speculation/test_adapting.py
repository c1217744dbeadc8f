"""The length of drafts, in simulated time."""

import random
from array import array

import pytest

from tierline import SamplingParams
from tierline.core.plan import Plan, Span
from tierline.core.request import Request
from tierline.engine.job import Job
from tierline.engine.speculation.estimates import Acceptance, Kind
from tierline.engine.speculation.speculator import Speculator


class Zeros:
    def fill(self, drafts, prices):
        for draft in drafts:
            while draft.add(0, 0.9) and draft.chance > prices.least_chance:
                pass


def speed_ups(requests, chances, step_ms):
    """For each chance in turn, over 300 noisy steps. `step_ms` takes a count of rows."""
    generator, speculator = random.Random(0), Speculator(Zeros(), lambda batch: 16)
    jobs = [
        Job(Request(n, array("i", [1]), 1 << 30), SamplingParams(), 0, None)
        for n in range(requests)
    ]
    for chance in chances:
        tokens = time = 0
        for _ in range(300):
            spans, new = [], {}
            for request in (job.request for job in jobs):
                drafts, right, request.drafts = request.drafts, 0, ()
                while (is_zero := generator.random() < chance) and right < len(drafts):
                    right += 1
                new[request.id] = [0] * right + [0 if is_zero else 1]
                spans.append(Span(request.id, 0, (1, *drafts), (), True, 0, ()))
            elapsed = step_ms(sum(len(span.tokens) for span in spans))
            tokens, time = tokens + sum(map(len, new.values())), time + elapsed
            speculator.observe(
                Plan(tuple(spans)), new, elapsed * 1e6 * generator.uniform(0.85, 1.15)
            )
            speculator.propose(jobs, requests)
        yield tokens / time / (requests / step_ms(requests))


def dense(rows):
    return max(100 + rows, 7 * rows)


def experts(rows):
    """Each row reads other weights."""
    return 30 + 70 * rows


def test_one_request_gains_stops_and_gains_again():
    good, bad, again = speed_ups(1, [0.9, 0.0, 0.9], dense)
    assert good > 5 and again > 4 and bad > 0.95


@pytest.mark.parametrize("chance", [0.05, 0.5, 0.8])
@pytest.mark.parametrize(("requests", "step_ms"), [(32, dense), (1, experts), (4, experts)])
def test_dear_rows_are_not_wasted(requests, step_ms, chance):
    assert next(speed_ups(requests, [chance], step_ms)) > 0.95


def test_greedy_requests_vouch_for_no_sampled_ones():
    acceptance = Acceptance()
    acceptance.learn([1] * 99, [Kind(0.5, False)] * 99, [1] * 99)
    for _ in range(30):
        acceptance.learn([1], [Kind(0.5, True)], [2])
    assert acceptance.overall(is_sampled=True) < 0.12 < 0.95 < acceptance.overall(is_sampled=False)
