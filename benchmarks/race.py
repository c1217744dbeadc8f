"""Races Tierline against llama.cpp: python -m benchmarks.race"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import click

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.workloads import DEFAULT_MODEL, WORKLOADS, run_tierline
from tierline import machine


@click.command(context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--rounds", default=3)
@click.option(
    "--peers",
    type=click.Path(path_type=Path),
    default=Path.home() / ".cache" / "tierline" / "peers",
    help="Where llama.cpp is built.",
)
def race(model: str, rounds: int, peers: Path) -> None:
    """Runs the engines in turn, and prints the median tokens per second."""
    llama, threads = LlamaCpp(peers.absolute(), model), machine.default_threads()
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(rounds):
        for workload in WORKLOADS:
            report = run_tierline(model, workload, f"--num_threads={threads}")
            seconds = {
                "tierline": report["performance"]["total_latency_ms"] / 1000,
                "flash": llama.seconds(workload, threads, flash_attention=True),
                "plain": llama.seconds(workload, threads, flash_attention=False),
            }
            for engine, spent in seconds.items():
                rates[workload.name, engine].append(workload.rate(spent))
                print(number, workload.name, engine, f"{workload.rate(spent):.1f}", file=sys.stderr)

    target = report["settings"]["kernel_target"]
    print(f"{model} on {machine.processor_name()}, {threads} threads, {target}\n")
    print("| Workload | Tierline | llama.cpp f16 | Ratio |\n|---|---|---|---|")
    for workload in WORKLOADS:
        ours = median(rates[workload.name, "tierline"])
        theirs = max(median(rates[workload.name, mode]) for mode in ("flash", "plain"))
        print(f"| `{workload.name}` | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    race()
