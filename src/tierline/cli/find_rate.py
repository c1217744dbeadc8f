"""`tierline bench find-rate`."""

from typing import Any

import click

from tierline.bench.studies import find_rate as study
from tierline.cli.bench_options import BenchmarkFlags, load_options
from tierline.cli.common_flags import CommonFlags
from tierline.cli.options import FILE, Command, Number

_OWN = "searched", "start", "precision", "repeats", "report_json"


@click.command("find-rate", cls=Command)
@click.option(
    "--search",
    "searched",
    type=click.Choice(list(study.UNITS)),
    default="rate",
    help="Random arrivals a second, the number of users, or how fast a trace is replayed.",
)
@click.option("--start", type=Number(1e-6, 1e9), help="The first load to try.")
@click.option("--precision", type=Number(0.1, 100), default=5.0, help="In percent.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=1, help="Runs at each load.")
@click.option("--report_json", type=FILE, help="Write every trial here.")
@load_options(concurrency=-1)
@click.pass_obj
def find_rate(common: CommonFlags, /, **options: Any) -> None:
    """Find the highest load that meets the objectives in --slo."""
    own = {name: options.pop(name) for name in _OWN}
    benchmark = BenchmarkFlags("throughput", common, options).benchmark(cache_state="cold")
    study.find_rate(study.RateSearch(benchmark, **own))
