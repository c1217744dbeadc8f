"""The table of GGUF's types whose codes have a kernel, with how each packs a block of a row."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierline.weights.bits import unpacked
from tierline.weights.coding import FP4_LEVELS, Coding, Plane, halved_powers
from tierline.weights.numbers import Bytes

# From a row of bytes for each block: the codes and then the planes, each with a row for each block.
Unpack: TypeAlias = Callable[[Bytes], tuple[NDArray[Any], ...]]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF_32, _HALF_256 = Plane("float16", 32), Plane("float16", 256)
_BYTE_16, _BYTE_32 = Plane("int8", 16), Plane("int8", 32)


class BlockType(NamedTuple):
    name: str
    values: int
    size: int
    coding: Coding | None = None
    unpack: Unpack | None = None


def _field(blocks: Bytes, start: int, size: int) -> Bytes:
    """NumPy copies short runs much faster as single items."""
    items = blocks[:, start : start + size].view(f"V{size}")
    return np.ascontiguousarray(items).view(np.uint8)


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """A run of bytes holds that many values in its lowest bits, the next ones above, and so on."""
    values = np.empty((packed.size // run, 8 // bits), f"V{run}")
    words, mask = packed.reshape(-1).view(np.uint32), np.uint32(0x01010101 * ((1 << bits) - 1))
    for index in range(8 // bits):
        values[:, index] = (words >> np.uint32(index * bits) & mask).view(f"V{run}")
    return values.view(np.uint8).reshape(len(packed), -1)


def _joined(low: Bytes, high: Bytes) -> Bytes:
    return (low.view(np.uint32) | high.view(np.uint32) << np.uint32(4)).view(np.uint8)


def _halves(blocks: Bytes, start: int) -> Bytes:
    return _spread(_field(blocks, start, 16), 4, 16)


def _five_bits(blocks: Bytes, start: int) -> Bytes:
    fifths = np.unpackbits(_field(blocks, start, 4).reshape(-1), bitorder="little")
    return _joined(_halves(blocks, start + 4), fifths.reshape(-1, 32))


def _q8_0(blocks: Bytes) -> tuple[Bytes, ...]:
    return _field(blocks, 2, 32) ^ np.uint8(128), _field(blocks, 0, 2)


def _q4_0(blocks: Bytes) -> tuple[Bytes, ...]:
    return _halves(blocks, 2), _field(blocks, 0, 2)


def _q4_1(blocks: Bytes) -> tuple[Bytes, ...]:
    return _halves(blocks, 4), _field(blocks, 0, 2), _field(blocks, 2, 2)


def _q5_0(blocks: Bytes) -> tuple[Bytes, ...]:
    return _five_bits(blocks, 2), _field(blocks, 0, 2)


def _q5_1(blocks: Bytes) -> tuple[Bytes, ...]:
    return _five_bits(blocks, 4), _field(blocks, 0, 2), _field(blocks, 2, 2)


def _k_planes(blocks: Bytes) -> tuple[NDArray[Any], ...]:
    """Eight scales and eight minimums, of six bits each. A minimum is subtracted."""
    first, second, rest = (_field(blocks, start, 4).view(np.uint32) for start in (4, 8, 12))

    def eight(early: NDArray[np.uint32], late: NDArray[np.uint32]) -> NDArray[np.uint32]:
        return np.hstack([early & 0x3F3F3F3F, late & 0x0F0F0F0F | early >> 2 & 0x30303030])

    negated = _field(blocks, 2, 2).view(np.uint16) ^ np.uint16(0x8000)
    return eight(first, rest), _field(blocks, 0, 2), eight(second, rest >> np.uint32(4)), negated


def _q4_k(blocks: Bytes) -> tuple[NDArray[Any], ...]:
    return _spread(_field(blocks, 16, 128), 4, 32), *_k_planes(blocks)


def _q5_k(blocks: Bytes) -> tuple[NDArray[Any], ...]:
    low, high = _spread(_field(blocks, 48, 128), 4, 32), _spread(_field(blocks, 16, 32), 1, 32)
    return _joined(low, high), *_k_planes(blocks)


def _q6_k(blocks: Bytes) -> tuple[Bytes, ...]:
    low, high = _spread(_field(blocks, 0, 128), 4, 64), _spread(_field(blocks, 128, 64), 2, 32)
    return _joined(low, high), _field(blocks, 192, 16), _field(blocks, 208, 2)


def _iq4_xs(blocks: Bytes) -> tuple[Bytes, ...]:
    scales = unpacked(_field(blocks, 4, 4), 4, 8) | unpacked(_field(blocks, 2, 2), 2, 8) << 4
    return _spread(_field(blocks, 8, 128), 4, 16), scales - np.uint8(32), _field(blocks, 0, 2)


def _mxfp4(blocks: Bytes) -> tuple[Bytes, ...]:
    return _halves(blocks, 1), halved_powers(blocks[:, :1])


_K_PLANES = _BYTE_32, _HALF_256, _BYTE_32, _HALF_256
# By the number that a file gives the type.
CODED_TYPES = {
    2: BlockType("Q4_0", 32, 18, Coding(4, _HALF_32), _q4_0),
    3: BlockType("Q4_1", 32, 20, Coding(4, _HALF_32, offsets=_HALF_32), _q4_1),
    6: BlockType("Q5_0", 32, 22, Coding(5, _HALF_32), _q5_0),
    7: BlockType("Q5_1", 32, 24, Coding(5, _HALF_32, offsets=_HALF_32), _q5_1),
    8: BlockType("Q8_0", 32, 34, Coding(8, _HALF_32), _q8_0),
    12: BlockType("Q4_K", 256, 144, Coding(4, *_K_PLANES), _q4_k),
    13: BlockType("Q5_K", 256, 176, Coding(5, *_K_PLANES), _q5_k),
    14: BlockType("Q6_K", 256, 210, Coding(6, _BYTE_16, _HALF_256), _q6_k),
    20: BlockType("IQ4_NL", 32, 18, Coding(4, _HALF_32, table=_IQ4_LEVELS), _q4_0),
    23: BlockType("IQ4_XS", 256, 136, Coding(4, _BYTE_32, _HALF_256, table=_IQ4_LEVELS), _iq4_xs),
    39: BlockType("MXFP4", 32, 17, Coding(4, Plane("power", 32), table=FP4_LEVELS), _mxfp4),
}
