"""Loads a Program's weights into tensors of one type."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from tierline.model.program import Experts, Program, RopeStore, Weight, weights_of
from tierline.weights.source import ELEMENT_BYTES, WeightSource, not_finite

Stack: TypeAlias = tuple[Weight, ...]  # weights of one shape, which share a tensor


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def usual_dtype(program: Program, source: WeightSource) -> str:
    """That of most of the checkpoint's values."""
    counts: Counter[str] = Counter()
    for part in (part for weight in program.weights() for part in weight.parts):
        counts[source.dtype_of(part)] += part.rows * part.columns
    return counts.most_common(1)[0][0]


def _stacks(program: Program) -> Iterator[Stack]:
    for op in program.body + program.head:
        if isinstance(op, Experts):
            yield from (op.gate_up, op.down)
        elif isinstance(op, RopeStore) and op.query_norm and op.key_norm:
            yield op.query_norm, op.key_norm
        else:
            yield from ((weight,) for weight in weights_of(op))


def _inputs(weight: Weight) -> range:
    return range(weight.parts[0].columns) if weight.inputs is None else weight.inputs


def _shape(stack: Stack) -> tuple[int, int, int]:
    return len(stack), sum(part.rows for part in stack[0].parts), len(_inputs(stack[0]))


def weight_bytes(program: Program, dtype: str) -> int:
    return sum(math.prod(_shape(stack)) for stack in set(_stacks(program))) * ELEMENT_BYTES[dtype]


def load_weights(
    program: Program, source: WeightSource, dtype: str, place: torch.device
) -> dict[Stack, Tensor]:
    """All memory is taken before any reading, so a model that does not fit fails at once."""
    tensors = {
        stack: torch.empty(_shape(stack), dtype=torch_dtype(dtype), device=place)
        for stack in dict.fromkeys(_stacks(program))
    }
    for stack, tensor in tensors.items():
        for weight, target in zip(stack, tensor, strict=True):
            _fill(target, weight, source, dtype)
    return {s: tensor.squeeze(2) if s[0].is_vector else tensor for s, tensor in tensors.items()}


def _fill(target: Tensor, weight: Weight, source: WeightSource, dtype: str) -> None:
    inputs, row = _inputs(weight), 0
    for part in weight.parts:
        first, stored = row, dtype
        for chunk, stored in source.read(part):
            rows = torch.from_numpy(chunk).view(torch_dtype(stored)).view(-1, part.columns)
            target[row : row + len(rows)] = rows[:, inputs.start : inputs.stop].to(target.device)
            row += len(rows)
        if target[first:row].numel() and not all(map(math.isfinite, target[first:row].aminmax())):
            raise not_finite(part, stored, dtype)
