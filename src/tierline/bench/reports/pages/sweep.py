"""The page of a sweep."""

from collections import defaultdict
from collections.abc import Sequence

from tierline.bench.reports.pages.page import (
    COLOURS,
    UNSUPPORTED,
    Chart,
    Page,
    Trace,
    axis,
    line,
    plain,
)
from tierline.bench.reports.text_layout import Values, brief
from tierline.bench.studies.figures import FIGURES
from tierline.bench.studies.sweep_report import (
    label_of,
    measured_figures,
    sweep_notes,
    sweep_objective_rows,
    sweep_rows,
)

_THROUGHPUT, _LATENCY = "output_tok_s", "latency_avg_ms"
_CHARTED = _THROUGHPUT, "goodput_req_s", "ttft_avg_ms", "tpot_avg_ms", "cache_hit_rate"


def _means(points: Sequence[Values], name: str) -> list[float]:
    return [point["figures"][name]["mean"] for point in points]


def _margins(points: Sequence[Values], name: str) -> Trace:
    return {"array": [point["figures"][name]["ci95"] or 0 for point in points], "thickness": 1}


def _frontier(points: Sequence[Values]) -> Chart:
    best: list[Values] = []
    for point in sorted(points, key=lambda each: _means([each], _LATENCY)):
        if not best or _means([point], _THROUGHPUT) > _means(best[-1:], _THROUGHPUT):
            best.append(point)
    dots = {
        "mode": "markers+text",
        "marker": {"size": 9, "color": COLOURS[0]},
        "text": [plain(", ".join(point["values"].values())) for point in points],
        "hovertext": [plain(label_of(point["values"])) for point in points],
        "textposition": "top right",
        "cliponaxis": False,
        "error_x": _margins(points, _LATENCY),
        "error_y": _margins(points, _THROUGHPUT),
    }
    style = {"color": COLOURS[1], "dash": "dot"}
    traces = [
        line("Frontier", _means(best, _LATENCY), _means(best, _THROUGHPUT), line=style),
        line("Points", _means(points, _LATENCY), _means(points, _THROUGHPUT), **dots),
    ]
    caption = "The frontier joins the points that no other beats in both."
    x, y = (axis(FIGURES[name].label, rangemode="tozero") for name in (_LATENCY, _THROUGHPUT))
    return Chart("Throughput-latency frontier", caption, traces, x, y, wide=True)


def _by_value(points: Sequence[Values], varied: Sequence[str], name: str) -> Chart:
    """Against the last that is varied, with a line for each choice of the others."""
    groups = defaultdict(list)
    for point in points:
        if name in point["figures"]:
            others = {key: point["values"][key] for key in varied[:-1]}
            groups[label_of(others) if others else ""].append(point)
    traces = [
        line(
            label,
            [plain(point["values"][varied[-1]]) for point in group],
            _means(group, name),
            mode="lines+markers",
            error_y=_margins(group, name),
        )
        for label, group in groups.items()
    ]
    y = axis(FIGURES[name].label, rangemode="tozero", tickformat=".0%" if "rate" in name else "")
    caption = "Means, with 95% confidence intervals."
    return Chart(FIGURES[name].label, caption, traces, axis(varied[-1], type="category"), y)


def sweep_page(summary: Values) -> list[str]:
    names, varied = measured_figures(summary), summary["varied"]
    points = [point for point in summary["points"] if _THROUGHPUT in point["figures"]]
    headlines = {"Points": str(len(summary["points"])), "Repeats": str(summary["repeats"])}
    charts = []
    if points:
        headlines["Most output tokens/s"] = brief(max(_means(points, _THROUGHPUT)))
        headlines["Least mean latency (ms)"] = brief(min(_means(points, _LATENCY)))
        charts = [_frontier(points)]
        charts += (_by_value(points, varied, n) for n in _CHARTED if varied and n in names)
    weak = any(not figure["supported"] for point in points for figure in point["figures"].values())
    troubled = summary["partial"] or any(point["failed_requests"] for point in summary["points"])
    tables = {"Points": sweep_rows(summary, names), "Objectives": sweep_objective_rows(summary)}
    return Page(
        title="Sweep",
        subject=", ".join([summary["model"], *varied]),
        headlines=headlines,
        charts=charts,
        tables={title: rows for title, rows in tables.items() if rows},
        notes=[*[UNSUPPORTED] * weak, *sweep_notes(summary)],
        alert="Some runs are missing, or had failures; see the notes." if troubled else "",
    ).render()
