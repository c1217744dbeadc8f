"""Hashes every byte of the weights as it passes from a source to the backend."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from blake3 import blake3

from tierline.model.tensors import Slice
from tierline.weights.source import Chunks, Quantization, WeightSource, label_of

_HANDOVER_VALUES = 1 << 16  # fewer are hashed sooner than a thread wakes


class HashingSource:
    """What is hashed is what is loaded, even if a file changes meanwhile."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._hashers: dict[str, blake3] = {}
        self._hashing: dict[int, Future[blake3]] = {}  # by the thread that reads
        self._helpers = ThreadPoolExecutor(thread_name_prefix="tierline-hash")

    def dtype_of(self, part: Slice) -> str:
        return self._source.dtype_of(part)

    def quantization_of(self, part: Slice) -> Quantization | None:
        return self._source.quantization_of(part)

    def read(self, part: Slice) -> Chunks:
        hasher, label, reader = blake3(), "", threading.get_ident()
        for chunk, form in self._source.read(part):
            if part.rows * part.columns < _HANDOVER_VALUES:
                hasher.update(chunk.data)
            else:
                # A chunk is hashed while it is packed and while the next is read.
                if earlier := self._hashing.get(reader):
                    earlier.result()
                self._hashing[reader] = self._helpers.submit(hasher.update, chunk.data)
            label = label_of(form)
            yield chunk, form
        self._hashers[f"{part.name} {part.first_row} {part.rows} {part.columns} {label}\n"] = hasher

    def digest(self) -> bytes:
        """Of all that was read, in whatever order and from whatever files. Ends the reading."""
        for last in self._hashing.values():
            last.result()
        self._helpers.shutdown()
        parts = (label.encode() + self._hashers[label].digest() for label in sorted(self._hashers))
        return blake3(b"".join(parts)).digest()
