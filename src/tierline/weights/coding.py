"""The one form into which every quantised format is read, without changing any weight."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from tierline.weights.numbers import ELEMENT_BYTES, Bytes, values_of

# The values of E2M1, doubled so that they are integers.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Plane(NamedTuple):
    """A value for each row and each `group` of columns. The last group may be shorter."""

    dtype: str
    group: int


@dataclass(frozen=True)
class Coding:
    """weight = scale * scale factor * (level - zero point) + offset * offset factor

    A code's level is its entry in `table`, or its value as a float8. Otherwise it is the code
    itself if there are offsets, and the code less 2^(bits - 1) if there are none.

    A row is a byte for each code, and then its values of each plane in turn.
    """

    bits: int
    scales: Plane
    scale_factors: Plane | None = None
    offsets: Plane | None = None
    offset_factors: Plane | None = None
    zero_points: Plane | None = None
    table: tuple[int, ...] = ()
    is_float: bool = False
    order: bytes = b""  # as int32, the input that each column multiplies, unless that is its own

    @property
    def planes(self) -> tuple[Plane | None, ...]:
        return self.scales, self.scale_factors, self.offsets, self.offset_factors, self.zero_points

    @cached_property
    def label(self) -> str:
        """It is part of stored blocks' identities, so it must never change."""
        planes = ("-" if plane is None else f"{plane.dtype}/{plane.group}" for plane in self.planes)
        order = blake3(self.order).hexdigest() if self.order else "-"
        kind = "float" if self.is_float else ",".join(map(str, self.table)) or "int"
        return " ".join((f"{self.bits}-bit", kind, *planes, order))

    def row_bytes(self, columns: int) -> int:
        return columns + sum(_plane_bytes(plane, columns) for plane in self.planes if plane)

    def dequantize(self, chunk: Bytes, columns: int) -> NDArray[np.float32]:
        rows, start = chunk.reshape(-1, self.row_bytes(columns)), columns
        spread: list[Any] = [1, 1, 0, 1, 0]
        for index, plane in enumerate(self.planes):
            if plane:
                stored = rows[:, start : (start := start + _plane_bytes(plane, columns))]
                values = values_of(stored.tobytes(), plane.dtype).reshape(len(rows), -1)
                spread[index] = values.astype(np.float32).repeat(plane.group, 1)[:, :columns]
        scales, scale_factors, offsets, offset_factors, zero_points = spread
        with np.errstate(all="ignore"):  # whoever packs the weights checks that they are finite
            weights = scales * scale_factors * (self._levels()[rows[:, :columns]] - zero_points)
            if self.offsets:
                weights += offsets * offset_factors
        if self.order:
            weights = weights[:, np.argsort(np.frombuffer(self.order, np.int32))]
        return np.ascontiguousarray(weights, np.float32)

    def _levels(self) -> NDArray[np.float32]:
        if self.is_float:
            return values_of(bytes(range(256)), "fp8").astype(np.float32)
        middle = 0 if self.offsets else 1 << (self.bits - 1)
        return np.array(self.table or range(-middle, (1 << self.bits) - middle), np.float32)


def _plane_bytes(plane: Plane, columns: int) -> int:
    return -(-columns // plane.group) * ELEMENT_BYTES[plane.dtype]


def coded_rows(rows: int, *parts: NDArray[Any]) -> Bytes:
    """From the codes of so many rows, and then their planes, each in any shape."""
    flat = (np.ascontiguousarray(part).reshape(rows, -1).view(np.uint8) for part in parts)
    return np.concatenate(list(flat), axis=1).reshape(-1)


def halved_powers(exponents: Bytes) -> Bytes:
    """E8M0 scales as the `power` type. They are halved, since FP4_LEVELS are doubled."""
    return exponents ^ np.uint8(128)
