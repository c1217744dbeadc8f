"""Confidence intervals from a few repeats."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import pvariance, variance


def _coverage(angle: float, freedom: int) -> float:
    """Of Student's t between -t and t, where t is the tangent times the root of `freedom`."""
    odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total


@cache
def critical_t(confidence: float, freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _coverage(middle, freedom) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(high)


def margin_of_mean(values: Sequence[float], confidence: float) -> float | None:
    if len(values) < 2:
        return None
    return critical_t(confidence, len(values) - 1) * math.sqrt(variance(values) / len(values))


def margin_of_difference(a: Sequence[float], b: Sequence[float], confidence: float) -> float | None:
    """Student's. Both sides are taken to vary alike, since a few runs cannot show otherwise.

    None for fewer than four runs, whose interval is so wide that it would hide any change.
    """
    if (freedom := len(a) + len(b) - 2) < 2:
        return None
    pooled = sum(pvariance(side) * len(side) for side in (a, b)) / freedom
    return critical_t(confidence, freedom) * math.sqrt(pooled * (1 / len(a) + 1 / len(b)))
