"""Tensors that are read through another one, to undo what the converter did to it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierline.model.tensors import Slice
from tierline.weights.numbers import values_of
from tierline.weights.source import Chunks, Quantization, chunk_rows, row_bytes
from tierline.weights.tensor import Tensor

Indices: TypeAlias = NDArray[np.int64]

_MOST_SKIPPED = 512  # rows that are read only because they lie between wanted ones


@dataclass(frozen=True, eq=False)
class _View:
    base: Tensor
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        return self.base.path

    @property
    def dtype(self) -> str | Quantization:
        return self.base.dtype


@dataclass(frozen=True, eq=False)
class Reshaped(_View):
    def read(self, part: Slice) -> Chunks:
        return self.base.read(part)


@dataclass(frozen=True, eq=False)
class PickedRows(_View):
    rows: Indices  # of the base, as a Slice of this tensor counts them

    def read(self, part: Slice) -> Chunks:
        wanted = self.rows[part.first_row :][: part.rows]
        jumps = np.flatnonzero(np.abs(np.diff(wanted)) > _MOST_SKIPPED) + 1
        steps = np.cumsum(chunk_rows(part, part.columns, _MOST_SKIPPED))[:-1]
        for batch in np.split(wanted, np.union1d(jumps, steps).astype(np.int64)):
            first = int(batch.min())
            around = replace(part, first_row=first, rows=int(batch.max()) + 1 - first)
            chunks = [(chunk.copy(), form) for chunk, form in self.base.read(around)]
            rows = np.concatenate([chunk for chunk, _ in chunks]).reshape(around.rows, -1)
            yield rows[batch - first].reshape(-1), chunks[0][1]


@dataclass(frozen=True, eq=False)
class PickedColumns(_View):
    """Codes stay where they are, since moving them would cut their blocks."""

    columns: Indices

    @property
    def dtype(self) -> str | Quantization:
        if isinstance(dtype := self.base.dtype, str) or dtype.coding is None:
            return dtype
        order = np.argsort(self.columns).astype(np.int32).tobytes()
        return dtype._replace(coding=replace(dtype.coding, order=order))

    def read(self, part: Slice) -> Chunks:
        coding = None if isinstance(dtype := self.dtype, str) else dtype.coding
        for chunk, form in self.base.read(part):
            if coding:
                yield chunk, coding
            else:
                rows = chunk.view(f"u{row_bytes(form, 1)}").reshape(-1, part.columns)
                yield rows.take(self.columns, 1).reshape(-1).view(np.uint8), form


@dataclass(frozen=True, eq=False)
class LogOfNegated(_View):
    """Of a vector. It goes through float64, so that every C library rounds it alike."""

    def read(self, part: Slice) -> Chunks:
        for chunk, dtype in self.base.read(part):
            assert isinstance(dtype, str)
            with np.errstate(all="ignore"):
                logs = np.log(-values_of(chunk.tobytes(), dtype).astype(np.float64))
            yield logs.astype(np.float32).view(np.uint8), "float32"
