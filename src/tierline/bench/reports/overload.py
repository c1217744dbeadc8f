"""Tells whether work arrived faster than it was done."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tierline.bench.reports.metrics import Measurement
from tierline.bench.workloads.sample import Sample, conversations_of

_PARTS, _FEWEST_ARRIVALS = 4, 20
_LEAST_GROWTH = 0.05  # of the arrivals meanwhile


def conversation_spans(
    measurements: Sequence[Measurement], samples: Sequence[Sample]
) -> list[tuple[int, int]]:
    done = {m.index: m for m in measurements}
    ends = ((turns[0].number, turns[-1].number) for turns in conversations_of(samples))
    return [(done[first].start, done[last].end) for first, last in ends if last in done]


def is_overloaded(spans: Sequence[tuple[int, int]]) -> bool | None:
    """From the planned start and the end of each conversation. None if the run is too short.

    The number that are open must rise through every quarter of the arrivals. The first quarter
    does not count towards the growth, since even an idle server fills up at first.
    """
    if len(spans) < _FEWEST_ARRIVALS:
        return None
    first, last = min(spans)[0], max(spans)[0]
    if (part := (last - first) / _PARTS) <= min(end - start for start, end in spans):
        return None
    means = [
        sum(max(0, min(end, high) - max(start, low)) for start, end in spans) / part
        for low, high in pairwise(first + index * part for index in range(_PARTS + 1))
    ]
    # A queue that just keeps up wanders by about the square root of its arrivals.
    noise = max(math.sqrt(len(spans)), 2 * math.sqrt(means[1]))
    has_grown = means[-1] - means[1] > max(noise, _LEAST_GROWTH * len(spans) / 2)
    return has_grown and means == sorted(means)
