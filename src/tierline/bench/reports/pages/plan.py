"""The page of a cache plan."""

from collections.abc import Sequence

from tierline.bench.planning.plan_report import plan_facts, plan_notes, plan_rows, settings_yaml
from tierline.bench.planning.tiers import TierBlocks
from tierline.bench.reports.pages.page import Chart, Page, Trace, axis, line
from tierline.bench.reports.text_layout import Values
from tierline.config.sizes import GIB, format_size

_SIZE = axis("Cache size (GiB)", type="log")


def _marks(name: str, report: Values, rows: Sequence[Values], key: str, symbol: str) -> list[Trace]:
    rows = sorted(
        (row for row in rows if row.get(key) is not None),
        key=lambda row: TierBlocks(**row["tier_blocks"]).capacity,
    )
    x = [TierBlocks(**row["tier_blocks"]).capacity * report["block_bytes"] / GIB for row in rows]
    style = {"mode": "markers", "cliponaxis": False, "marker": {"size": 11, "symbol": symbol}}
    return [line(name, x, [row[key] for row in rows], **style)] if rows else []


def plan_page(report: Values, curve: Sequence[tuple[int, float | None, float | None]]) -> list[str]:
    sizes, recorded, predicted = zip(*curve, strict=True)
    x, rows = [size / GIB for size in sizes], [*report["capacities"], report["recommended"]]
    count = report["concurrency"]
    traces = [
        line("Engine: prompt tokens" + ", one request at a time" * (count > 1), x, predicted),
        line("Trace: blocks", x, recorded, line={"dash": "dot"}),
    ]
    if count > 1:
        simulated = report["capacities"]
        traces += _marks(f"{count} at a time", report, simulated, "predicted_hit_rate", "circle")
    for name, symbol in ("current", "square-open"), ("recommended", "diamond"):
        traces += _marks(name.title(), report, [report[name]], "predicted_hit_rate", symbol)
    traces += _marks("Measured", report, rows, "measured_hit_rate", "x")
    rate = axis("Hit rate", tickformat=".0%", rangemode="tozero")
    charts = [
        Chart("Hit curve", "What a cache of each size finds.", traces, _SIZE, rate, wide=True)
    ]
    if times := _marks("Predicted", report, rows, "predicted_seconds", "circle"):
        times += _marks("Measured", report, rows, "measured_seconds", "x")
        seconds = axis("Seconds", rangemode="tozero")
        charts.append(
            Chart("Run time", f"At a concurrency of {count}.", times, _SIZE, seconds, wide=True)
        )
    enough, skipped = report["enough"], report["dataset"]["num_skipped_rows"]
    headlines = {
        "Best hit rate": f"{report['best_hit_rate'] or 0:.1%}",
        f"Cache for {enough['target']:.0%} of that": format_size(enough["bytes"]),
        "Host tier": format_size(enough["host_bytes"]),
        "Or disk tier": format_size(enough["disk_bytes"]),
    }
    return Page(
        title="Cache plan",
        subject=report["model"],
        headlines=headlines,
        charts=charts,
        tables={"Capacities": plan_rows(report)},
        notes=plan_notes(report),
        facts=plan_facts(report),
        settings=settings_yaml(report["recommended"]["settings"]),
        alert=f"{skipped} rows are not in the engine's figures; see the notes." if skipped else "",
    ).render()
