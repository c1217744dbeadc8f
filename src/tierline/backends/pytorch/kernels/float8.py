"""Converts to and from E4M3 by its bits, which works on GPUs that have no such type."""

import triton
import triton.language as tl

LARGEST = 448.0


@triton.jit
def widened(stored: tl.tensor) -> tl.tensor:
    """Bytes become float16, and any other type stays as it is."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        halves = (
            ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        )
        numbers = halves * 256.0
    else:
        numbers = stored
    return numbers


@triton.jit
def narrowed(values: tl.tensor) -> tl.tensor:
    """From float32 that is within range, to the nearest even code."""
    magnitudes = tl.abs(values)
    bits = magnitudes.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    # Floats next to 2^14 are as far apart as subnormal codes, so the addition rounds.
    subnormal = (magnitudes + 16384.0).to(tl.int32, bitcast=True) - (141 << 23)
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(magnitudes < 0.015625, subnormal, normal) | signs).to(tl.uint8)
