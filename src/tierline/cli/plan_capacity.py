"""`tierline bench calibrate` and `tierline bench plan-capacity`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from tierline.bench.planning.capacity.calibrate import run_calibration
from tierline.bench.planning.capacity.plan import CapacityPlan, run_capacity_plan
from tierline.bench.planning.capacity.space import Bounds, parse_prices
from tierline.cli.bench_options import (
    BenchmarkFlags,
    arrival_options,
    dataset_options,
    report_options,
)
from tierline.cli.common_flags import CommonFlags
from tierline.cli.options import FILE, Command, Number, setting_options, was_given
from tierline.config.sizes import parse_size
from tierline.errors import InputError
from tierline.simulation.routing import POLICIES

_REPLICAS = click.IntRange(1, 1024)
_SIZE: dict[str, Any] = {"type": parse_size, "metavar": "SIZE"}
# A choice that is fixed leaves its bound nothing to do.
_FIXED_BY = {
    "max_replicas": "replicas",
    "max_remote_size": "remote_cache_size",
    "max_disk_size": "disk_cache_size",
}


@click.command(cls=Command)
@click.option("--output", type=FILE, required=True, help="Write the costs here, as JSON.")
@setting_options
@click.pass_obj
def calibrate(common: CommonFlags, /, output: Path, **options: Any) -> None:
    """Time this machine, so that plan-capacity can plan for it from anywhere."""
    benchmark = BenchmarkFlags("throughput", common, options).benchmark()
    run_calibration(benchmark.config, benchmark.model_name, output, benchmark.config_file)


@click.command("plan-capacity", cls=Command)
@click.option("--dataset", type=FILE, required=True, help="Rows or a trace.")
@dataset_options
@arrival_options(concurrency=-1)
@click.option("--calibration", type=FILE, help="From `calibrate`.  [default: time this machine]")
@click.option(
    "--prices",
    type=parse_prices,
    metavar="PRICES",
    help="Hourly, of a replica and of a GiB: replica=0.5,memory=0.004,disk=0.0001,remote=0.01.",
)
@click.option("--replicas", type=_REPLICAS, help="Plan for exactly this many.")
@click.option("--max_replicas", type=_REPLICAS, default=64)
@click.option("--policy", type=click.Choice(POLICIES), help="Plan for this router policy alone.")
@click.option("--max_memory", **_SIZE, help="Of a replica.  [default: the calibrated machine's]")
@click.option("--max_disk_size", **_SIZE, default="0", help="Of each replica's disk tier.")
@click.option("--disk_cache_path", metavar="PATH", help="Where a disk tier would be.")
@click.option("--remote_cache_size", **_SIZE, help="Plan for exactly this remote tier; 0 for none.")
@click.option("--max_remote_size", **_SIZE, default="64GiB")
@click.option(
    "--network_speed", type=Number(1e-3, 1e6), default=10.0, help="To the remote tier, in Gbit/s."
)
@click.option(
    "--verify", is_flag=True, help="Also start the plan's servers here, and measure them."
)
@click.option("--output_yaml", type=FILE, help="Write the plan here, for `serve` and `deploy`.")
@report_options
@setting_options
@click.pass_obj
def plan_capacity(common: CommonFlags, /, **options: Any) -> None:
    """Find the cheapest replicas, routing and tiers that meet the objectives in --slo."""
    for bound, fixed in _FIXED_BY.items():
        if was_given(bound) and options[fixed] is not None:
            raise InputError(f"--{fixed} leaves --{bound} nothing to bound; keep one")
    bounds = Bounds(**{field.name: options.pop(field.name) for field in dataclasses.fields(Bounds)})
    own = {name: options.pop(name) for name in ("calibration", "verify", "output_yaml")}
    path = options["disk_cache_path"]
    if not options["disk_cache_size"]:  # as a setting, the path would need a size
        del options["disk_cache_path"]
    benchmark = BenchmarkFlags("throughput", common, options).benchmark()
    run_capacity_plan(CapacityPlan(benchmark, bounds, disk_cache_path=path, **own))
