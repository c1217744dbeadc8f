"""Writes one processor's page of results, and draws its chart."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.workloads import GGUF_WIDTHS, WIDTHS, WORKLOADS

OURS = {"Tierline, half": "half", "Tierline, full": "full"}  # with each one's compute_precision
_COLOURS = {
    "Tierline, half": "#0072b2",
    "Tierline, full": "#56b4e9",
    "llama.cpp": "#e69f00",
    "ik_llama.cpp": "#d55e00",
    "OpenVINO GenAI": "#009e73",
    "CTranslate2": "#cc79a7",
    "transformers": "#999999",
}

Cell = dict[str, Any]


def _best(cell: Cell) -> dict[str, list[float]]:
    """Each engine's rates in its fastest mode."""
    slowest_first = sorted(cell["entrants"], key=lambda entrant: median(entrant["rates"]))
    return {entrant["engine"]: entrant["rates"] for entrant in slowest_first}


def _row(cell: Cell, engines: list[str]) -> str:
    best, ceiling = _best(cell), cell["ceiling"]
    rounds = max(map(len, best.values()))

    def figure(engine: str) -> str:
        if not (rates := best.get(engine)):
            return ""
        rate, once = median(rates), "†" if len(rates) < rounds else ""
        return f"{rate:.{int(rate < 100)}f}{once} ({rate / ceiling:.0%})"

    fastest = max(median(rates) for engine, rates in best.items() if engine not in OURS)
    ratios = (f"**{median(best[engine]) / fastest:.2f}**" for engine in OURS)
    columns = cell["width"], f"`{cell['workload']}`", *ratios, *map(figure, engines)
    return f"| {' | '.join(columns)} | {ceiling:.0f} |"


def _tables(cells: list[Cell], threads: int) -> list[str]:
    bandwidth, floats, halves, integers = (
        f"{min(seen) / 1e9:.0f} to {max(seen) / 1e9:.0f}"
        for seen in zip(*(cell["limits"] for cell in cells), strict=True)
    )
    lines = [
        f"Every engine ran on {threads} threads. The memory gave {bandwidth} GB/s.",
        f"In billions of operations a second, the processor did {floats} in float32,",
        f"{halves} in 16 bits and {integers} in int8.",
    ]
    for model in dict.fromkeys(cell["model"] for cell in cells):
        widths = *WIDTHS, *GGUF_WIDTHS
        rows = [c for width in widths for c in cells if (c["model"], c["width"]) == (model, width)]
        engines = [engine for engine in _COLOURS if any(engine in _best(row) for row in rows)]
        head = model, "Workload", *(f"Ratio, {name}" for name in OURS.values()), *engines, "Ceiling"
        lines += "", f"| {' | '.join(head)} |", "|---" * len(head) + "|"
        lines += (_row(row, engines) for row in rows)
    return lines


def _draw(cells: list[Cell], path: Path) -> None:
    """A panel for each model and width that ran all of the main workloads."""
    names = [workload.name for workload in WORKLOADS]
    panels: dict[tuple[str, str], dict[str, Cell]] = {}
    for cell in (cell for cell in cells if cell["width"] in WIDTHS):
        panels.setdefault((cell["model"], cell["width"]), {})[cell["workload"]] = cell
    panels = {
        key: by_workload for key, by_workload in panels.items() if set(names) <= set(by_workload)
    }
    if not (models := list(dict.fromkeys(model for model, _ in panels))):
        return
    figure = Figure((10, 0.6 + 2.4 * len(models)), layout="constrained")
    grid = figure.subplots(len(models), len(WIDTHS), sharey=True, squeeze=False)
    bars = {}
    for (model, width), by_workload in panels.items():
        axes = grid[models.index(model), WIDTHS.index(width)]
        for place, name in enumerate(names):
            best = _best(by_workload[name])
            for index, engine in enumerate(engine for engine in _COLOURS if engine in best):
                x = place + 0.125 * (index - (len(best) - 1) / 2)
                share = median(best[engine]) / by_workload[name]["ceiling"]
                bars[engine] = axes.bar(x, share, 0.115, color=_COLOURS[engine])
        axes.set_title(f"{model}, {width}", fontsize=10)
        axes.set_xticks(range(len(names)), names)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Share of the machine's ceiling", fontsize=10)
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=len(bars), frameon=False)
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def publish(cells: list[Cell], processor: str, threads: int, page: Path) -> str:
    _draw(cells, chart := page.with_suffix(".svg"))
    lines = [
        f"# The race on {processor}",
        "",
        "Figures are tokens per second. [Performance](../performance.md#the-race) has the method.",
        *_tables(cells, threads),
        *["", f"![Each engine's share of the ceiling]({chart.name})"] * chart.exists(),
    ]
    page.write_text(text := "\n".join(lines) + "\n")
    return text
