"""Finds out whether a checkpoint's output layer is a copy of its embedding."""

import numpy as np

from tierline.model.tensors import Slice
from tierline.weights.numbers import values_of
from tierline.weights.rearranging import read_floats
from tierline.weights.source import WeightSource

_VALUES_AT_ONCE = 1 << 18


def hold_equal_values(source: WeightSource, first: Slice, second: Slice) -> bool:
    """For slices of one shape, in whatever types. Reads no further than the first difference."""
    step = max(1, _VALUES_AT_ONCE // first.columns)
    for start in range(0, first.rows, step):
        rows = range(start, min(start + step, first.rows))
        left, right = (_read(source, part.narrowed(rows)) for part in (first, second))
        if left != right and not np.array_equal(values_of(*left), values_of(*right)):
            return False
    return True


def _read(source: WeightSource, part: Slice) -> tuple[bytes, str]:
    chunks = [(chunk.tobytes(), dtype) for chunk, dtype in read_floats(source, part)]
    return b"".join(data for data, _ in chunks), chunks[0][1]
