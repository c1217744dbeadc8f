"""Unpacks integers that lie end to end, from the lowest bit up."""

import numpy as np

from tierline.weights.numbers import Bytes


def unpacked(packed: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` of each row, with a byte each."""
    if bits == 8:
        return packed[..., :count]
    if bits == 4:
        wide = packed.astype("<u2", order="C")
        wide |= wide << 4
        wide &= 0x0F0F
        return wide.view(np.uint8)[..., :count]
    each = np.unpackbits(packed, -1, count * bits, "little").reshape(*packed.shape[:-1], -1, bits)
    return np.packbits(each, -1, "little")[..., 0]


def kept_bits(bits: int) -> int:
    """The narrowest codes that hold these, of those that have a kernel."""
    return next(width for width in (4, 5, 6, 8) if width >= bits)


def recentred(codes: Bytes, bits: int) -> Bytes:
    """Moves the middle of their range to that of `kept_bits`."""
    shift = (1 << kept_bits(bits) - 1) - (1 << bits - 1)
    return codes + np.uint8(shift) if shift else codes
