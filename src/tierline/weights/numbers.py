"""The types in which checkpoints and the cache store numbers, some of which NumPy lacks."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

FLOAT_DTYPES = "bfloat16", "float16", "float32"
# fp8 is E4M3, and a power is a signed byte n that stands for 2^n.
ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1, "power": 1, "int8": 1}


def values_of(data: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # the upper half of a float32
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype == "fp8":
        return _fp8_values()[np.frombuffer(data, np.uint8)]
    if dtype == "power":
        return np.ldexp(np.float32(1), np.frombuffer(data, np.int8))
    return np.frombuffer(data, dtype)


@cache
def _fp8_values() -> NDArray[np.float32]:
    magnitudes = (np.arange(128, dtype=np.uint16) << 7).view(np.float16).astype(np.float32) * 256
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes])
