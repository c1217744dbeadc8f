"""The page of one run."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from tierline.bench.reports.metrics import Measurement
from tierline.bench.reports.objectives import objectives_table, verdict
from tierline.bench.reports.pages.page import COLOURS, UNSUPPORTED, Chart, Page, Trace, axis, line
from tierline.bench.reports.text_layout import Values, brief
from tierline.bench.reports.text_report import fleet_table, notes
from tierline.bench.studies.figures import FIGURES, at
from tierline.bench.targets.engine.iterations import TierHistory

_MOST_BARS, _MOST_POINTS = 1000, 400
_TIME = axis("Seconds")
_HEADLINES = (
    "output_tok_s",
    "requests_s",
    "goodput_req_s",
    "latency_avg_ms",
    "ttft_avg_ms",
    "tpot_avg_ms",
)
_PERCENTILES = {
    "Latency": "performance.request_latency_percentiles_ms",
    "TTFT": "streaming_metrics.ttft_percentiles",
    "TPOT": "streaming_metrics.tpot_percentiles",
    "ITL": "streaming_metrics.itl_percentiles",
}
_FACTS = {
    "Backend": "engine.backend",
    "Endpoint": "endpoint.url",
    "Served as": "endpoint.served_model_name",
    "Processor": "machine.name",
    "Weights": "engine.dtype",
    "Quantisation": "engine.quantization",
    "Compute precision": "engine.compute_precision",
    "Dataset": "dataset.dataset_path",
    "Format": "dataset.format",
    "Finished requests": "request_info.num_requests",
    "Arrivals": "arrivals.kind",
    "Request rate": "arrivals.request_rate",
    "Concurrency": "benchmark.concurrency",
    "TTFT limit (ms)": "goodput.slo_ms.ttft",
    "TPOT limit (ms)": "goodput.slo_ms.tpot",
    "Latency limit (ms)": "goodput.slo_ms.e2e",
    "Remote tier": "kv_cache.tiers.remote.url",
    "Cache state": "benchmark.cache_state",
    "Output digest": "output_digest",
}


def _seconds(time: int, origin: int) -> float:
    return round((time - origin) / 1e9, 4)


def _timeline(done: Sequence[Measurement], origin: int) -> Chart:
    step = -(-len(done) // _MOST_BARS)
    shown = sorted(done, key=lambda m: (m.start, m.index))[::step]
    streamed = shown[0].first_token is not None
    names = (
        "Waiting to be sent",
        "Until the first token" if streamed else "In the engine",
        "Generating",
    )
    marks = [(m.start, m.start + m.lag, m.first_token or m.end, m.end) for m in shown]
    width = min(14, max(1, 200 / len(shown)))
    traces = []
    for phase, (name, colour) in enumerate(
        zip(names, (COLOURS[6], COLOURS[1], COLOURS[0]), strict=True)
    ):
        x: list[float | None] = []
        y: list[int | None] = []
        for row, times in enumerate(marks):
            if times[phase + 1] > times[phase]:
                x += _seconds(times[phase], origin), _seconds(times[phase + 1], origin), None
                y += row * step, row * step, None
        if x:
            traces.append(line(name, x, y, line={"width": width, "color": colour}))
    caption = (
        f"One bar for {'each request' if step == 1 else f'one request in {step}'}, by arrival."
    )
    rows = axis("Request", autorange="reversed", showgrid=False, tickformat="d")
    return Chart("Request timeline", caption, traces, _TIME, rows, wide=True)


def _cumulative(name: str, nanoseconds: Iterable[float | None]) -> list[Trace]:
    ordered = np.sort([value for value in nanoseconds if value]) / 1e6
    if not len(ordered):
        return []
    places = np.unique(np.linspace(0, len(ordered) - 1, _MOST_POINTS).astype(int))
    x, y = ordered[places].round(4).tolist(), ((places + 1) / len(ordered)).round(5).tolist()
    return [line(name, [x[0], *x], [0, *y], line={"shape": "hv"})]


def _distributions(done: Sequence[Measurement]) -> Iterator[Chart]:
    x, y = axis("Milliseconds", type="log"), axis("Share at or below", tickformat=".0%")
    whole = _cumulative("Latency", (m.latency for m in done))
    whole += _cumulative("TTFT", (m.time_to_first_token for m in done))
    yield Chart("Latency distribution", "From a request's arrival.", whole, x, y)
    tokens = _cumulative("TPOT", (m.time_per_output_token for m in done))
    tokens += _cumulative("Gaps between chunks", (gap for m in done for gap in m.gaps))
    if done[0].first_token and tokens:
        caption = "TPOT is a request's mean, which hides the stalls that the gaps show."
        yield Chart("Time between tokens", caption, tokens, x, y)


def _tiers(history: TierHistory, origin: int) -> Iterator[Chart]:
    if not (figures := history.figures()):
        return
    x = [_seconds(time, origin) for time, _ in figures]
    used, hits = [], []
    for (name, last), colour in zip(figures[-1][1].items(), COLOURS, strict=False):
        if last["blocks"]:
            states, style = [tiers[name] for _, tiers in figures], {"line": {"color": colour}}
            shares = [round(tier["used_blocks"] / last["blocks"], 4) for tier in states]
            used.append(line(name.title(), x, shares, line={"color": colour, "shape": "hv"}))
            hits.append(
                line(name.title(), x, [t["hit_tokens"] for t in states], stackgroup="all", **style)
            )
    share = axis("Share of capacity", tickformat=".0%", range=[0, 1.03])
    yield Chart("Tier occupancy", "Blocks that are in use or cached.", used, _TIME, share)
    tokens = axis("Tokens so far", rangemode="nonnegative")
    yield Chart("Cache hits", "Tokens found in each tier, stacked.", hits, _TIME, tokens)


def _served_hits(done: Sequence[Measurement], origin: int) -> Chart:
    step = -(-len(done) // _MOST_POINTS)
    x = [_seconds(m.end, origin) for m in done][::step]
    traces = [
        line("Cached", x, list(accumulate(m.cached_tokens for m in done))[::step]),
        line("All prompt tokens", x, list(accumulate(m.input_tokens for m in done))[::step]),
    ]
    return Chart("Cache hits", "As the server reports them.", traces, _TIME, axis("Tokens so far"))


def _percentile_rows(report: Values) -> list[list[str]]:
    columns = "average", "minimum", "p50", "p90", "p95", "p99", "maximum"
    rows = [["", *columns]]
    for name, path in _PERCENTILES.items():
        if stats := at(report, path):
            weak = report["unsupported_percentiles"].get(path.partition(".")[2], ())
            rows.append([name, *(brief(stats[key]) + " *" * (key in weak) for key in columns)])
    return rows


def run_page(report: Values, done: Sequence[Measurement], history: TierHistory | None) -> list[str]:
    charts, hit_rate = [], report["request_info"]["cache_hit_rate"]
    if done:
        origin = min(m.start for m in done)
        charts = [_timeline(done, origin), *_distributions(done)]
        if history:
            charts += _tiers(history, origin)
        elif hit_rate is not None:
            charts.append(_served_hits(done, origin))
    figures = {FIGURES[name].label: at(report, FIGURES[name].path) for name in _HEADLINES}
    headlines = {label: brief(value) for label, value in figures.items() if value is not None}
    if hit_rate is not None:
        headlines["Cache hit rate"] = f"{hit_rate:.1%}"
    missing = {
        "requests failed": len(report["failed_requests"]),
        "rows were skipped": report["dataset"]["num_skipped_rows"],
    }
    alerts = [f"{count} {what}." for what, count in missing.items() if count]
    tables = {"Percentiles (ms)": _percentile_rows(report)}
    if objectives := report.get("objectives"):
        headlines["Objectives"] = verdict(objectives["passed"])
        tables["Objectives"] = objectives_table(objectives)
    if at(report, "arrivals.overloaded"):
        alerts.append("The run was overloaded.")
    if at(report, "fleet.replicas"):
        tables["Fleet"] = fleet_table(report["fleet"])
    return Page(
        title="Benchmark run",
        subject=report["engine"]["model"],
        headlines=headlines,
        charts=charts,
        tables=tables,
        notes=[*[UNSUPPORTED] * bool(report["unsupported_percentiles"]), *notes(report)],
        facts={
            name: value for name, path in _FACTS.items() if (value := at(report, path)) is not None
        },
        alert=" ".join([*["The run was interrupted."] * report["partial"], *alerts]),
    ).render()
