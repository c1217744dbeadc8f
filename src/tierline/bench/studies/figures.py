"""The figures by which runs are compared, from our reports or trtllm-bench's."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tierline.bench.reports.metrics import PERCENTILES, unsupported
from tierline.bench.reports.objectives import over_runs
from tierline.bench.studies.statistics import margin_of_mean


class Figure(NamedTuple):
    label: str
    path: str
    better: int  # 1 if higher is, -1 if lower is, and 0 if it only explains the others


_LATENCY, _STREAM = "performance.request_latency_percentiles_ms", "streaming_metrics"
FIGURES = {
    "output_tok_s": Figure("Output tokens/s", "performance.system_output_throughput_tok_s", 1),
    "requests_s": Figure("Requests/s", "performance.request_throughput_req_s", 1),
    "goodput_req_s": Figure("Good requests/s", "goodput.request_goodput_req_s", 1),
    "latency_avg_ms": Figure("Mean latency (ms)", "performance.avg_request_latency_ms", -1),
    "latency_p50_ms": Figure("p50 latency (ms)", f"{_LATENCY}.p50", -1),
    "latency_p99_ms": Figure("p99 latency (ms)", f"{_LATENCY}.p99", -1),
    "ttft_avg_ms": Figure("Mean TTFT (ms)", f"{_STREAM}.avg_ttft_ms", -1),
    "ttft_p99_ms": Figure("p99 TTFT (ms)", f"{_STREAM}.ttft_percentiles.p99", -1),
    "tpot_avg_ms": Figure("Mean TPOT (ms)", f"{_STREAM}.avg_tpot_ms", -1),
    "tpot_p99_ms": Figure("p99 TPOT (ms)", f"{_STREAM}.tpot_percentiles.p99", -1),
    "itl_p99_ms": Figure("p99 ITL (ms)", f"{_STREAM}.itl_percentiles.p99", -1),
    "cache_hit_rate": Figure("Cache hit rate", "request_info.cache_hit_rate", 0),
}
_TIMES = {
    "ttft": f"{_STREAM}.ttft_percentiles",
    "tpot": f"{_STREAM}.tpot_percentiles",
    "e2e": _LATENCY,
}
_PERCENTILES = {
    f"{name}_p{q}": f"{path}.p{q}" for name, path in _TIMES.items() for q in PERCENTILES
}


def at(tree: Any, path: str) -> Any:
    """None where the path leads nowhere."""
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30


def _is_supported(report: Mapping[str, Any], path: str) -> bool:
    *_, group, last = path.split(".")
    if isinstance(stated := report.get("unsupported_percentiles"), Mapping):
        return not (isinstance(names := stated.get(group), list) and last in names)
    count = at(report, "request_info.num_requests")
    return not (is_figure(count) and last in unsupported(int(count)))


def limits_of(objectives: Any) -> dict[str, float] | None:
    """None unless it is a whole `objectives` section."""
    if not isinstance(each := at(objectives, "each"), dict) or "passed" not in objectives:
        return None
    is_whole = all(
        is_figure(at(one, "limit_ms"))
        and one.keys() >= {"value_ms", "attainment", "supported", "passed"}
        and all(one[key] is None or is_figure(one[key]) for key in ("value_ms", "attainment"))
        for one in each.values()
    )
    return {name: one["limit_ms"] for name, one in each.items()} if is_whole else None


def _judgement(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    overloaded = 2 * sum(at(r, "arrivals.overloaded") is True for r in reports) >= max(
        1, len(reports)
    )
    runs = [report.get("objectives") for report in reports]
    limits = list(map(limits_of, runs))
    may_pass = not (overloaded or any(report.get("partial") for report in reports))
    are_alike = limits and limits[0] and limits.count(limits[0]) == len(limits)
    return {
        "overloaded": overloaded,
        "objectives": over_runs(list(filter(None, runs)), may_pass) if are_alike else None,
        "percentiles_ms": {
            name: values
            for name, path in _PERCENTILES.items()
            if (values := [value for r in reports if is_figure(value := at(r, path))])
        },
    }


def summary_of(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of the repeats of one benchmark."""
    figures = {}
    for name, figure in FIGURES.items():
        if values := [value for report in reports if is_figure(value := at(report, figure.path))]:
            figures[name] = {
                "mean": fmean(values),
                "ci95": margin_of_mean(values, 0.95),
                "values": values,
                "supported": all(_is_supported(report, figure.path) for report in reports),
            }
    failures = [
        failed for report in reports if isinstance(failed := report.get("failed_requests"), list)
    ]
    answered = [report for report in reports if at(report, "request_info.num_requests")]
    return {
        "runs": len(reports),
        "figures": figures,
        **_judgement(reports),
        "failed_requests": sum(map(len, failures)),
        "partial": any(report.get("partial") for report in reports),
        **{
            f"{key}s": sorted({value for r in answered if isinstance(value := r.get(key), str)})
            for key in ("output_digest", "text_digest")
        },
        "first_report": reports[0] if reports else None,
    }
