"""The least time that a workload can take on this machine."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Workload
from tierline.model.spec import MixtureSpec, ModelSpec

# Of a weight in the layers and in the output layer, with the scales of llama.cpp's formats.
_BITS = {"16-bit": (16, 16), "int8": (8.5, 8.5), "int4": (4.5, 8.5)}
_BITS |= {"Q8_0": (8.5, 8.5), "Q4_K_M": (4.8, 6.5625)}


class Limits(NamedTuple):
    """Per second."""

    bytes: float
    float_operations: float
    half_operations: float  # with the fastest instruction that takes 16-bit operands
    integer_operations: float


def measure_limits(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.cpp"), Path(folder, "limits")
        options = "-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
        subprocess.run(["c++", *options, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def _layer_weights(spec: ModelSpec, rows: int) -> float:
    """How many weights this many tokens use between them, if they choose experts at random."""
    columns = 0.0
    for layer in spec.layers:
        columns += layer.weights_per_column
        if isinstance(mlp := layer.feed_forward, MixtureSpec):
            chosen = mlp.router.experts_per_token
            used = mlp.experts * (1 - (1 - chosen / mlp.experts) ** rows)
            columns += (used - chosen) * (2 + mlp.gated) * mlp.inner_size
    return columns * spec.hidden_size


def _pairs(tokens: int, window: int) -> float:
    return window * (window - 1) / 2 + (tokens - window) * window


def least_seconds(spec: ModelSpec, workload: Workload, width: str, limits: Limits) -> float:
    peak = limits.half_operations if width == "16-bit" else limits.integer_operations
    layers, output = _layer_weights(spec, 1), spec.vocab_size * spec.hidden_size
    seconds = sum(2 * (inputs * layers + output) for inputs, _ in workload.lengths) / peak
    for step in range(1, max(outputs for _, outputs in workload.lengths)):
        rows = sum(outputs > step for _, outputs in workload.lengths)
        bits = _layer_weights(spec, rows) * _BITS[width][0] + output * _BITS[width][1]
        seconds += max(2 * rows * (layers + output) / peak, bits / 8 / limits.bytes)
    attention = sum(
        4 * layer.query_heads * layer.head_dim * _pairs(total, min(total, layer.window or total))
        for layer in spec.attentions.values()
        for total in map(sum, workload.lengths)
    )
    return seconds + attention / limits.half_operations
