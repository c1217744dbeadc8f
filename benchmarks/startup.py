"""From process start to first token, and the peak of loading: python -m benchmarks.startup"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import click

from benchmarks.peers.environment import peers_option
from benchmarks.peers.libraries import OpenVino
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.workloads import (
    DEFAULT_MODEL,
    GGUF_WIDTHS,
    SINGLE,
    WIDTHS,
    Checkpoint,
    default_threads,
)

# Each prints a line when it has the token. Arguments: the model, the prompt and settings.
_OURS = """
import json, sys
from tierline import LLM, SamplingParams, machine
from tierline.probe import runtime_of
llm = LLM(sys.argv[1], backend="native", quantization=sys.argv[3] or None,
          compute_precision=sys.argv[4])
over = machine.peak_memory() - runtime_of(llm).loaded.weight_bytes
llm.generate([json.loads(sys.argv[2])], SamplingParams(temperature=0, max_tokens=1))
print(over, flush=True)
"""
_THEIRS = """
import json, sys, numpy, openvino, openvino_genai as genai
pipeline = genai.ContinuousBatchingPipeline(
    sys.argv[1], genai.SchedulerConfig(), "CPU", {"INFERENCE_NUM_THREADS": int(sys.argv[3])}
)
prompt = openvino.Tensor(numpy.array([json.loads(sys.argv[2])], numpy.int64))
pipeline.generate([prompt], [genai.GenerationConfig(max_new_tokens=1)])
print(0, flush=True)
"""


def _first_line(*command: object, variables: dict[str, str] | None = None) -> tuple[float, int]:
    started, words = time.perf_counter(), [str(word) for word in command]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables
    ) as process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise SystemExit(f"{words[0]} gave no token")
        return time.perf_counter() - started, int(line)


@click.command(context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option(
    "--width", "widths", multiple=True, type=click.Choice(WIDTHS + GGUF_WIDTHS), default=WIDTHS
)
@click.option("--rounds", default=5)
@click.option("--precision", type=click.Choice(["full", "half"]), default="full")
@peers_option
def startup(model: str, widths: tuple[str, ...], rounds: int, precision: str, peers: Path) -> None:
    """A round that is not counted brings both engines' files into the page cache."""
    checkpoint, threads = Checkpoint(model), default_threads()
    peer, prompt = OpenVino(peers, checkpoint, threads), SINGLE.requests()[0].tokens
    print(f"| {checkpoint.label} | Tierline | OpenVINO GenAI | Our peak over the weights |")
    print("|---|---|---|---|")
    for width in widths:
        is_gguf, quantization = width in GGUF_WIDTHS, width if width in WIDTHS[1:] else ""
        files = LlamaCpp(peers, checkpoint, threads).gguf(width) if is_gguf else checkpoint.folder
        ours, other = [], []
        for _ in range(rounds + 1):
            ours.append(
                _first_line(sys.executable, "-c", _OURS, files, prompt, quantization, precision)
            )
            if not is_gguf:
                theirs = peer.environment.bin / "python", "-c", _THEIRS, peer.model(width), prompt
                other.append(_first_line(*theirs, threads, variables=peer.environment.variables)[0])
        seconds, over = zip(*ours[1:], strict=True)
        times = f"{median(seconds):.2f} s | " + (f"{median(other[1:]):.2f} s" if other else "")
        print(f"| {width} | {times} | {max(over) / 1e6:.0f} MB |")


if __name__ == "__main__":
    startup()
