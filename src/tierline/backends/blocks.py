"""What both backends make of the cache's layout, and of a Plan's block tables."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tierline.core.plan import Plan
from tierline.model.cache_layout import Placed, place
from tierline.model.program import Program
from tierline.weights.numbers import ELEMENT_BYTES

_CODE_BYTES = {"int8": 1, "int16": 2}
_SCALE_BYTES = 4


def placed(whole: Program, shard: Program, block_tokens: int, dtype: str) -> Placed:
    def vector_bytes(size: int) -> int:
        if dtype in _CODE_BYTES:
            return block_tokens * (size * _CODE_BYTES[dtype] + _SCALE_BYTES)
        return block_tokens * size * ELEMENT_BYTES[dtype]

    return place(whole, shard, vector_bytes)


def flat_tables(plan: Plan) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Every table's blocks end to end, and for each table where it starts and its first index."""
    tables, places, start = list[tuple[int, ...]](), list[int](), 0
    for span in plan.spans:
        tables += span.block_tables
        for table, first in zip(span.block_tables, span.first_blocks, strict=True):
            places += start, first
            start += len(table)
    blocks = np.fromiter(chain.from_iterable(tables), np.int32, start)
    return blocks, np.array(places, np.int32).reshape(-1, 2)
