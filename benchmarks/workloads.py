"""The workloads that speed is quoted on, and how Tierline runs them."""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

from tierline import machine
from tierline.cluster.placement import place

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIDDLE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# These run with random weights.
QWEN_SHAPE, GEMMA_SHAPE = SHAPES = "Qwen3.5-0.8B", "gemma-3-1b-it"
WIDTHS = "16-bit", "int8", "int4"
# In these rows of the race, every engine runs the same GGUF file.
GGUF_WIDTHS = "Q8_0", "Q4_K_M"
# Ordinary tokens in the vocabulary of every real model.
_TOKENS = range(1000, 30000)


class Request(NamedTuple):
    tokens: list[int]
    outputs: int


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[tuple[int, int], ...]  # each request's input and output tokens

    def rate(self, seconds: float) -> float:
        """Output tokens per second, or prompt tokens where each request has only one output."""
        inputs, outputs = map(sum, zip(*self.lengths, strict=True))
        return (outputs if outputs > len(self.lengths) else inputs) / seconds

    def requests(self) -> list[Request]:
        choose = random.Random(self.name).choices
        return [Request(choose(_TOKENS, k=inputs), outputs) for inputs, outputs in self.lengths]

    def warm_up(self) -> list[Request]:
        """As many requests, but short, and with other tokens."""
        return Workload("warm-up", ((16, 4),) * len(self.lengths)).requests()


SINGLE = Workload("single", ((128, 128),))
BATCH = Workload("batch", ((128, 128),) * 32)
LONG = Workload("long", ((2048, 1),) * 2)
WORKLOADS = (SINGLE, BATCH, LONG)
# The same three, as long as a large model needs.
SHORTER_WORKLOADS = (
    Workload("single", ((64, 48),)),
    Workload("batch", ((48, 32),) * 8),
    Workload("long", ((1024, 1),)),
)
DEEP = Workload("deep", ((4096, 512),))
# Shapes that suit no tile.
ODD = Workload("odd", ((77, 45),) * 5)
UNEVEN = Workload("uneven", tuple((9 + 61 * n % 250, 5 + 29 * n % 47) for n in range(7)))


def config_of_shape(shape: str) -> Path:
    return (
        Path(__file__).parents[1] / "tests" / "model" / "families" / "published" / f"{shape}.json"
    )


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.label = Path(model).name
        if not Path(model).is_dir():
            model = str(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        self.folder = Path(model).absolute()


class Entrant(NamedTuple):
    """One way to run an engine. Of an engine's modes, the fastest counts."""

    engine: str
    seconds: Callable[[Workload], float]
    mode: str = ""


def default_threads() -> int:
    return place([machine.processors()], None)[0].threads


def width_flags(width: str) -> list[str]:
    return [] if width == "16-bit" else [f"--quantization={width}"]


def bench_command(model: str, *arguments: object) -> list[str]:
    command = [sys.executable, "-m", "tierline", "bench", "--model", model, *arguments]
    return [str(word) for word in command]


def write_dataset(workload: Workload, path: Path) -> None:
    rows = (
        {"task_id": number, "input_ids": tokens, "output_tokens": outputs}
        for number, (tokens, outputs) in enumerate(workload.requests())
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_tierline(model: str, workload: Workload, *flags: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(workload, dataset := Path(folder, "dataset.jsonl"))
        return run_dataset(model, dataset, *flags)


def run_dataset(model: str, dataset: Path, *flags: str) -> dict[str, Any]:
    """The JSON report of `tierline bench throughput`, run in a process of its own."""
    report = dataset.with_name("report.json")
    files = "--dataset", dataset, "--report_json", report
    command = bench_command(model, "throughput", *files, "--warmup=1", *flags)
    subprocess.run(command, check=True, capture_output=True)
    return json.loads(report.read_text())
