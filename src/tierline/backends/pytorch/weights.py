"""Loads a Program's weights into tensors."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from tierline.model.program import Program
from tierline.model.tensors import Weight
from tierline.weights.numbers import ELEMENT_BYTES
from tierline.weights.rearranging import read_floats
from tierline.weights.source import WeightSource, not_finite

Stack: TypeAlias = tuple[Weight, ...]  # weights of one shape, which share a tensor


def torch_dtype(name: str) -> torch.dtype:
    """fp8 is held as bytes, which the kernels convert, since older GPUs have no such type."""
    dtype: torch.dtype = torch.uint8 if name == "fp8" else getattr(torch, name)
    return dtype


def usual_dtype(program: Program, source: WeightSource) -> str:
    """That of most of the checkpoint's values."""
    counts: Counter[str] = Counter()
    for part in (part for weight in program.weights() for part in weight.parts):
        counts[source.dtype_of(part)] += part.rows * part.columns
    return counts.most_common(1)[0][0]


def _stacks(program: Program) -> Iterator[Stack]:
    """A field with one weight is a stack of one."""
    for value in (value for op in program.body + program.head for value in vars(op).values()):
        if isinstance(value, Weight):
            yield (value,)
        elif isinstance(value, tuple) and value and isinstance(value[0], Weight):
            yield value


def _dtype(stack: Stack, usual: str) -> str:
    return "float32" if stack[0].precise else usual


def _inputs(weight: Weight) -> range:
    return range(weight.parts[0].columns) if weight.inputs is None else weight.inputs


def _shape(stack: Stack) -> tuple[int, int, int]:
    return len(stack), sum(part.rows for part in stack[0].parts), len(_inputs(stack[0]))


def weight_bytes(program: Program, dtype: str, only_quantized: WeightSource | None = None) -> int:
    stacks = set(_stacks(program))
    if only_quantized:
        stacks = {stack for stack in stacks if only_quantized.quantization_of(stack[0].parts[0])}
    return sum(math.prod(_shape(stack)) * ELEMENT_BYTES[_dtype(stack, dtype)] for stack in stacks)


def load_weights(
    program: Program, source: WeightSource, dtype: str, place: torch.device
) -> dict[Stack, Tensor]:
    """All memory is taken before any reading, so a model that does not fit fails at once."""
    tensors = {
        stack: torch.empty(_shape(stack), dtype=torch_dtype(_dtype(stack, dtype)), device=place)
        for stack in dict.fromkeys(_stacks(program))
    }
    for stack, tensor in tensors.items():
        for weight, target in zip(stack, tensor, strict=True):
            read_into(target, weight, source, _dtype(stack, dtype))
    return {s: tensor.squeeze(2) if s[0].is_vector else tensor for s, tensor in tensors.items()}


def read_into(target: Tensor, weight: Weight, source: WeightSource, dtype: str) -> None:
    inputs, row = _inputs(weight), 0
    for part in weight.parts:
        first, stored = row, dtype
        for chunk, stored in read_floats(source, part):
            rows = torch.from_numpy(chunk).view(torch_dtype(stored)).view(-1, part.columns)
            target[row : row + len(rows)] = rows[:, inputs.start : inputs.stop].to(target.device)
            row += len(rows)
        if target[first:row].numel() and not all(map(math.isfinite, target[first:row].aminmax())):
            raise not_finite(part, stored, dtype)
