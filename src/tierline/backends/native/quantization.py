"""Decides how many bits the weights and the cache keep, the same on every rank."""

from collections.abc import Iterator
from itertools import pairwise

from tierline.backends.native._kernels import LANES
from tierline.config.settings import Settings
from tierline.model.cached_operations import LatentAttention
from tierline.model.operations import Embed, Linear, Operation, Split
from tierline.model.program import Program
from tierline.model.tensors import Weight


def integer_dtype(settings: Settings) -> str | None:
    """The type to which the weights are rounded, or None if they stay floats."""
    return settings.rounding or ("int16" if settings.compute_precision == "half" else None)


def _may_attend_in_int16(settings: Settings, whole: Program) -> bool:
    """A latent is both key and value, and those need int16 codes of different sizes."""
    has_latents = any(isinstance(op, LatentAttention) for op in whole.body)
    return settings.compute_precision == "half" and not has_latents


def cache_dtype(settings: Settings, whole: Program) -> str:
    if (dtype := settings.kv_cache_config.dtype) != "auto":
        return dtype
    return "int16" if _may_attend_in_int16(settings, whole) else "float16"


def attends_in_int16(settings: Settings, whole: Program) -> bool:
    has_codes = cache_dtype(settings, whole) in ("int8", "int16")
    return has_codes and _may_attend_in_int16(settings, whole)


def with_sensitive_parts_apart(program: Program) -> Program:
    """Gives them a matrix of their own, where every matrix then starts at a whole panel."""

    def parted(op: Operation) -> Iterator[Operation]:
        if not (isinstance(op, Linear) and op.heads and op.sensitive):
            yield op
            return
        cuts = sorted({0, op.sensitive.start, op.sensitive.stop, len(op.weight.parts)})
        if any(segment.size % LANES for segment in op.heads.segments[: cuts[-2]]):
            yield op
            return
        yield from (op.of_parts(range(*ends)) for ends in pairwise(cuts))

    return program.with_each_operation(parted)


def quantized_dtypes(program: Program, quantization: str) -> dict[Weight, str]:
    """Routers and each head's own matrices stay whole. What loses most by 4 bits keeps 8."""
    dtypes = {weight: quantization for weight in program.weights() if not weight.is_vector}
    for op in program.body + program.head:
        match op:
            case Linear(split=Split.NONE):
                del dtypes[op.weight]
            case LatentAttention():
                for weight in op.key_up + op.value_up:
                    del dtypes[weight]
            case _ if quantization != "int4":
                pass
            case Linear(split=Split.VOCABULARY, weight=table) | Embed(table=table):
                dtypes[table] = "int8"
            case Linear() if op.sensitive:
                dtypes[op.weight] = "int8"
    return dtypes
