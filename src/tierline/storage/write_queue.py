"""Writes blocks to a store in the background, without ever making the engine wait for it."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tierline.storage.block_file import Image, Recency
from tierline.storage.disk import now
from tierline.storage.memory import BlockMemory, Bytes
from tierline.storage.store import BlockStore, Entry

SPILL_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 18
_LAST_WRITE_SECONDS = 0.2


@dataclass(slots=True)
class _Write:
    name: str
    recency: Recency
    block: int | None  # where the bytes are, until the engine takes that block back
    copy: Bytes | None = None  # where they are after that, if anywhere

    @property
    def has_bytes(self) -> bool:
        return self.block is not None or self.copy is not None


class WriteQueue:
    """A queued block is written from the first tier. It is copied only if it is evicted first."""

    def __init__(self, store: BlockStore, memory: BlockMemory) -> None:
        self._store, self._memory = store, memory
        self._changed = threading.Condition()
        self._writes: OrderedDict[str, _Write] = OrderedDict()  # the first ones may be in progress
        self._by_block: dict[int, _Write] = {}
        self._spare_copies = max(1, SPILL_BYTES // memory.block_bytes)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="tierline-writer", daemon=True)
        self._thread.start()

    def put(self, name: str, block: int, recency: Recency) -> None:
        with self._changed:
            if write := self._writes.get(name):
                write.recency = write.recency.or_higher(recency, now())
            elif len(self._writes) < _MAX_ENTRIES:
                write = self._writes[name] = _Write(name, recency, None)
            else:
                self._store.count(dropped_writes=not self._store.believes_stored(name))
                return
            if not write.has_bytes:
                write.block, self._by_block[block] = block, write
            self._changed.notify_all()

    def detach(self, block: int) -> None:
        """Call this before the block is written to."""
        with self._changed:
            if (write := self._by_block.pop(block, None)) is None:
                return
            write.block = None
            if self._spare_copies and not self._store.believes_stored(write.name):
                self._spare_copies -= 1
                write.copy = np.empty(self._memory.block_bytes, np.uint8)
                self._memory.read(block, write.copy)

    def has(self, name: str) -> bool:
        write = self._writes.get(name)
        return write is not None and write.has_bytes

    def read(self, name: str, into: Bytes) -> bool:
        """Gets a block that is still waiting here."""
        with self._changed:
            if (write := self._writes.get(name)) is None:
                return False
            if write.copy is not None:
                into[:] = write.copy
            elif write.block is not None:
                self._memory.read(write.block, into)
            return write.has_bytes

    def flush(self, patience: float, deadline: float = float("inf")) -> None:
        """Waits for an empty queue, the deadline, or `patience` seconds without progress."""
        with self._changed:
            while self._writes and not self._closed:
                left = min(patience, deadline - time.monotonic())
                if left <= 0 or not self._changed.wait(left):
                    return

    def close(self) -> None:
        """Drops what is still queued."""
        with self._changed:
            unwritten = sum(not self._store.believes_stored(name) for name in self._writes)
            self._store.count(dropped_writes=unwritten)
            self._closed = True
            self._writes.clear()
            self._by_block.clear()
            self._changed.notify_all()
        self._thread.join(_LAST_WRITE_SECONDS)

    def _serve(self) -> None:
        size = self._memory.block_bytes
        images = [Image(size) for _ in range(self._store.batch_blocks(size))]
        while True:
            with self._changed:
                self._changed.wait_for(self._has_news)
                if self._closed:
                    return
                writes = list(islice(self._writes.values(), len(images)))
                entries = [Entry(write.name, write.recency) for write in writes]
            done, unsaved = self._store.renew_all(entries), list[Entry]()
            for place, entry in enumerate(entries):
                if not done[place] and self.read(entry.name, images[len(unsaved)].payload):
                    done[place] = True
                    unsaved.append(entry)
            self._store.save_all(unsaved, images[: len(unsaved)])
            for write, entry, is_done in zip(writes, entries, done, strict=True):
                self._retire(write, entry.recency, is_done)

    def _has_news(self) -> bool:
        return self._closed or bool(self._writes)

    def _retire(self, write: _Write, written_as: Recency, done: bool) -> None:
        with self._changed:
            if self._closed or write.recency != written_as or (write.has_bytes and not done):
                return  # it was put again meanwhile
            del self._writes[write.name]
            if write.block is not None:
                del self._by_block[write.block]
            self._spare_copies += write.copy is not None
            self._store.count(dropped_writes=not done)
            self._changed.notify_all()
