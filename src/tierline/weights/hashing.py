"""Hashes every byte of the weights as it passes from a source to the backend."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from tierline.model.program import Slice
from tierline.weights.source import WeightSource

_HANDOVER_BYTES = 256 << 10  # a smaller chunk is hashed sooner than a thread wakes


class HashingSource:
    """What is hashed is what is loaded, even if a file changes meanwhile."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._digests: dict[str, bytes] = {}
        self._helper = ThreadPoolExecutor(1, "tierline-hash")

    def dtype_of(self, part: Slice) -> str:
        return self._source.dtype_of(part)

    def read(self, part: Slice) -> Iterator[tuple[NDArray[np.uint8], str]]:
        hasher, dtype = blake3(), ""
        for chunk, dtype in self._source.read(part):
            if chunk.size < _HANDOVER_BYTES:
                hasher.update(chunk.data)
                yield chunk, dtype
            else:
                hashing = self._helper.submit(hasher.update, chunk.data)
                yield chunk, dtype
                hashing.result()
        label = f"{part.name} {part.first_row} {part.rows} {part.columns} {dtype}\n"
        self._digests[label] = hasher.digest()

    def digest(self) -> bytes:
        """Of all that was read, in whatever order and from whatever files. Ends the reading."""
        self._helper.shutdown()
        pairs = sorted(self._digests.items())
        return blake3(b"".join(label.encode() + digest for label, digest in pairs)).digest()
