"""Says which differences between two sets of runs exceed the noise."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from tierline.bench.reports.metrics import ratio, unsupported
from tierline.bench.reports.objectives import judged
from tierline.bench.reports.text_layout import Values, brief, section, table
from tierline.bench.studies.figures import FIGURES, at, is_figure, limits_of, summary_of
from tierline.bench.studies.statistics import margin_of_difference
from tierline.bench.studies.sweep_report import label_of, objective_rows
from tierline.bench.studies.sweep_state import MAX_REPORT_CHARACTERS, SUMMARY
from tierline.errors import InputError, shown
from tierline.textfile import read_json_object

SCHEMA_VERSION = 1
ASSUMED_NOISE, LEAST_NOISE = 5.0, 1.0  # in percent
# Stricter than a sweep's intervals, because any one of a dozen figures can fail a job.
_CONFIDENCE = 0.99
_LARGE_CHANGE, _LENGTH_TOLERANCE = 0.25, 0.01
_WORKLOAD = {
    "the models": ["engine.model", "endpoint.served_model_name"],
    "the workloads": [
        "dataset.num_requests",
        "dataset.avg_isl",
        "dataset.avg_osl",
        "dataset.digest",
    ],
    "the loads": [
        *(f"arrivals.{key}" for key in ("kind", "request_rate", "burstiness", "trace_seconds")),
        *(f"benchmark.{key}" for key in ("command", "concurrency", "streaming", "duration_s")),
    ],
    "the sampling parameters": ["benchmark.sampling.temperature", "benchmark.sampling.seed"],
    "the limits for goodput": ["goodput.slo_ms"],
    "the machines": ["machine.name"],
    "the cache states": ["benchmark.cache_state"],
}
_SCRATCH_PATH = "kv_cache_config.disk_cache_path"  # each run of a sweep has its own
_REUSE = "settings.kv_cache_config.enable_block_reuse"


def _report(path: Path) -> dict[str, Any]:
    report = read_json_object(path, MAX_REPORT_CHARACTERS)
    if not (isinstance(report.get("performance"), dict) or report.get("kind") == "sweep"):
        raise InputError(f"{path} is not a report of `throughput`, `latency` or `sweep`")
    return report


def _is_point(point: Any) -> bool:
    kinds = {"values": dict, "figures": dict, "runs": int, "failed_requests": int, "partial": bool}
    kinds |= {"output_digests": list, "text_digests": list}
    return all(isinstance(at(point, key), kind) for key, kind in kinds.items()) and all(
        isinstance(values := at(figure, "values"), list) and values and all(map(is_figure, values))
        for figure in point["figures"].values()
    )


def _unlike(reports: Sequence[Values]) -> list[str]:
    """What differs between runs that should be repeats."""
    first, names = reports[0], list[str]()
    for other in reports[1:]:
        names += (p for p in chain(*_WORKLOAD.values()) if at(first, p) != at(other, p))
        names += _changed_settings(first.get("settings"), other.get("settings"))
    return sorted(set(names) - {_SCRATCH_PATH})


def read_side(path: Path) -> dict[str, Values]:
    """The summary of each point, by its label. A folder of reports holds the repeats of one."""
    if path.is_dir() and not (path / SUMMARY).exists():
        reports = [_report(file) for file in sorted(path.glob("*.json"))]
        if not reports or any("performance" not in report for report in reports):
            raise InputError(f"{path} should hold one sweep, or the reports of repeated runs")
        if len({str(at(report, "dataset.digest")) for report in reports}) > 1:
            raise InputError(f"the reports in {path} are of different workloads, so not repeats")
        return {label_of({}): summary_of(reports) | {"unlike": _unlike(reports)}}
    report = _report(path / SUMMARY if path.is_dir() else path)
    if "performance" in report:
        return {label_of({}): summary_of([report])}
    if not (isinstance(points := report.get("points"), list) and all(map(_is_point, points))):
        raise InputError(f"{path} is damaged; run its sweep's command again to rewrite it")
    return {label_of(dict(sorted(point["values"].items()))): point for point in points}


def _difference(name: str, a: Values, b: Values, floor: float | None) -> dict[str, Any]:
    before, after, sides = fmean(a["values"]), fmean(b["values"]), (a["values"], b["values"])
    # Noise scales with a figure, so it is judged in logarithms where there are any.
    relative = min(map(min, sides)) > 0
    one, other = ([math.log(value) if relative else value for value in side] for side in sides)
    margin, shift = margin_of_difference(one, other, _CONFIDENCE), fmean(other) - fmean(one)
    measured = margin is not None
    if margin is None:
        margin = 2 * max(max(side) - min(side) for side in (one, other))
    if floor is None:
        floor = LEAST_NOISE if measured else ASSUMED_NOISE
    noise = math.expm1(min(margin, 100)) if relative else ratio(margin, before)
    if not (a.get("supported") and b.get("supported")):
        verdict = "too few requests"
    elif abs(shift) <= margin or abs(after - before) <= before * floor / 100:
        verdict = "within noise"
    else:
        direction = shift * FIGURES[name].better
        verdict = "better" if direction > 0 else "worse" if direction < 0 else "differs"
    return {
        "a": before,
        "b": after,
        "change": ratio(after - before, before),
        "noise": None if noise is None else max(noise, floor / 100),
        "noise_measured": measured,
        "verdict": verdict,
    }


def _outputs(a: Values, b: Values) -> str:
    served = any(at(side, "first_report.endpoint") for side in (a, b))
    ours, theirs = (side["text_digests" if served else "output_digests"] for side in (a, b))
    if not (ours and theirs):
        return "unknown"
    return "identical" if ours == theirs and len(ours) == 1 else "different"


def _is_ours(report: Any) -> bool:
    return at(report, "schema_version") is not None


def _in_each(name: str, a: object, b: object) -> str:
    return f"{name} is {shown(a, 40)} in A and {shown(b, 40)} in B"


def _warnings(a: Values, b: Values) -> Iterator[str]:
    first, second = reports = a.get("first_report"), b.get("first_report")
    for subject, paths in _WORKLOAD.items():
        for path in paths:
            one, other = at(first, path), at(second, path)
            # Between two reports of ours, a missing concurrency means "no limit".
            stated = None not in (one, other) or (
                subject == "the loads" and all(map(_is_ours, reports))
            )
            if stated and one != other:
                yield f"{subject} differ: {_in_each(path, one, other)}"
                break
    if at(first, "dataset.digest") == at(second, "dataset.digest"):
        for side in ("input", "output"):
            one, other = (at(report, f"request_info.avg_{side}_length") for report in reports)
            if is_figure(one) and is_figure(other) and abs(other - one) > one * _LENGTH_TOLERANCE:
                yield f"the work differs: {_in_each(f'the mean {side} length', one, other)}"
    reuse = [at(report, _REUSE) for report in reports]
    if None not in reuse and reuse[0] != reuse[1]:
        yield f"cache settings differ: block reuse is on only in {'A' if reuse[0] else 'B'}"
    for name, report, other in (("A", first, second), ("B", second, first)):
        if at(report, _REUSE) and not _is_ours(other):
            rate = at(report, "request_info.cache_hit_rate")
            found = f" and found {rate:.1%} of its prompt tokens" if is_figure(rate) else ""
            yield (
                f"cache defaults differ: {name} has block reuse on{found}, while trtllm-bench"
                " has it off unless its YAML says otherwise"
            )
    for name, runs in ("A", a), ("B", b):
        if unlike := runs.get("unlike"):
            yield f"the runs of {name} are taken as repeats, but differ in {shown(unlike, 200)}"
        if runs.get("overloaded"):
            yield f"{name} was overloaded, so its latencies depend on the length of the run"
        if runs["partial"]:
            yield f"{name} was interrupted"
        if runs["failed_requests"]:
            yield f"{runs['failed_requests']} requests failed in {name}, and are not in its figures"


def _changed_settings(a: Any, b: Any, prefix: str = "") -> dict[str, list[Any]]:
    if not (isinstance(a, dict) and isinstance(b, dict)):
        return {prefix[:-1]: [a, b]} if prefix and a != b else {}
    inner = (_changed_settings(a[key], b[key], f"{prefix}{key}.") for key in a if key in b)
    return {name: pair for changes in inner for name, pair in changes.items()}


def _judged_anew(side: Values, limits: Mapping[str, float]) -> dict[str, Any]:
    """From the stored percentiles, which leave failed requests out and give no attainment."""
    each = {}
    for name, limit in limits.items():
        values = at(side, f"percentiles_ms.{name}")
        if not (isinstance(values, list) and values and all(map(is_figure, values))):
            raise InputError(
                f"--slo: a side has no {name}; streamed runs keep p50, p90, p95 and p99. To"
                " rewrite an older sweep's summary, run its command again"
            )
        count = at(side, "first_report.request_info.num_requests")
        is_weak = is_figure(count) and name.partition("_")[2] in unsupported(int(count))
        each[name] = judged(limit, values) | {"attainment": None, "supported": not is_weak}
    may_pass = not (side["failed_requests"] or side["partial"] or side.get("overloaded"))
    return {"passed": may_pass and all(one["passed"] for one in each.values()), "each": each}


def _objectives(a: Values, b: Values, given: Mapping[str, float]) -> list[Any] | None:
    """Those that are given, or else those that both sides were run with."""
    stored = [side.get("objectives") for side in (a, b)]
    first, second = map(limits_of, stored)
    if first and first == second and given in ({}, first):
        return stored
    return (
        [_judged_anew(side, given) for side in (a, b)]
        if given and a["runs"] and b["runs"]
        else None
    )


def _compare_point(
    a: Values, b: Values, names: Collection[str], floor: float | None, slo: Mapping[str, float]
) -> dict[str, Any]:
    shared = [name for name in FIGURES if name in a["figures"] and name in b["figures"]]
    figures = {
        name: _difference(name, a["figures"][name], b["figures"][name], floor) for name in shared
    }
    regressions = [name for name in shared if name in names and figures[name]["verdict"] == "worse"]
    if b["failed_requests"] * max(1, a["runs"]) > a["failed_requests"] * b["runs"]:
        regressions.append("failed requests")
    if b["partial"] or (a["runs"] and not shared):
        regressions.append("missing results")
    if (objectives := _objectives(a, b, slo)) and objectives[0]["passed"] > objectives[1]["passed"]:
        regressions.append("objectives")
    warnings = list(_warnings(a, b))
    if not objectives and any(side.get("objectives") for side in (a, b)):
        warnings.append("the objectives differ; give --slo to judge both sides alike")
    if any(
        figure["verdict"] == "within noise"
        and abs(figure["change"] or 0) > max(_LARGE_CHANGE, (floor or 0) / 100)
        for figure in figures.values()
    ):
        warnings.append("the runs vary so much that a large change may be noise; add repeats")
    settings = (at(side, "first_report.settings") for side in (a, b))
    return {
        "runs": [a["runs"], b["runs"]],
        "figures": figures,
        "objectives": objectives,
        "overloaded": [bool(side.get("overloaded")) for side in (a, b)],
        "outputs": _outputs(a, b),
        "changed_settings": _changed_settings(*settings),
        "warnings": warnings,
        "regressions": regressions,
    }


def compare(
    a: Path, b: Path, names: Collection[str], floor: float | None, slo: Mapping[str, float]
) -> dict[str, Any]:
    """`names` are the figures that can be regressions; none stands for all."""
    before, after = read_side(a), read_side(b)
    if len(before) == len(after) == 1:
        before = dict(zip(after, before.values(), strict=True))
    points = {
        label: _compare_point(before[label], after[label], names or FIGURES, floor, slo)
        for label in before
        if label in after
    }
    if not points:
        raise InputError(f"{a} and {b} share no point; compare two of a sweep's point-N folders")
    for name in names:
        verdicts = {at(point, f"figures.{name}.verdict") for point in points.values()}
        if verdicts <= {None, "too few requests"}:
            raise InputError(f"--figure {name} is not in both reports, or has too few requests")
    return {
        "schema_version": SCHEMA_VERSION,
        "kind": "comparison",
        "a": str(a),
        "b": str(b),
        "points": points,
        "only_in_a": sorted(before.keys() - after.keys()),
        "only_in_b": sorted(after.keys() - before.keys()),
    }


def _share(value: float | None, sign: str) -> str:
    if value is None:
        return "n/a"
    return f"{value:{sign}.1%}" if value < 100 else f"over {sign}9999%"


def _point_lines(point: Values) -> list[str]:
    rows = [["", "A", "B", "Change", "Noise", ""]]
    for name, figure in point["figures"].items():
        shares = _share(figure["change"], "+"), _share(figure["noise"], "")
        rows.append(
            [
                FIGURES[name].label,
                brief(figure["a"]),
                brief(figure["b"]),
                *shares,
                figure["verdict"],
            ]
        )
    measured = all(figure["noise_measured"] for figure in point["figures"].values())
    source = "from {} and {} runs" if measured else "assumed; `sweep --repeats` measures it"
    pairs = zip(point["objectives"] or [None, None], point["overloaded"], strict=True)
    sides = [{"objectives": own, "overloaded": overloaded} for own, overloaded in pairs]
    objectives = objective_rows(sides, "AB", "")
    return [
        *table(rows),
        "",
        *([*table(objectives), ""] if objectives else ()),
        f"Noise: {source.format(*point['runs'])}",
        f"Outputs: {point['outputs']}",
        *(f"Setting: {_in_each(n, a, b)}" for n, (a, b) in point["changed_settings"].items()),
        *(f"Warning: {warning}" for warning in point["warnings"]),
        f"Regressions: {', '.join(point['regressions']) or 'none'}",
    ]


def format_comparison(comparison: Values) -> str:
    lines = [f"A: {comparison['a']}", f"B: {comparison['b']}"]
    for label, point in comparison["points"].items():
        lines += ["", *[f"-- {label}"] * (len(comparison["points"]) > 1), *_point_lines(point)]
    for side in "ab":
        lines += (
            f"Warning: only {side.upper()} has {label}" for label in comparison[f"only_in_{side}"]
        )
    return "\n".join(section("COMPARISON", lines))
