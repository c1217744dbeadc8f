"""Two ranks of one thread against one rank of two: python -m benchmarks.ranks"""

from statistics import median

import click

from benchmarks.workloads import BATCH, DEFAULT_MODEL, Workload, run_tierline

ONE_RANK = "one rank"
LAYOUTS = {
    ONE_RANK: ("--num_threads=2",),
    **{f"{kind}=2": (f"--{kind}=2", "--num_threads=1") for kind in ("tp", "pp", "cp")},
}


def speed(model: str, rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in LAYOUTS}
    digests = set()
    for _ in range(rounds):
        for name, flags in LAYOUTS.items():
            report = run_tierline(model, BATCH, *flags)
            rates[name].append(report["performance"]["system_output_throughput_tok_s"])
            digests.add(report["output_digest"])
    assert len(digests) == 1
    for name, values in rates.items():
        share = median(values) / median(rates[ONE_RANK])
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"batch, {name}: {median(values):.0f} tokens/s ({spread}), {share:.0%}")


def memory(model: str) -> None:
    reports = {
        name: run_tierline(model, Workload("short", 1, 8, 1), *flags)
        for name, flags in LAYOUTS.items()
    }
    whole = reports[ONE_RANK]["memory"]["weight_bytes"]
    for name, report in reports.items():
        shares = ", ".join(f"{rank['weight_bytes'] / whole:.0%}" for rank in report["ranks"])
        peak = report["memory"]["peak_bytes"] / 1e6
        print(f"Weights of each rank, {name}: {shares}; the highest peak is {peak:.0f} MB")


@click.command(context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--memory-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--rounds", default=7)
def ranks(model: str, memory_model: str, rounds: int) -> None:
    speed(model, rounds)
    memory(memory_model)


if __name__ == "__main__":
    ranks()
