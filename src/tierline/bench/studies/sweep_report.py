"""A sweep's summary as text and as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from tierline.bench.reports.objectives import value_and_attainment, verdict
from tierline.bench.reports.text_layout import Values, brief, one_line, section, table
from tierline.bench.reports.text_report import omissions, reply_notes
from tierline.bench.studies.figures import FIGURES

_IN_TEXT = "output_tok_s", "goodput_req_s", "latency_avg_ms", "ttft_avg_ms", "tpot_avg_ms"
_STATES = {
    "cold": "every run starts with empty tiers, or on a server with a salt of its own",
    "warm": "every run starts with what one unmeasured pass left on disk, or on the server",
}


def label_of(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items()) or "the benchmark"


def measured_figures(summary: Values) -> list[str]:
    return [name for name in FIGURES if any(name in p["figures"] for p in summary["points"])]


def _shown(figure: Values | None) -> str:
    if figure is None:
        return "n/a"
    margin = "" if figure["ci95"] is None else f" +/- {brief(figure['ci95'], 2)}"
    return brief(figure["mean"]) + margin + ("" if figure["supported"] else " *")


def sweep_rows(summary: Values, names: list[str]) -> list[list[str]]:
    """With a header."""
    rows = [["Point", *summary["varied"], "Runs", *(FIGURES[name].label for name in names)]]
    for index, point in enumerate(summary["points"]):
        cells = (_shown(point["figures"].get(name)) for name in names)
        rows.append([str(index), *point["values"].values(), str(point["runs"]), *cells])
    return rows


def _objective_names(points: Sequence[Values]) -> list[str]:
    return next((list(p["objectives"]["each"]) for p in points if p["objectives"]), [])


def objective_rows(
    points: Sequence[Values], labels: Sequence[str], heading: str
) -> list[list[str]]:
    """With a header, or nothing if no point has objectives. Times are medians over the runs."""
    names, rows = _objective_names(points), []
    for label, point in zip(labels, points, strict=True):
        if objectives := point["objectives"]:
            cells = (
                cell for name in names for cell in value_and_attainment(objectives["each"][name])
            )
            result = verdict(objectives["passed"]) + ", overloaded" * point["overloaded"]
            rows.append([label, *cells, result])
    columns = (column for name in names for column in (f"{name} (ms)", "Attainment"))
    return [[heading, *columns, "Result"], *rows] if rows else []


def sweep_objective_rows(summary: Values) -> list[list[str]]:
    points = summary["points"]
    return objective_rows(
        points, [one_line(label_of(point["values"])) for point in points], "Point"
    )


def sweep_notes(summary: Values) -> list[str]:
    points, state = summary["points"], summary["cache_state"]
    digests = {digest for point in points for digest in point["output_digests"]}
    steady = all(len(point["output_digests"]) < 2 for point in points)
    varying = "differ between points" if steady else "differ even between the repeats of a point"
    lines = [
        "Figures are means over the runs, with 95% confidence intervals",
        f"Cache state: {state} ({_STATES[state]})",
        f"Outputs: {['none', 'identical in every run', varying][min(2, len(digests))]}",
    ]
    for index, point in enumerate(points):
        if point["error"]:
            lines.append(f"Point {index} cannot run: {point['error']}")
        if point["overloaded"]:
            lines.append(f"Point {index} is overloaded: its queue kept growing")
        if point["failed_requests"]:
            lines.append(f"Point {index}: {point['failed_requests']} requests failed")
        if report := point["first_report"]:
            if (found := report["benchmark"]["cache_state"]) == "unknown":
                lines.append(f"Point {index} did not start {state}, but as the server was")
            elif (state, found) == ("warm", "cold"):
                lines.append(f"Point {index} started cold, since the pass left nothing on disk")
            elif "endpoint" in report and report["endpoint"]["cached_tokens"] is None:
                lines.append("The server reports no cached tokens, so it may ignore the salts")
            if report["arrivals"]["kind"] == "trace":
                lines.append("The trace's times limit the throughput; --arrivals closed lifts that")
            lines += omissions(report)
            lines += (f"Point {index}, first run: {note}" for note in reply_notes(report))
    return [*dict.fromkeys(lines), *["PARTIAL: some runs are missing"] * summary["partial"]]


def format_sweep(summary: Values) -> str:
    names = [name for name in measured_figures(summary) if name in (*_IN_TEXT, "cache_hit_rate")]
    rows = [list(map(one_line, row)) for row in sweep_rows(summary, names)]
    lines = table(rows, left=1 + len(summary["varied"]))
    if objectives := sweep_objective_rows(summary):
        lines += "", *table(objectives)
    return "\n".join(section("SWEEP", [*lines, "", *sweep_notes(summary)]))


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value):
        return value
    # After a semicolon too, since that parts cells in many countries.
    return re.sub(r"(^|[;\t])(?=[\s\"]*[-+=@])", r"\1'", one_line(value))


def sweep_csv(summary: Values) -> list[str]:
    names, text = measured_figures(summary), io.StringIO()
    header = ["point", "model_name", *summary["varied"], "runs", "failed_requests"]
    header += (f"{name}{suffix}" for name in names for suffix in ("", "_ci95"))
    header += "unsupported", "cache_state", "output_digest", "error", "overloaded"
    objectives, keys = _objective_names(summary["points"]), ("value_ms", "attainment", "passed")
    header += (f"objective_{name}_{key}" for name in objectives for key in keys)
    rows = [[*header, *["objectives_passed"] * bool(objectives)]]
    for index, point in enumerate(summary["points"]):
        figures, first = point["figures"], point["first_report"]
        model = first["engine"]["model"] if first else summary["model"]
        row = [index, model, *point["values"].values(), point["runs"], point["failed_requests"]]
        row += (figures.get(name, {}).get(key) for name in names for key in ("mean", "ci95"))
        row.append(" ".join(name for name, figure in figures.items() if not figure["supported"]))
        row.append(first and first["benchmark"]["cache_state"])
        row += " ".join(point["output_digests"]), point["error"], point["overloaded"]
        if judged := point["objectives"]:
            row += (judged["each"][name][key] for name in objectives for key in keys)
            row.append(judged["passed"])
        rows.append(row + [None] * (len(rows[0]) - len(row)))
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return [text.getvalue()]
