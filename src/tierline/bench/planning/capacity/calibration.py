"""What a replica's work costs on one kind of machine, and the file that carries that to another."""

import math
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from tierline.config.resolve import Configuration, from_mapping, resolve
from tierline.errors import InputError, shown
from tierline.runtime import Model
from tierline.simulation.costs import Costs
from tierline.textfile import read_json_object

SCHEMA_VERSION = 1
_KIND = "calibration"
_MOST_CHARACTERS = 1 << 20
# Those that the costs, or the room on a GPU, depend on.
TIMED_SETTINGS = (
    "backend", "dtype", "quantization", "compute_precision", "num_threads", "kernel_target",
    "enforce_eager", "tensor_parallel_size", "context_parallel_size", "moe_expert_parallel_size",
    "moe_tensor_parallel_size", "kv_cache_config.dtype", "kv_cache_config.tokens_per_block",
    "gpu_memory_utilization", "kv_cache_config.free_gpu_memory_fraction",
)  # fmt: skip


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int  # of each rank
    memory_bytes: int  # that were free
    base_bytes: int  # of that, what a replica takes beside its cache
    gpu: str | None = None
    gpu_cache_bytes: int = 0  # on each


@dataclass(frozen=True)
class Calibration:
    model: str
    shape: dict[str, int]
    settings: dict[str, Any]
    machine: Machine
    costs: Costs

    def as_json(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "kind": _KIND, **asdict(self)}

    def applied_to(self, config: Configuration) -> Configuration:
        """With the settings that were timed. None of them may have been given otherwise."""
        given, defaults = config.given(), resolve([])
        for name, value in self.settings.items():
            if given.get(name, value) not in (value, "auto"):
                raise InputError(
                    f"{config.origin(name)}: {name} is {shown(given[name])}, but the calibration"
                    f" was made with {shown(value)}; leave it out, or calibrate again"
                )
        timed = {name: v for name, v in self.settings.items() if v != defaults.value(name)}
        return resolve([*from_mapping(given, "plan-capacity"), *from_mapping(timed, _KIND)])

    def check_model(self, model: Model) -> None:
        """By its shape, since it may have another path here."""
        if shape_of(model) != self.shape:
            raise InputError(f"the calibration is for another model, {shown(self.model, 200)}")


def shape_of(model: Model) -> dict[str, int]:
    spec = model.spec
    return {
        "layers": len(spec.layers),
        "hidden_size": spec.hidden_size,
        "vocab_size": spec.vocab_size,
    }


def _problems(calibration: Calibration) -> Iterator[str]:
    step, machine = calibration.costs.step, calibration.machine
    curves = step.tokens, step.samples
    seconds = [*astuple(step)[2:], *astuple(calibration.costs)[1:]]
    seconds += (point[1] for curve in curves for point in curve)
    if not all(math.isfinite(value) and 0 <= value < 1e6 for value in seconds):
        yield "a cost is negative or too large"
    for curve in curves:
        rises = all(a[0] < b[0] and a[1] <= b[1] for a, b in pairwise(curve))
        if not (len(curve) > 1 and curve[0][0] == 1 and rises):
            yield "a curve should have two or more rising points, from a count of 1"
    if min(machine.threads, machine.memory_bytes, machine.base_bytes) <= 0:
        yield "the machine has no threads or no memory"
    if unknown := calibration.settings.keys() - set(TIMED_SETTINGS):
        yield f"{shown(min(unknown))} is not a setting that is timed"


def read_calibration(path: Path) -> Calibration:
    values = read_json_object(path, _MOST_CHARACTERS)
    if values.get("kind") != _KIND:
        raise InputError(f"{path} is not a calibration; `tierline bench calibrate` writes one")
    if (version := values.get("schema_version")) != SCHEMA_VERSION:
        raise InputError(f"{path} has version {shown(version)}; upgrade Tierline to read it")
    try:
        calibration = msgspec.convert(values, Calibration, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None
    if problem := next(_problems(calibration), None):
        raise InputError(f"{path}: {problem}")
    return calibration
