"""`tierline bench compare`."""

from collections.abc import Sequence
from pathlib import Path

import click

from tierline.bench.reports.files import as_json, check_outputs, write_each
from tierline.bench.reports.slo import objectives_in, parse_slo
from tierline.bench.studies import compare as comparisons
from tierline.bench.studies.figures import FIGURES
from tierline.cli.options import FILE, Command, Number
from tierline.errors import InputError, TierlineError


@click.command(cls=Command)
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@click.option(
    "--noise",
    type=Number(0, 1e6),
    metavar="PERCENT",
    help="Smaller changes never count."
    f"  [default: {comparisons.ASSUMED_NOISE:g}, or with repeats {comparisons.LEAST_NOISE:g}]",
)
@click.option(
    "--figure",
    "figures",
    type=click.Choice([name for name, figure in FIGURES.items() if figure.better]),
    multiple=True,
    help="Only these can be regressions.",
)
@click.option("--slo", multiple=True, metavar="LIMITS", help="Judge both by these: ttft_p95=1s.")
@click.option("--fail_on_regression", is_flag=True, help="Exit with 1 if B is worse.")
@click.option(
    "--fail_on_changed_outputs", is_flag=True, help="Exit with 1 unless they are the same."
)
@click.option("--report_json", type=FILE, help="Write the comparison here.")
def compare(
    a: Path,
    b: Path,
    noise: float | None,
    figures: Sequence[str],
    slo: Sequence[str],
    fail_on_regression: bool,
    fail_on_changed_outputs: bool,
    report_json: Path | None,
) -> None:
    """Say how B differs from A.

    Each is a report of Tierline or trtllm-bench, a sweep, or a folder with the reports of repeats.
    """
    check_outputs({"--report_json": report_json}, {"A": a, "B": b})
    if (limits := parse_slo(slo)) != objectives_in(limits):
        raise InputError("compare's --slo takes only percentiles, such as ttft_p95=1s")
    found = comparisons.compare(a, b, figures, noise, limits)
    write_each([(report_json, lambda: as_json(found))], comparisons.format_comparison(found))
    points = found["points"].values()
    regressions = dict.fromkeys(name for point in points for name in point["regressions"])
    if found["only_in_a"]:
        regressions["missing results"] = None
    if fail_on_regression and regressions:
        raise TierlineError(f"B is worse than A in {', '.join(regressions)}")
    outputs = {point["outputs"] for point in points} - {"identical"}
    if fail_on_changed_outputs and outputs:
        raise TierlineError(f"the outputs are {' or '.join(sorted(outputs))}")
