"""The least time that a workload can take on this machine."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Workload
from tierline.model.spec import ModelSpec

# Of a weight in the layers and in the output layer, with the scales of llama.cpp's formats.
_BITS = {"16-bit": (16, 16), "int8": (8.5, 8.5), "int4": (4.5, 8.5)}


class Limits(NamedTuple):
    """Per second."""

    bytes: float
    float_operations: float
    integer_operations: float


def measure_limits(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.cpp"), Path(folder, "limits")
        options = "-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
        subprocess.run(["c++", *options, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def _layer_weights(spec: ModelSpec, rows: int) -> float:
    """How many weights this many tokens use between them, if they choose experts at random."""
    attention = 2 * (spec.query_heads + spec.kv_heads) * spec.head_dim * spec.layers
    inner: float = spec.inner_size * spec.layers
    if mixture := spec.mixture:
        used = mixture.experts * (1 - (1 - mixture.experts_per_token / mixture.experts) ** rows)
        inner += (used * mixture.inner_size - spec.inner_size) * len(mixture.layers)
    return (attention + 3 * inner) * spec.hidden_size


def least_seconds(spec: ModelSpec, workload: Workload, width: str, limits: Limits) -> float:
    peak = limits.float_operations if width == "16-bit" else limits.integer_operations
    layers, output = _layer_weights(spec, 1), spec.vocab_size * spec.hidden_size
    seconds = sum(2 * (inputs * layers + output) for inputs, _ in workload.lengths) / peak
    for step in range(1, max(outputs for _, outputs in workload.lengths)):
        rows = sum(outputs > step for _, outputs in workload.lengths)
        bits = _layer_weights(spec, rows) * _BITS[width][0] + output * _BITS[width][1]
        seconds += max(2 * rows * (layers + output) / peak, bits / 8 / limits.bytes)
    pairs = sum(total * (total - 1) / 2 for total in map(sum, workload.lengths))
    attention = 4 * pairs * spec.query_heads * spec.head_dim * spec.layers
    return seconds + attention / limits.float_operations
