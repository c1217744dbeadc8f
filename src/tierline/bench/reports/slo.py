"""Limits on times: those on each request give goodput, and those on percentiles are objectives."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from tierline.bench.load import Results
from tierline.bench.reports.metrics import Measurement, ratio
from tierline.errors import InputError, shown

_TIMES = {"ttft": "time_to_first_token", "tpot": "time_per_output_token", "e2e": "latency"}
_LIMIT = re.compile(
    r"(?P<time>ttft|tpot|e2e)l?(?P<percentile>_p[1-9][0-9]?(\.[0-9]{0,2}[1-9])?)?(_ms)?"
    r" *[=:] *(?P<limit>[0-9]*\.?[0-9]+) *(?P<unit>ms|s|)",
    re.ASCII,
)


def parse_slo(given: Iterable[str]) -> dict[str, float]:
    """Milliseconds by name."""
    limits: dict[str, float] = {}
    for text in (part for each in given for part in re.split(r",| +(?=[te])", each.lower())):
        if not text.strip():
            continue
        if not (match := _LIMIT.fullmatch(text.strip())) or not 0 < float(match["limit"]) < 1e9:
            raise InputError(
                f"--slo cannot be {shown(text)}; write it as ttft=500ms,tpot=50ms or ttft_p95=1s"
            )
        if (name := match["time"] + (match["percentile"] or "")) in limits:
            raise InputError(f"--slo gives {name} twice; keep one")
        limits[name] = float(match["limit"]) * (1000 if match["unit"] == "s" else 1)
    return limits


def objectives_in(limits: Mapping[str, float]) -> dict[str, float]:
    return {name: limit for name, limit in limits.items() if name not in _TIMES}


def _time(measurement: Measurement, name: str) -> float:
    if name == "tpot" and measurement.came_whole and measurement.output_tokens > 1:
        return measurement.latency / (measurement.output_tokens - 1)  # the most that it can be
    return getattr(measurement, _TIMES[name]) or 0


def _goodput(results: Results, limits: Mapping[str, float]) -> dict[str, Any]:
    """A failed request keeps to no limit, and a reply of one token to any on TPOT."""
    done = results.measurements
    missed = {
        name: {m.index for m in done if _time(m, name) > milliseconds * 1e6}
        for name, milliseconds in limits.items()
    }
    late = set().union(*missed.values())
    good, wall = [m for m in done if m.index not in late], results.wall_time
    return {
        "slo_ms": dict(limits),
        "good_requests": len(good),
        "attainment": ratio(len(good), len(results)),
        "request_goodput_req_s": ratio(len(good) * 1e9, wall),
        "output_goodput_tok_s": ratio(sum(m.output_tokens for m in good) * 1e9, wall),
        "missed": {name: len(misses) for name, misses in missed.items()},
    }


def _objective(results: Results, name: str, limit: float) -> dict[str, Any]:
    """A failed request takes for ever, which JSON shows as null."""
    time, _, percentile = name.partition("_p")
    done = [m for m in results.measurements if time != "tpot" or m.output_tokens > 1]
    times = sorted(_time(m, time) / 1e6 for m in done) + [math.inf] * len(results.failures)
    place = len(times) * Fraction(percentile) // 100
    value = times[place] if times else 0
    return {
        "limit_ms": limit,
        "value_ms": value if math.isfinite(value) else None,
        "attainment": ratio(sum(each <= limit for each in times), len(times)),
        "supported": place < len(times) - 1,
        "passed": value <= limit,
    }


def slo_sections(results: Results, limits: Mapping[str, float], may_pass: bool) -> dict[str, Any]:
    """`may_pass` is false for a run that was overloaded or interrupted."""
    sections, objectives = dict[str, Any](), objectives_in(limits)
    if plain := {name: limit for name, limit in limits.items() if name not in objectives}:
        sections["goodput"] = _goodput(results, plain)
    if objectives:
        each = {name: _objective(results, name, limit) for name, limit in objectives.items()}
        passed = may_pass and all(objective["passed"] for objective in each.values())
        sections["objectives"] = {"passed": passed, "each": each}
    return sections


class LostCause:
    """Is shown each request as it ends, and says when an objective is sure to be missed by far."""

    def __init__(self, limits: Mapping[str, float], requests: int, factor: float) -> None:
        self._limits = {name: limit * factor * 1e6 for name, limit in objectives_in(limits).items()}
        self._spare = {
            name: requests * (1 - float(name.partition("_p")[2]) / 100) for name in self._limits
        }

    def __call__(self, measurement: Measurement) -> bool:
        for name, limit in self._limits.items():
            self._spare[name] -= _time(measurement, name.partition("_p")[0]) > limit
        return min(self._spare.values()) < -1
