"""How long the planners take on a Mooncake trace: python -m benchmarks.planning TRACE"""

import json
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import click

from benchmarks.workloads import DEFAULT_MODEL, Checkpoint, bench_command
from tierline.bench.definition import Benchmark
from tierline.bench.planning.capacity.calibrate import calibrate
from tierline.bench.planning.probes import GREEDY
from tierline.bench.planning.simulated import simulate
from tierline.bench.planning.tiers import Sizing
from tierline.config.resolve import from_mapping, resolve
from tierline.runtime import Model
from tierline.simulation.costs import Costs

_COPIES = 10


def _lengthened(trace: Path, target: Path) -> Path:
    """Copies in a row, each with ids of its own."""
    rows = list(map(json.loads, trace.read_text().splitlines()))
    ids = 1 + max(max(row["hash_ids"], default=0) for row in rows)
    span = 1 + max(row["timestamp"] for row in rows)
    with target.open("w") as file:
        for copy in range(_COPIES):
            for row in rows:
                renamed = [name + copy * ids for name in row["hash_ids"]]
                later = row["timestamp"] + copy * span
                print(json.dumps(row | {"hash_ids": renamed, "timestamp": later}), file=file)
    return target


def _plan_cache(model: str, trace: Path) -> float:
    # Scaled so that every row fits the model, and none is skipped.
    command = bench_command(model, "plan-cache", "--dataset", trace, "--length_scale=0.0625")
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def _simulation(model: str, costs: Costs, time_scale: float, trace: Path) -> float:
    """Of 8 replicas with 16 GiB of cache each, at the trace's full lengths. Reading it counts."""
    values = {"model": model, "model_kwargs": {"max_position_embeddings": 1 << 17}}
    values |= {"max_step_time": "5x", "kv_cache_memory_bytes": "16GiB"}
    config = resolve(from_mapping(values, "the benchmark"))
    started, loaded = time.perf_counter(), Model(config.settings)
    benchmark = Benchmark("throughput", config, model, dataset=trace, time_scale=time_scale)
    workload = benchmark.workload(loaded, loaded.context)
    sizing = Sizing(config, loaded, loaded.context or 0, 0, None)
    layout = replace(sizing.layout_for(sizing.current, costs), replicas=8, policy="cache_aware")
    run = simulate(layout, workload.samples, benchmark.load(GREEDY, workload))
    click.echo(f"{len(run.results):,} requests, {run.busy_share:.0%} busy", err=True)
    return time.perf_counter() - started


@click.command()
@click.argument("trace", type=click.Path(path_type=Path, exists=True))
@click.option("--rounds", default=3)
@click.option(
    "--time-scale", default=16.0, help="Slows the simulated trace, so 8 replicas keep up."
)
def main(trace: Path, rounds: int, time_scale: float) -> None:
    model = str(Checkpoint(DEFAULT_MODEL).folder)
    costs = calibrate(resolve(from_mapping({"model": model}, "the benchmark")), model).costs
    timers = {
        "plan-cache": partial(_plan_cache, model),
        "One simulation": partial(_simulation, model, costs, time_scale),
    }
    with tempfile.TemporaryDirectory() as folder:
        longer = _lengthened(trace, Path(folder, "longer.jsonl"))
        for name, seconds in timers.items():
            pairs = [(seconds(trace), seconds(longer)) for _ in range(rounds)]
            once, many = map(median, zip(*pairs, strict=True))
            ratio = f"{many / once:.1f} as much"
            print(f"{name}: {once:.1f} s. {_COPIES} times over: {many:.1f} s, or {ratio}.")


if __name__ == "__main__":
    main()
