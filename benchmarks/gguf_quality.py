"""How closely each engine computes the same GGUF files: python -m benchmarks.gguf_quality TEXT"""

from pathlib import Path

import click

from benchmarks.peers.environment import peers_option
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.quality import our_accuracy
from benchmarks.workloads import DEFAULT_MODEL, Checkpoint, default_threads
from tierline.bench.studies.accuracy import DEFAULT_WINDOW

_LABELS = "Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0", "IQ4_XS", "IQ4_NL"


@click.command(context_settings={"show_default": True})
@click.argument(
    "text", type=click.Path(path_type=Path, exists=True, dir_okay=False, resolve_path=True)
)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--label", "labels", multiple=True, default=_LABELS, help="As llama-quantize takes.")
@peers_option
def gguf_quality(text: Path, model: str, labels: tuple[str, ...], peers: Path) -> None:
    """Gives the mean KL divergence from the file's own weights, dequantised to float32."""
    checkpoint = Checkpoint(model)
    llama = LlamaCpp(peers, checkpoint, default_threads())
    print(f"| {checkpoint.label} | Tierline | llama.cpp | Our memory over the file's weights |")
    print("|---|---|---|---|")
    for label in labels:
        ours, _, chosen = our_accuracy(gguf := llama.gguf(label), text)
        theirs, _ = llama.divergence_from_floats(gguf, text, DEFAULT_WINDOW)
        over = chosen["weight_bytes"] / llama.weight_bytes(label) - 1
        print(f"| {label} | {ours:.5f} | {theirs:.5f} | {over:.1%} |", flush=True)


if __name__ == "__main__":
    gguf_quality()
