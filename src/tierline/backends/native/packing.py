"""Loads a Program's weights into the panels that the kernels read."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

from tierline.backends.memory import reserve
from tierline.backends.native import _kernels
from tierline.backends.native.codings import Codings, coded_layout, finely_rounded
from tierline.backends.native.quantization import quantized_dtypes
from tierline.model.program import Program
from tierline.model.tensors import Weight
from tierline.weights.numbers import Bytes
from tierline.weights.rearranging import read_floats, read_rearranged
from tierline.weights.source import Form, WeightSource, not_finite, row_bytes

_CACHE_LINE = 64
_MOST_LOADERS = 16  # each holds two chunks, and more would only wait for memory or the disk


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class _Place:
    dtype: str  # or a coding's label
    outputs: int
    inputs: int
    offset: int
    coded: _kernels.CodedLayout | None = None

    @property
    def size(self) -> int:
        if self.coded:
            return self.coded.matrix_bytes(self.outputs)
        return _kernels.matrix_bytes(_kernels.Dtype[self.dtype], self.outputs, self.inputs)


class WeightLayout:
    """Where each weight goes in one region of memory. Known before anything is loaded."""

    def __init__(
        self,
        program: Program,
        source: WeightSource,
        codings: Codings,
        dtype: str,
        quantization: str | None,
    ) -> None:
        self.source = source
        self.places: dict[Weight, _Place] = {}
        self.expanded: list[Weight] = []  # quantised in the checkpoint, but not here
        self.size = 0
        bytes_by_dtype: Counter[str] = Counter()
        quantized = quantized_dtypes(program, quantization) if quantization else {}
        layout_of = cache(coded_layout)  # so that equal layers can share their rounded inputs
        fine = finely_rounded(program)
        for weight in program.weights():
            unit, inputs = _kernels.LANES if weight.gated else 1, weight.parts[0].columns
            outputs = sum(_round_up(part.rows, unit) for part in weight.parts)
            whole = self._dtype(weight, "auto" if quantization or weight.precise else dtype)
            if coding := codings.of(weight.parts[0]):
                coded = layout_of(coding, inputs, weight in fine)
                place = _Place(coding.label, outputs, inputs, self.size, coded)
            else:
                place = _Place(quantized.get(weight, whole), outputs, inputs, self.size)
                if any(map(source.quantization_of, weight.parts)):
                    self.expanded.append(weight)
            self.places[weight] = place
            self.size += _round_up(place.size, _CACHE_LINE)
            bytes_by_dtype[whole] += place.size
        # Reports name any quantisation apart, beside the type that it was made from.
        self.dtype = "int16" if quantization == "int16" else bytes_by_dtype.most_common(1)[0][0]

    def _dtype(self, weight: Weight, chosen: str) -> str:
        if weight.is_vector:
            return "float32"
        dtypes = {
            self.source.dtype_of(part) if chosen == "auto" else chosen for part in weight.parts
        }
        return dtypes.pop() if len(dtypes) == 1 else "float32"


class PackedWeights:
    def __init__(self, layout: WeightLayout, target: str, threads: int) -> None:
        self._layout, self._target = layout, target
        self._memory = reserve(layout.size, "the weights")
        with ThreadPoolExecutor(min(threads, _MOST_LOADERS), "tierline-load") as loaders:
            list(loaders.map(self._load, layout.places))

    def matrix(self, weight: Weight) -> _kernels.Matrix:
        """A vector is a matrix with one input."""
        place = self._layout.places[weight]
        if place.coded:
            return place.coded.matrix(self._bytes(place), place.outputs)
        dtype = _kernels.Dtype[place.dtype]
        return _kernels.Matrix(self._bytes(place), dtype, place.outputs, place.inputs)

    def _bytes(self, place: _Place) -> Bytes:
        return self._memory[place.offset : place.offset + place.size]

    def _load(self, weight: Weight) -> None:
        place, output = self._layout.places[weight], 0
        read = read_rearranged if place.coded else read_floats
        for index, part in enumerate(weight.parts):
            output, turns = (0, (len(weight.parts), index)) if weight.gated else (output, (1, 0))
            for chunk, form in read(self._layout.source, part):
                if not self._pack(chunk, form, place, output, *turns):
                    raise not_finite(part, form, place.dtype)
                output += chunk.size // row_bytes(form, place.inputs)

    def _pack(
        self, chunk: Bytes, form: Form, place: _Place, output: int, parts: int, part: int
    ) -> bool:
        if place.coded:
            return place.coded.pack_rows(chunk, self._bytes(place), output, parts, part)
        stored, kept = _kernels.Dtype[str(form)], _kernels.Dtype[place.dtype]
        matrix = self._bytes(place)
        return _kernels.pack_rows(
            self._target, chunk, stored, place.inputs, matrix, kept, output, parts, part
        )
