"""What fewer bits cost here and in llama.cpp: python -m benchmarks.quality TEXT"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks.peers.environment import peers_option
from benchmarks.peers.llama_cpp import FORMATS, LlamaCpp
from benchmarks.workloads import (
    DEFAULT_MODEL,
    Checkpoint,
    bench_command,
    default_threads,
    width_flags,
)
from tierline.bench.studies.accuracy import DEFAULT_WINDOW

_WIDTHS = ["int8", "int4"]
_OTHER_SETTINGS = {
    "int8 KV cache": ["--kv_cache_dtype=int8"],
    "fp8 KV cache": ["--kv_cache_dtype=fp8"],
    "int8, `half`": ["--quantization=int8", "--compute_precision=half"],
}


def our_accuracy(model: Path, text: Path, *flags: str) -> tuple[float, float, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        files = "--text", text, "--report_json", (path := Path(folder, "report.json"))
        command = bench_command(str(model), "accuracy", "--backend=native", *files, *flags)
        subprocess.run(command, check=True, capture_output=True)
        report = json.loads(path.read_text())
    accuracy = report["accuracy"]
    return accuracy["mean_kl_divergence"], accuracy["top_token_agreement"], report["chosen"]


@click.command(context_settings={"show_default": True})
@click.argument(
    "text", type=click.Path(path_type=Path, exists=True, dir_okay=False, resolve_path=True)
)
@click.option("--model", default=DEFAULT_MODEL)
@peers_option
def quality(text: Path, model: str, peers: Path) -> None:
    """Each engine is compared with its own 16-bit model, on the same tokens."""
    checkpoint = Checkpoint(model)
    llama = LlamaCpp(peers, checkpoint, default_threads())
    print(
        f"| {checkpoint.label} | Mean KL divergence | Same top token | Weights |\n|---|---|---|---|"
    )
    row = "| {} | {:.2g} | {:.1%} | {:.0f} MB |".format
    for width, theirs in zip(
        _WIDTHS, llama.divergences(text, DEFAULT_WINDOW, _WIDTHS), strict=True
    ):
        *ours, chosen = our_accuracy(checkpoint.folder, text, *width_flags(width))
        print(row(width, *ours, chosen["weight_bytes"] / 1e6))
        print(row(f"llama.cpp {FORMATS[width]}", *theirs, llama.weight_bytes(FORMATS[width]) / 1e6))
    for label, flags in _OTHER_SETTINGS.items():
        *ours, chosen = our_accuracy(checkpoint.folder, text, *flags)
        print(row(label, *ours, chosen["weight_bytes"] / 1e6))


if __name__ == "__main__":
    quality()
