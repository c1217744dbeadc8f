"""Objectives over repeated runs, and as tables."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median_high
from typing import Any

from tierline.bench.reports.text_layout import Values, brief


def verdict(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def judged(limit: float, values: Sequence[float | None]) -> dict[str, Any]:
    """By the median of the runs. None is a percentile that fell on a failed request."""
    value = median_high(math.inf if value is None else value for value in values)
    shown = value if math.isfinite(value) else None
    return {"limit_ms": limit, "value_ms": shown, "passed": value <= limit}


def over_runs(runs: Sequence[Values], may_pass: bool) -> dict[str, Any]:
    """One `objectives` section from those of several runs, which have the same limits."""
    each = {}
    for name, first in runs[0]["each"].items():
        repeats = [run["each"][name] for run in runs]
        shares = [r["attainment"] for r in repeats if r["attainment"] is not None]
        each[name] = judged(first["limit_ms"], [r["value_ms"] for r in repeats]) | {
            "attainment": fmean(shares) if shares else None,
            "supported": all(r["supported"] for r in repeats),
        }
    return {"passed": may_pass and all(one["passed"] for one in each.values()), "each": each}


def value_and_attainment(objective: Mapping[str, Any]) -> list[str]:
    value, share = objective["value_ms"], objective["attainment"]
    mark = "" if objective["supported"] else " *"
    shown = "failed" if value is None else brief(value) + mark
    return [shown, "n/a" if share is None else f"{share:.1%}"]


def objectives_table(objectives: Values, how: str = "Measured") -> list[list[str]]:
    rows = [["Objective", "Limit (ms)", f"{how} (ms)", "Attainment", "Result"]]
    for name, one in objectives["each"].items():
        rows.append(
            [name, brief(one["limit_ms"]), *value_and_attainment(one), verdict(one["passed"])]
        )
    return [*rows, ["The whole run", "", "", "", verdict(objectives["passed"])]]
