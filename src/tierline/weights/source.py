"""Where a backend gets the values of a Program's weights."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeAlias

from tierline.errors import InputError
from tierline.model.tensors import Slice
from tierline.weights.coding import Coding
from tierline.weights.numbers import ELEMENT_BYTES, FLOAT_DTYPES, Bytes

CHUNK_BYTES = 4 << 20

Form: TypeAlias = str | Coding  # a floating-point type, or codes
Chunks: TypeAlias = Iterator[tuple[Bytes, Form]]


class Quantization(NamedTuple):
    """How a checkpoint has quantised a tensor."""

    name: str
    coding: Coding | None  # None if it is read as floats


class WeightSource(Protocol):
    def dtype_of(self, part: Slice) -> str:
        """The type that it is kept in as floats, unless the `dtype` setting says otherwise."""

    def quantization_of(self, part: Slice) -> Quantization | None: ...

    def read(self, part: Slice) -> Chunks:
        """The slice's bytes with their form, a few whole rows at a time.

        A chunk is valid until the one after the next is asked for. Several threads may read.
        """


def row_bytes(form: Form, columns: int) -> int:
    return columns * ELEMENT_BYTES[form] if isinstance(form, str) else form.row_bytes(columns)


def label_of(form: Form) -> str:
    return form if isinstance(form, str) else form.label


def chunk_rows(part: Slice, bytes_each: int, unit: int = 1) -> list[int]:
    """How many rows each chunk of the slice has. All but the last have a multiple of `unit`."""
    step = max(1, CHUNK_BYTES // bytes_each // unit) * unit
    return [min(step, part.rows - done) for done in range(0, part.rows, step)]


def not_finite(part: Slice, stored: Form, kept: str) -> InputError:
    if isinstance(stored, Coding):
        return InputError(f"{part.name} holds a NaN or an infinity; the checkpoint is damaged")
    if kept not in FLOAT_DTYPES:
        return InputError(
            f"{part.name} holds a NaN, an infinity or a value too large for {kept}; the checkpoint"
            " is probably damaged"
        )
    cure = "set dtype to auto" if kept == "float16" != stored else "the checkpoint is damaged"
    return InputError(f"{part.name} holds a NaN or an infinity in {kept}; {cure}")
