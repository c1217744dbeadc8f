"""The page of a capacity plan."""

from tierline.bench.planning.capacity.demand import UNITS
from tierline.bench.planning.capacity.report import (
    capacity_facts,
    capacity_notes,
    curve_rows,
    verification_note,
    verification_rows,
)
from tierline.bench.planning.plan_report import settings_yaml
from tierline.bench.reports.objectives import objectives_table
from tierline.bench.reports.pages.page import COLOURS, Chart, Page, Trace, axis, line, plain
from tierline.bench.reports.text_layout import Values, brief
from tierline.config.sizes import format_size


def _objective(point: Values, name: str) -> Values:
    found: Values = point["prediction"]["objectives"]["each"][name]
    return found


def _marker(symbol: str, colour: str, size: int = 12) -> Trace:
    marker = {"size": size, "symbol": symbol, "color": colour}
    return {"mode": "markers", "cliponaxis": False, "marker": marker}


def _latency(report: Values, name: str) -> Chart:
    points = [point for point in report["curve"] if point["prediction"]]
    loads, planned = [point["load"] for point in points], _objective(report["plan"], name)
    values = [_objective(point, name)["value_ms"] for point in points]
    ends = [0, max([report["load"]["value"], *loads])]
    traces = [
        line("Predicted", loads, values, mode="lines+markers"),
        line("Objective", ends, [planned["limit_ms"]] * 2, line={"dash": "dash"}),
        line(
            "Plan",
            [report["load"]["value"]],
            [planned["value_ms"]],
            **_marker("diamond", COLOURS[2]),
        ),
    ]
    x = axis(UNITS[report["load"]["kind"]], rangemode="tozero")
    y = axis("Milliseconds", range=[0, 3 * max(planned["limit_ms"], planned["value_ms"])])
    return Chart(f"{name} against load", "With the plan's replicas and settings.", traces, x, y)


def _share(point: Values) -> float:
    """Of its limit, for the objective that is worst off."""
    each = point["prediction"]["objectives"]["each"].values()
    return float(max(one["value_ms"] / one["limit_ms"] for one in each))


def _label(point: Values) -> str:
    tiers = ("primary", "host", "disk", "remote")
    sizes = (f"{t} {format_size(size)}" for t in tiers if (size := point[f"{t}_bytes"]))
    limits = f"batch {point['max_batch_size']}", f"step {point['max_step_time']}"
    return plain(", ".join([f"{point['replicas']} replicas", point["policy"], *limits, *sizes]))


def _frontier(report: Values) -> Chart:
    key = "cost_per_hour" if report["prices"] else "replicas"
    points = [point for point in report["tried"] if point["prediction"]]
    best: list[Values] = []
    for point in sorted(points, key=lambda each: (each[key], _share(each))):
        if not best or _share(point) < _share(best[-1]):
            best.append(point)

    def trace(name: str, chosen: list[Values], **style: object) -> Trace:
        x, y = [point[key] for point in chosen], list(map(_share, chosen))
        return line(name, x, y, hovertext=list(map(_label, chosen)), **style)

    costs = [point[key] for point in (*points, report["plan"])]
    traces = [
        trace("Frontier", best, line={"color": COLOURS[0], "shape": "hv"}),
        line("Objectives", [min(costs), max(costs)], [1, 1], line={"dash": "dash"}),
        trace("Passes", [p for p in points if p["passed"]], **_marker("circle", COLOURS[0], 7)),
        trace("Fails", [p for p in points if not p["passed"]], **_marker("x", COLOURS[5], 7)),
        trace("Plan", [report["plan"]], **_marker("diamond", COLOURS[2], 14)),
    ]
    caption = "Each point is a setup that was simulated at the plan's load, by its worst objective."
    x = axis("Cost per hour" if report["prices"] else "Replicas", rangemode="tozero")
    y = axis("Latency over its limit", tickformat=".0%", rangemode="tozero")
    return Chart("Cost frontier", caption, traces, x, y, wide=True)


def capacity_page(report: Values) -> list[str]:
    plan, notes = report["plan"], capacity_notes(report)
    objectives = plan["prediction"]["objectives"]
    headlines = {
        "Replicas": str(plan["replicas"]),
        "Memory of each": format_size(plan["memory_bytes"]),
        f"Highest load ({UNITS[report['load']['kind']]})": brief(
            report["limit"]["highest_passing"]
        ),
    }
    if cost := report["cost"]:
        headlines["Per million tokens"] = f"{cost['per_million_tokens']:.4g}"
    tables = {"Objectives": objectives_table(objectives, "Predicted"), "Loads": curve_rows(report)}
    if verification := report["verification"]:
        tables["Verification"] = verification_rows(verification)
        notes.append(verification_note(report))
    return Page(
        title="Capacity plan",
        subject=report["model"],
        headlines=headlines,
        charts=[*(_latency(report, name) for name in objectives["each"]), _frontier(report)],
        tables=tables,
        notes=notes,
        facts=capacity_facts(report),
        settings=settings_yaml(report["settings"]) if report["settings"] else "",
        alert="" if plan["passed"] else "No setup meets the objectives; this came closest.",
    ).render()
