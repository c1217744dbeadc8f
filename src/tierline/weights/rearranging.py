"""Reads a Slice that transposes, picks or offsets what a checkpoint stores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tierline.model.tensors import Slice
from tierline.weights.numbers import ELEMENT_BYTES, Bytes, values_of
from tierline.weights.source import Chunks, WeightSource, row_bytes

Floats: TypeAlias = Iterator[tuple[Bytes, str]]


def read_rearranged(source: WeightSource, part: Slice) -> Chunks:
    """As `WeightSource.read`, which takes only rows as they are stored.

    Codes stay codes, unless they are transposed or offset.
    """
    if not part.rows:
        return
    if part.added:
        for chunk, dtype in read_floats(source, replace(part, added=0.0)):
            values = values_of(chunk.tobytes(), dtype).astype(np.float32) + np.float32(part.added)
            yield values.view(np.uint8), "float32"
    elif part.runs:
        yield from _runs(source, part)
    elif part.transposed is not None:
        yield _transposed(source, part, part.transposed)
    else:
        yield from source.read(part)


def read_floats(source: WeightSource, part: Slice) -> Floats:
    for chunk, form in read_rearranged(source, part):
        if isinstance(form, str):
            yield chunk, form
        else:
            yield form.dequantize(chunk, part.columns).reshape(-1).view(np.uint8), "float32"


def _runs(source: WeightSource, part: Slice) -> Chunks:
    assert part.runs is not None
    start, length, stride = part.runs
    turn, within = np.divmod(np.arange(part.first_row, part.first_row + part.rows), length)
    wanted = start + turn * stride + within
    first = int(wanted[0])
    around = replace(part, first_row=first, rows=int(wanted[-1]) + 1 - first, runs=None)
    for chunk, form in read_rearranged(source, around):
        rows = chunk.reshape(-1, row_bytes(form, part.columns))
        if len(kept := wanted[(wanted >= first) & (wanted < first + len(rows))]):
            yield rows[kept - first].reshape(-1), form
        first += len(rows)


def _transposed(source: WeightSource, part: Slice, stored: range) -> tuple[Bytes, str]:
    whole, strips = replace(part, first_row=stored.start, rows=len(stored), transposed=None), []
    for chunk, dtype in read_floats(source, whole):
        matrix = chunk.view(f"u{ELEMENT_BYTES[dtype]}").reshape(-1, whole.columns)
        strips.append(matrix[:, part.first_row :][:, : part.rows].T.copy())
    return np.concatenate(strips, axis=1).reshape(-1).view(np.uint8), dtype
