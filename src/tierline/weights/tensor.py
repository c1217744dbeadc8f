"""A checkpoint's tensor, which is read a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tierline.errors import InputError
from tierline.model.tensors import Slice
from tierline.weights.numbers import ELEMENT_BYTES, Bytes, values_of
from tierline.weights.source import Chunks, Quantization, chunk_rows

_PANEL_ROWS = 16


class Tensor(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """In weights, however they are packed."""

    @property
    def dtype(self) -> str | Quantization: ...

    def read(self, part: Slice) -> Chunks:
        """As `WeightSource.read`."""


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            if file.peek(8).startswith(b"version "):
                raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def unpacking_steps(part: Slice) -> list[int]:
    """Codes are unpacked in several passes, so their chunks are small enough to stay in cache."""
    return chunk_rows(part, 8 * part.columns, _PANEL_ROWS)


@dataclass(frozen=True)
class StoredTensor:
    """A run of bytes in a file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, part: Slice) -> Chunks:
        size = part.columns * ELEMENT_BYTES[self.dtype]
        for rows in self.read_rows(part.first_row, chunk_rows(part, size), size):
            yield rows.reshape(-1), self.dtype

    def read_rows(self, first: int, counts: Sequence[int], size: int) -> Iterator[Bytes]:
        """So many rows of `size` bytes in turn, in two arrays that take turns."""
        buffers = [np.empty((rows, size), np.uint8) for rows in counts[:2]]
        with opened(self.path) as file:
            file.seek(self.offset + first * size)
            for index, rows in enumerate(counts):
                yield self._filled(file, buffers[index % 2][:rows])

    def read_columns(self, rows: int, size: int, kept: range) -> Bytes:
        """The `kept` bytes of each of the first rows, which have `size`."""
        if len(kept) == size:
            return next(self.read_rows(0, [rows], size))
        columns = np.empty((rows, len(kept)), np.uint8)
        with opened(self.path) as file:
            for index, row in enumerate(columns):
                file.seek(self.offset + index * size + kept.start)
                self._filled(file, row)
        return columns

    def values(self) -> NDArray[Any]:
        """All of a small tensor."""
        size = ELEMENT_BYTES.get(self.dtype) or np.dtype(self.dtype).itemsize
        data = next(self.read_rows(0, [1], math.prod(self.shape) * size))
        return values_of(data.tobytes(), self.dtype)

    def _filled(self, file: BufferedReader, array: Bytes) -> Bytes:
        if file.readinto(array.reshape(-1).data) != array.size:
            raise InputError(f"{self.path} shrank while it was read; download it again")
        return array
