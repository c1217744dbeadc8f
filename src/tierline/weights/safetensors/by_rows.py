"""Formats whose tensors have a row for each output: compressed-tensors, FP8, FP4 and ModelOpt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierline.model.tensors import Slice
from tierline.weights.bits import kept_bits, recentred, unpacked
from tierline.weights.coding import FP4_LEVELS, Coding, Plane, coded_rows, halved_powers
from tierline.weights.numbers import ELEMENT_BYTES, FLOAT_DTYPES, Bytes
from tierline.weights.safetensors.layer import Layer
from tierline.weights.source import Chunks, Quantization
from tierline.weights.tensor import StoredTensor, unpacking_steps

Rows: TypeAlias = NDArray[np.int64]
PlaneReader: TypeAlias = Callable[[Rows], NDArray[Any]]  # gives the values of consecutive rows


@dataclass(frozen=True)
class RowTensor:
    codes: StoredTensor
    shape: tuple[int, ...]
    dtype: Quantization
    stored_row_bytes: int
    unpack: Callable[[Bytes], Bytes]
    planes: Sequence[PlaneReader]

    @property
    def path(self) -> Path:
        return self.codes.path

    def read(self, part: Slice) -> Chunks:
        assert self.dtype.coding is not None
        planes = [read(np.arange(part.rows) + part.first_row) for read in self.planes]
        steps, done = unpacking_steps(part), 0
        for stored in self.codes.read_rows(part.first_row, steps, self.stored_row_bytes):
            held = (plane[done : done + len(stored)] for plane in planes)
            yield coded_rows(len(stored), self.unpack(stored), *held), self.dtype.coding
            done += len(stored)


class _Tiled:
    """A tensor with a value for each tile of a matrix, or of each of a stack of them."""

    def __init__(self, layer: Layer, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        stack, count = math.prod(shape[:-2]), math.prod(tensor.shape)
        across = tensor.shape[-1] if len(tensor.shape) == len(shape) else 1
        if count % (stack * across):
            raise layer.error(f"has {list(tensor.shape)} scales for {list(shape)} weights")
        self._tensor, self._rows, self._down = tensor, shape[-2], count // stack // across
        self._height, group = layer.tile(shape[-2:], (self._down, across))
        self._row_bytes = across * ELEMENT_BYTES.get(tensor.dtype, 1)
        self.plane = Plane("power" if tensor.dtype == "uint8" else tensor.dtype, group)

    def __call__(self, rows: Rows) -> Bytes:
        tiles = rows // self._rows * self._down + rows % self._rows // self._height
        first, count = int(tiles[0]), int(tiles[-1] - tiles[0]) + 1
        return next(self._tensor.read_rows(first, [count], self._row_bytes))[tiles - first]


def _packed_zero_points(tensor: StoredTensor, bits: int, rows: Rows) -> Bytes:
    """They are packed down the rows, and 32 rows fill whole words."""
    first, end = int(rows[0]) // 32 * bits, min(tensor.shape[0], (int(rows[-1]) // 32 + 1) * bits)
    words = next(tensor.read_rows(first, [end - first], 4 * tensor.shape[1])).view(np.uint32)
    skipped = int(rows[0]) % 32
    zeros = unpacked(np.ascontiguousarray(words.T).view(np.uint8), bits, skipped + len(rows))
    return zeros[:, skipped:].T - np.uint8(1 << bits - 1)


def _byte_zero_points(layer: Layer, name: str, shape: tuple[int, ...]) -> list[_Tiled]:
    tensor = layer.find(name, "int8")
    return [_Tiled(layer, tensor, shape)] if tensor else []


def packed_integers(layer: Layer) -> RowTensor:
    """compressed-tensors' `pack-quantized`."""
    stated = layer.require("weight_shape", "int32", "int64")
    layer.expect("weight_shape", stated, 2)
    shape = outputs, inputs = tuple(map(int, stated.values()))
    words = layer.codes.shape[-1]
    if not (0 < inputs <= 32 * words < 9 * inputs and layer.codes.shape == (outputs, words)):
        raise layer.error(f"cannot hold {list(shape)} weights in {list(layer.codes.shape)} words")
    bits, scales = (
        32 * words // inputs,
        _Tiled(layer, layer.require("weight_scale", *FLOAT_DTYPES), shape),
    )
    group, zeros = scales.plane.group, layer.tensors.get(f"{layer.prefix}weight_zero_point")
    planes: list[PlaneReader] = [scales]
    zero_points: Plane | None
    if zeros and zeros.dtype == "int32":
        zeros = layer.require("weight_zero_point", "int32")
        layer.expect("weight_zero_point", zeros, -(-outputs * bits // 32), -(-inputs // group))
        planes.append(partial(_packed_zero_points, zeros, bits))
        zero_points = Plane("int8", group)
    else:
        planes += (tiled := _byte_zero_points(layer, "weight_zero_point", shape))
        zero_points = tiled[0].plane if tiled else None
    order = layer.order("weight_g_idx", inputs, group)
    coding = Coding(kept_bits(bits), scales.plane, zero_points=zero_points, order=order)

    def unpack(stored: Bytes) -> Bytes:
        codes = recentred(unpacked(stored, bits, inputs), bits)
        return codes.take(np.frombuffer(order, np.int32), 1) if order else codes

    return RowTensor(
        layer.codes, shape, Quantization(f"W{bits}", coding), 4 * words, unpack, planes
    )


def whole_bytes(layer: Layer) -> RowTensor:
    """int8 or FP8. Despite its name, scale_inv multiplies too."""
    shape, is_float, dtypes = (
        layer.codes.shape,
        layer.codes.dtype == "fp8",
        (*FLOAT_DTYPES, "uint8"),
    )
    scales = _Tiled(
        layer, layer.find("scale_inv", *dtypes) or layer.require("scale", *dtypes), shape
    )
    zeros = [] if is_float else _byte_zero_points(layer, "zero_point", shape)
    coding = Coding(
        8, scales.plane, zero_points=zeros[0].plane if zeros else None, is_float=is_float
    )

    def read_scales(rows: Rows) -> Bytes:
        return scales(rows) - np.uint8(127 * (scales.plane.dtype == "power"))

    def unpack(stored: Bytes) -> Bytes:
        return stored if is_float else stored ^ np.uint8(128)

    quantization = Quantization("FP8" if is_float else "W8", coding)
    return RowTensor(layer.codes, shape, quantization, shape[-1], unpack, [read_scales, *zeros])


def fp4(layer: Layer, scales_name: str) -> RowTensor:
    """MXFP4 has powers of two for scales. NVFP4 has float8s, and one more for the whole tensor."""
    shape = *layer.codes.shape[:-1], 2 * layer.codes.shape[-1]
    scales = _Tiled(layer, layer.require(scales_name, "uint8", "fp8"), shape)
    coding = Coding(4, scales.plane, table=FP4_LEVELS)
    planes: list[PlaneReader] = [lambda rows: halved_powers(scales(rows))]
    if scales.plane.dtype == "fp8":
        divisor = layer.find("weight_global_scale", *FLOAT_DTYPES)
        overall = divisor or layer.require("weight_scale_2", *FLOAT_DTYPES)
        if math.prod(overall.shape) != 1 or not (value := float(overall.values()[0])) > 0:
            raise layer.error("should have one positive scale for the whole tensor")
        factor = (1 / value if divisor else value) / 2  # FP4_LEVELS are doubled
        coding = replace(coding, scale_factors=Plane("float32", shape[-1]))
        planes = [scales, lambda rows: np.full(len(rows), factor, np.float32)]
    quantization = Quantization("NVFP4" if coding.scale_factors else "MXFP4", coding)
    unpack = partial(unpacked, bits=4, count=shape[-1])
    return RowTensor(layer.codes, shape, quantization, shape[-1] // 2, unpack, planes)
