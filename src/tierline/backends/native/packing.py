"""Loads a Program's weights into the panels that the kernels read."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierline.backends.memory import reserve
from tierline.backends.native import _kernels
from tierline.model.program import Program, Weight
from tierline.weights.source import ELEMENT_BYTES, WeightSource, not_finite

_CACHE_LINE = 64


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class _Place:
    dtype: str
    outputs: int
    inputs: int
    offset: int

    @property
    def size(self) -> int:
        return _round_up(self.outputs, _kernels.LANES) * self.inputs * ELEMENT_BYTES[self.dtype]


class WeightLayout:
    """Where each weight goes in one region of memory. Known before anything is loaded."""

    def __init__(self, program: Program, source: WeightSource, dtype: str) -> None:
        self.source = source
        self.places: dict[Weight, _Place] = {}
        self.size = 0
        bytes_by_dtype: Counter[str] = Counter()
        for weight in program.weights():
            unit = _kernels.LANES if weight.gated else 1
            outputs = sum(_round_up(part.rows, unit) for part in weight.parts)
            place = _Place(self._dtype(weight, dtype), outputs, weight.parts[0].columns, self.size)
            self.places[weight] = place
            self.size += _round_up(place.size, _CACHE_LINE)
            bytes_by_dtype[place.dtype] += place.size
        self.dtype = bytes_by_dtype.most_common(1)[0][0]

    def _dtype(self, weight: Weight, chosen: str) -> str:
        if weight.is_vector:
            return "float32"
        dtypes = {
            self.source.dtype_of(part) if chosen == "auto" else chosen for part in weight.parts
        }
        return dtypes.pop() if len(dtypes) == 1 else "float32"


class PackedWeights:
    def __init__(self, layout: WeightLayout) -> None:
        self._layout = layout
        self._memory = reserve(layout.size, "the weights")
        for weight in layout.places:
            self._load(weight)

    def matrix(self, weight: Weight) -> _kernels.Matrix:
        place = self._layout.places[weight]
        dtype = _kernels.Dtype[place.dtype]
        return _kernels.Matrix(self._bytes(place), dtype, place.outputs, place.inputs)

    def bias(self, weight: Weight | None) -> NDArray[np.float32] | None:
        """In the order of its matrix's panels, and padded like them."""
        return self._bytes(self._layout.places[weight]).view(np.float32) if weight else None

    def norm(self, weight: Weight | None) -> NDArray[np.float32] | None:
        padded = self.bias(weight)
        return padded[: weight.parts[0].rows] if weight and padded is not None else None

    def _bytes(self, place: _Place) -> NDArray[np.uint8]:
        return self._memory[place.offset : place.offset + place.size]

    def _load(self, weight: Weight) -> None:
        place = self._layout.places[weight]
        output = 0
        for index, part in enumerate(weight.parts):
            if weight.gated:
                output = 0
            for chunk, dtype in self._layout.source.read(part):
                finite = _kernels.pack_rows(
                    chunk,
                    _kernels.Dtype[dtype],
                    place.inputs,
                    self._bytes(place),
                    _kernels.Dtype[place.dtype],
                    first_output=output,
                    part_count=len(weight.parts) if weight.gated else 1,
                    part=index if weight.gated else 0,
                )
                if not finite:
                    raise not_finite(part, dtype, place.dtype)
                output += chunk.size // (place.inputs * ELEMENT_BYTES[dtype])
