"""The tensors that a GGUF header lists, checked against the file."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tierline.errors import InputError, shown
from tierline.model.tensors import Slice
from tierline.weights.coding import coded_rows
from tierline.weights.gguf.blocks import CODED_TYPES, BlockType
from tierline.weights.gguf.header import Header, damaged
from tierline.weights.numbers import ELEMENT_BYTES, Bytes
from tierline.weights.source import Chunks, Quantization
from tierline.weights.tensor import StoredTensor, Tensor, unpacking_steps

_FLOAT_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}


@dataclass(frozen=True)
class _BlockTensor:
    stored: StoredTensor
    kind: BlockType

    @property
    def path(self) -> Path:
        return self.stored.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> Quantization:
        return Quantization(self.kind.name, self.kind.coding)

    def read(self, part: Slice) -> Chunks:
        name, values, size, coding, unpack = self.kind
        row_bytes = part.columns // values * size
        for rows in self.stored.read_rows(part.first_row, unpacking_steps(part), row_bytes):
            if coding and unpack:
                yield coded_rows(len(rows), *unpack(rows.reshape(-1, size))), coding
            else:
                yield _dequantized(rows, name), "float32"


def _dequantized(rows: Bytes, name: str) -> Bytes:
    import gguf

    with np.errstate(all="ignore"):  # whoever packs the weights checks that they are finite
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    return np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)


@cache
def _other_type(type_id: int) -> BlockType | None:
    """One that the gguf package can dequantise. That is slow to import, and seldom needed."""
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(type_id)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return BlockType(kind.name, values, size)


def tensors_of(header: Header) -> dict[str, Tensor]:
    path, tensors, end = header.path, dict[str, Tensor](), 0
    for name, (shape, type_id, offset) in sorted(header.entries.items(), key=lambda e: e[1].offset):
        if dtype := _FLOAT_TYPES.get(type_id):
            kind: BlockType | None = BlockType(dtype, 1, ELEMENT_BYTES[dtype])
        else:
            kind = CODED_TYPES.get(type_id) or _other_type(type_id)
        if kind is None:
            raise InputError(
                f"{path}: {shown(name)} has type {type_id}, which is unknown or not supported;"
                " use another quantisation of the model"
            )
        if 0 in shape or shape[-1] % kind.values:
            raise damaged(path, f"{shown(name)} of shape {list(shape)} cannot be {kind.name}")
        if offset < end:
            raise damaged(path, f"{shown(name)} overlaps the tensor before it")
        if (end := offset + math.prod(shape) // kind.values * kind.size) > header.file_bytes:
            raise damaged(path, f"it ends before {shown(name)} does")
        stored = StoredTensor(path, kind.name, shape, offset)
        tensors[name] = stored if dtype else _BlockTensor(stored, kind)
    return tensors
