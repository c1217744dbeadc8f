"""`tierline bench plan-cache`."""

import re
from typing import Any

import click

from tierline.bench.planning.plan import Plan, run_plan
from tierline.cli.bench_options import BenchmarkFlags, dataset_options, report_options
from tierline.cli.common_flags import CommonFlags
from tierline.cli.options import FILE, Command, Number, setting_options
from tierline.config.sizes import parse_size

_PLANNING_FLAGS = "target", "max_host_size", "disk_cache_path", "calibrate", "verify", "output_yaml"


def _capacities(text: str) -> list[int | None]:
    words = text.lower().replace("_", "").replace(",", " ").split()
    # 1,000 would be read as 1 and 0.
    if not words or not all(re.fullmatch("0|[1-9][0-9]{0,11}|inf|unlimited", w) for w in words):
        raise ValueError("give counts of blocks, as in 1000,10000,unlimited")
    return [int(word) if word.isdigit() else None for word in words]


@click.command("plan-cache", cls=Command)
@click.option("--dataset", type=FILE, required=True, help="Rows or a trace.")
@dataset_options
@click.option(
    "--blocks", type=_capacities, metavar="N,N", help="Capacities, in the trace's blocks."
)
@click.option(
    "--concurrency", type=click.IntRange(1, 1 << 30), default=1, help="Requests open at once."
)
@click.option(
    "--target",
    type=Number(0, 1, min_open=True),
    default=0.95,
    help="The share of all possible hits that is enough.",
)
@click.option(
    "--max_host_size",
    type=parse_size,
    metavar="SIZE",
    help="Beyond this, use the disk.  [default: half of the free memory, less the first tier]",
)
@click.option("--disk_cache_path", metavar="PATH", help="Where a disk tier would be.")
@click.option("--calibrate", is_flag=True, help="Time this machine, to predict the time saved.")
@click.option("--verify", is_flag=True, help="Also run the recommendation, and each of --blocks.")
@click.option("--output_yaml", type=FILE, help="Write the recommended settings here.")
@report_options
@setting_options
@click.pass_obj
def plan_cache(common: CommonFlags, /, blocks: list[int | None] | None, **options: Any) -> None:
    """Predict a workload's hit rate at every cache size, and choose the tiers' sizes."""
    planning, dataset = {name: options.pop(name) for name in _PLANNING_FLAGS}, options["dataset"]
    benchmark = BenchmarkFlags("throughput", common, options).benchmark()
    run_plan(Plan(benchmark, dataset, blocks or (), **planning))
