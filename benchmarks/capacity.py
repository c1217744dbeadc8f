"""How close plan-capacity comes to real servers: python -m benchmarks.capacity MOONCAKE AZURE"""

import json
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import click

from benchmarks.servers import running, tierline_server
from benchmarks.workloads import DEFAULT_MODEL, Checkpoint, bench_command
from tierline import machine

_TIMED = "--quantization=int8", "--compute_precision=half", "--set=block_size=8"
# Nothing is left for the plan to choose. The cache is small enough to evict.
_FIXED = "--kv_cache_memory_bytes=256MiB", "--max_step_time=5x", "--max_batch_size=256"
_FIXED += ("--max_num_tokens=2048",)
_AGENTS = "--num-sessions=80", "--num-turns=4", "--system-len=256", "--input-mean=64"
_AGENTS += "--output-mean=16", "--pause-mean=300"
_SHOWN = "ttft_p50", "ttft_p95", "e2e_p50", "e2e_p95"
_ANY_LATENCY = "ttft_p95=600s"
_CASES = "mooncake", "azure", "agents", "replicas"
_IDLE = 0.01  # a speed at which a trace's requests end as fast as they come


@dataclass
class Case:
    name: str
    flags: tuple[str, ...]
    is_trace: bool = True  # which keeps its own arrivals, sped up
    replicas: int = 1
    saturation: float = 0  # as a rate, or as a speed
    slo: str = ""  # what was first measured at the higher load, so that it suits any machine

    def at(self, load: float) -> str:
        return f"--time_scale={1 / load}" if self.is_trace else f"--request_rate={load}"


class Bench:
    def __init__(self, model: str, folder: Path, threads: int) -> None:
        self._model, self._folder = model, folder
        self._timed = *_TIMED, f"--num_threads={threads}"
        self._calibration = folder / "calibration.json"

    def _report(self, *arguments: object) -> Any:
        (path := self._folder / "report.json").unlink(missing_ok=True)
        command = bench_command(self._model, *arguments, f"--report_json={path}")
        done = subprocess.run(command, capture_output=True, text=True)
        if not path.exists():  # missing an objective is an error too, but leaves a report
            raise SystemExit(done.stderr)
        return json.loads(path.read_text())

    def _serving(self, case: Case) -> Any:
        flags = *self._timed, *_FIXED, f"--data_parallel_size={case.replicas}"
        return running(*tierline_server(self._model, *flags))

    def calibrate(self) -> None:
        output = f"--output={self._calibration}"
        command = bench_command(self._model, "calibrate", *self._timed, output)
        subprocess.run(command, check=True, capture_output=True)

    def saturation(self, case: Case) -> float:
        """The load that the server gets through when all of the workload is there at once."""
        with self._serving(case) as server:
            flags = *case.flags, f"--endpoint={server.url}", "--streaming", "--arrivals=closed"
            report = self._report("throughput", *flags)
        seconds = report["performance"]["total_latency_ms"] / 1000
        if not case.is_trace:
            return float(report["dataset"]["num_conversations"] / seconds)
        recorded_rate = self.plan(case, _IDLE)["plan"]["prediction"]["requests_s"] / _IDLE
        return float(report["request_info"]["num_requests"] / seconds / recorded_rate)

    def plan(self, case: Case, load: float, *flags: str) -> Any:
        fleet = f"--replicas={case.replicas}", "--policy=cache_aware", "--remote_cache_size=0"
        given = *case.flags, case.at(load), f"--slo={case.slo or _ANY_LATENCY}", *_FIXED, *fleet
        return self._report("plan-capacity", *given, f"--calibration={self._calibration}", *flags)

    def highest_planned(self, case: Case) -> float:
        highest = self.plan(case, start := case.saturation / 2)["limit"]["highest_passing"] or 0
        return float(highest * start if case.is_trace else highest)

    def find_rate(self, case: Case) -> float:
        search = (
            f"--search={'speed' if case.is_trace else 'rate'}",
            f"--start={case.saturation / 2}",
        )
        with self._serving(case) as server:
            report = self._report(
                "find-rate", *case.flags, f"--slo={case.slo}", *search, f"--endpoint={server.url}"
            )
        return float(report["highest_passing"] or 0)


def _cases(mooncake: Path, azure: Path, agents: Path) -> dict[str, Case]:
    first = f"--dataset={mooncake}", "--num_requests=200", "--length_scale=0.015625"
    second = f"--dataset={azure}", "--num_requests=200", "--length_scale=0.0625"
    return {
        "mooncake": Case("Mooncake", first),
        "azure": Case("Azure", second),
        "agents": Case("Agents", (f"--dataset={agents}",), is_trace=False),
        "replicas": Case("Mooncake, two replicas", first, replicas=2),
    }


@click.command()
@click.argument("mooncake", type=click.Path(path_type=Path, exists=True))
@click.argument("azure", type=click.Path(path_type=Path, exists=True))
@click.option("--case", "names", multiple=True, type=click.Choice(_CASES), default=_CASES)
@click.option("--rounds", default=3)
@click.option("--threads", default=1, help="Of each replica.")
@click.option("--load", "shares", multiple=True, default=(0.5, 0.8), help="Shares of saturation.")
@click.option("--find-rate/--no-find-rate", default=True)
def main(
    mooncake: Path,
    azure: Path,
    names: tuple[str, ...],
    rounds: int,
    threads: int,
    shares: tuple[float, ...],
    find_rate: bool,
) -> None:
    model = str(Checkpoint(DEFAULT_MODEL).folder)
    pairs = defaultdict[tuple[str, str, str], list[tuple[float, float]]](list)

    def note(key: tuple[str, str, str], predicted: float, measured: float) -> None:
        pairs[key].append((predicted, measured))
        click.echo(f"{', '.join(key)}: {predicted:.4g} against {measured:.4g}", err=True)

    with tempfile.TemporaryDirectory() as folder:
        bench, agents = Bench(model, Path(folder), threads), Path(folder, "agents.jsonl")
        making = bench_command(model, "prepare-dataset", f"--output={agents}", "agent", *_AGENTS)
        subprocess.run(making, check=True, capture_output=True)
        cases = [_cases(mooncake, azure, agents)[name] for name in names]
        for case in cases:
            if case.replicas * threads > len(machine.processors().cores):
                raise click.UsageError(f"{case.name}: too few cores; choose others with --case")
        for _ in range(rounds):
            bench.calibrate()
            for case in cases:
                case.saturation = case.saturation or bench.saturation(case)
                for share in sorted(shares):
                    report = bench.plan(case, share * case.saturation, "--verify")
                    both = [report["verification"][key] for key in ("predicted", "measured")]
                    row = case.name, f"{share:.0%}"
                    note((*row, "hits (%)"), *(100 * one["cache_hit_rate"] for one in both))
                    for name in _SHOWN:
                        note((*row, f"{name} (ms)"), *(one["percentiles_ms"][name] for one in both))
                case.slo = case.slo or f"ttft_p95={both[1]['percentiles_ms']['ttft_p95']:.0f}ms"
                if find_rate and case.replicas == 1:
                    key = case.name, case.slo, "highest load"
                    note(key, bench.highest_planned(case), bench.find_rate(case))
    print("| Workload | Load | Figure | Predicted | Measured | Error | Measured, by round |")
    print("|---" * 7 + "|")
    for key, values in pairs.items():
        predicted, measured = map(median, zip(*values, strict=True))
        error = f"{predicted / measured - 1:+.0%}" if measured else ""
        error = f"{predicted - measured:+.1f} points" if "hits" in key[2] else error
        each = ", ".join(f"{value:.4g}" for _, value in values)
        print("|", " | ".join([*key, f"{predicted:.4g}", f"{measured:.4g}", error, each]), "|")


if __name__ == "__main__":
    main()
