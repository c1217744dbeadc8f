"""The three workloads that speed is quoted on, and how Tierline runs them."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    input_tokens: int
    output_tokens: int

    def rate(self, seconds: float) -> float:
        """Output tokens per second, or prompt tokens where there is only one output."""
        counted = self.output_tokens if self.output_tokens > 1 else self.input_tokens
        return self.requests * counted / seconds


SINGLE = Workload("single", 1, 128, 128)
BATCH = Workload("batch", 32, 128, 128)
LONG = Workload("long", 2, 2048, 1)
WORKLOADS = (SINGLE, BATCH, LONG)


def bench_command(model: str, *arguments: object) -> list[str]:
    command = [sys.executable, "-m", "tierline", "bench", "--model", model, *arguments]
    return [str(word) for word in command]


def write_dataset(model: str, workload: Workload, path: Path) -> None:
    lengths = (
        f"--num-requests={workload.requests}",
        *(f"--input-{end}={workload.input_tokens}" for end in ("min", "max")),
        *(f"--output-{end}={workload.output_tokens}" for end in ("min", "max")),
    )
    command = bench_command(model, "prepare-dataset", "--output", path, "token-unif-dist", *lengths)
    subprocess.run(command, check=True, capture_output=True)


def run_tierline(model: str, workload: Workload, *flags: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(model, workload, dataset := Path(folder, "dataset.jsonl"))
        return run_dataset(model, dataset, *flags)


def run_dataset(model: str, dataset: Path, *flags: str) -> dict[str, Any]:
    """The JSON report of `tierline bench throughput`, run in a process of its own."""
    report = dataset.with_name("report.json")
    files = "--dataset", dataset, "--report_json", report
    command = bench_command(model, "throughput", *files, "--warmup=1", *flags)
    subprocess.run(command, check=True, capture_output=True)
    return json.loads(report.read_text())
