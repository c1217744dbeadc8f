"""Large zeroed arrays that take memory only where they are written."""

import contextlib
import mmap
import time

import numpy as np
from numpy.typing import NDArray

from tierline.config.sizes import format_size
from tierline.errors import InputError


def reserve(size: int, purpose: str) -> NDArray[np.uint8]:
    if size == 0:
        return np.empty(0, np.uint8)
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise InputError(
            f"cannot reserve {format_size(size)} for {purpose}: {error.strerror}; raise"
            " `ulimit -v`, or lower the sizes in kv_cache_config"
        ) from None
    # Huge pages spare the TLB while weights stream past. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def first_write_seconds(size: int) -> float:
    """How long the system takes to give memory to so many reserved bytes."""
    array, started = reserve(size, "a calibration"), time.perf_counter()
    array[:: mmap.PAGESIZE] = 1
    return time.perf_counter() - started
