"""Searches, by real runs, for the highest load that meets the objectives."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tierline.bench.benchmark import report_of, signals_ignored
from tierline.bench.definition import Benchmark
from tierline.bench.reports.files import as_json, check_outputs, write_each
from tierline.bench.reports.slo import objectives_in
from tierline.bench.reports.text_layout import Values, brief, section, table
from tierline.bench.studies.figures import at, summary_of
from tierline.bench.studies.sweep_report import objective_rows
from tierline.errors import InputError, TierlineError
from tierline.logs import only_warnings

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1
UNITS = {"rate": "Arrivals/s", "users": "Users", "speed": "Trace's speed"}
_MOST_TRIALS = 30
_IDLE_CONCURRENCY = 0.25  # under this, requests seldom meet
_BURST_SHARE = 0.05  # arrivals within so little of a run are as good as all at once


class Trial(NamedTuple):
    passed: bool
    is_lightest: bool = False  # a lower load would do no better
    is_heaviest: bool = False  # a higher one would do no worse


def search(trial: Callable[[float], Trial], start: float, precision: float, whole: bool) -> None:
    """Doubles or halves the load until one passes and one fails, and then bisects."""
    load, passing, failing = start, 0.0, math.inf
    for _ in range(_MOST_TRIALS):
        result = trial(load)
        passing, failing = (load, failing) if result.passed else (passing, load)
        if failing == math.inf:
            load, is_over = 2 * passing, result.is_heaviest
        elif not passing:
            load, is_over = failing / 2, result.is_lightest
        else:
            load, is_over = math.sqrt(passing * failing), failing <= passing * (1 + precision)
        load = max(1, round(load)) if whole else load
        if is_over or load in (passing, failing):
            return


@dataclass(frozen=True)
class RateSearch:
    benchmark: Benchmark
    searched: Literal["rate", "users", "speed"]
    start: float | None
    precision: float  # in percent
    repeats: int
    report_json: Path | None

    def at_load(self, load: float) -> Benchmark:
        if self.searched == "speed":
            return replace(self.benchmark, arrivals="trace", time_scale=1 / load)
        if self.searched == "users":
            return replace(self.benchmark, users=round(load))
        return replace(self.benchmark, request_rate=load)

    def check(self) -> None:
        if not objectives_in(self.benchmark.slo):
            raise InputError("find-rate needs an objective, such as --slo ttft_p95=1s")
        for name in (
            "request_rate",
            "users",
            "arrivals",
            *["time_scale"] * (self.searched == "speed"),
        ):
            if getattr(self.benchmark, name) is not None:
                raise InputError(f"find-rate sets --{name} itself; use --search and --start")
        self.at_load(1).check()
        check_outputs({"--report_json": self.report_json}, self.benchmark.inputs)


def _first_load(wanted: RateSearch) -> float:
    """For a rate, that at which the workload is served when it all comes at once."""
    if wanted.start or wanted.searched != "rate":
        return max(1, round(wanted.start or 1)) if wanted.searched == "users" else wanted.start or 1
    logger.info("Sending all requests at once, to find a rate to start from")
    report = report_of(replace(wanted.benchmark, arrivals="closed", burstiness=None, duration=None))
    if not (milliseconds := report["performance"]["total_latency_ms"]):
        raise TierlineError("no request finished; `throughput` with the same flags says why")
    return float(report["dataset"]["num_conversations"] * 1000 / milliseconds)


def _outcome(searched: str, load: float, point: Values) -> Trial:
    report = point["first_report"]
    count, seconds = report["dataset"]["num_conversations"], report["arrivals"]["trace_seconds"]
    if searched == "users":
        return Trial(point["objectives"]["passed"], load <= 1, load >= count)
    arriving_ms = 1000 * (count / load if searched == "rate" else seconds)
    return Trial(
        point["objectives"]["passed"],
        (at(report, "request_info.avg_num_concurrent_requests") or 0) < _IDLE_CONCURRENCY
        or not arriving_ms,
        arriving_ms <= _BURST_SHARE * (at(report, "performance.total_latency_ms") or 0),
    )


def _summary(wanted: RateSearch, trials: list[dict[str, Any]], partial: bool) -> dict[str, Any]:
    def loads(passed: bool) -> list[float]:
        return [trial["load"] for trial in trials if trial["objectives"]["passed"] == passed]

    return {
        "schema_version": SCHEMA_VERSION,
        "kind": "rate_search",
        "partial": partial,
        "model": wanted.benchmark.model_name,
        "searched": wanted.searched,
        "highest_passing": max(loads(True), default=None),
        "lowest_failing": min(loads(False), default=None),
        "trials": trials,
    }


def format_search(summary: Values) -> str:
    trials = sorted(summary["trials"], key=lambda trial: trial["load"])
    passing, failing = summary["highest_passing"], summary["lowest_failing"]
    labels = [brief(trial["load"]) for trial in trials]
    lines = [*table(objective_rows(trials, labels, UNITS[summary["searched"]])), ""]
    lines += f"Highest passing: {brief(passing)}", f"Lowest failing:  {brief(failing)}"
    if summary["partial"]:
        lines.append("PARTIAL: the search was cut short")
    elif failing is None:
        lines.append("The workload is too small to find the limit; give more requests")
    elif passing is None:
        lines.append("Even a light load misses the objectives")
    if not all(
        one["supported"] for trial in trials for one in trial["objectives"]["each"].values()
    ):
        lines.append("* Too few requests to tell this percentile from the maximum")
    return "\n".join(section("HIGHEST LOAD", lines))


def find_rate(wanted: RateSearch) -> None:
    wanted.check()
    trials, partial = list[dict[str, Any]](), True

    def trial(load: float) -> Trial:
        point = summary_of([report_of(wanted.at_load(load)) for _ in range(wanted.repeats)])
        trials.append({"load": load, **point})
        outcome = _outcome(wanted.searched, load, point)
        result = "passes" if outcome.passed else "fails"
        logger.info("%s %s %s", UNITS[wanted.searched], brief(load), result)
        return outcome

    try:
        with only_warnings(logger):
            search(trial, _first_load(wanted), wanted.precision / 100, wanted.searched == "users")
        partial = False
    finally:
        summary = _summary(wanted, trials, partial)
        if trials:
            with signals_ignored():
                write_each([(wanted.report_json, lambda: as_json(summary))], format_search(summary))
    if summary["highest_passing"] is None:
        raise TierlineError("no load meets the objectives")
