"""Reads blocks into the first tier on background threads, while steps go on."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tierline.storage.memory import BlockMemory, Bytes

logger = logging.getLogger(__name__)

# Reads in flight. They mostly wait for the store, so this does not follow the number of cores.
_THREADS = 4

Fetch = Callable[[Sequence[str], Bytes], Iterator[Bytes | None]]


class _Load:
    def __init__(
        self, blocks: Sequence[tuple[str, int]], done: Callable[[int], None], seconds: float
    ) -> None:
        self.blocks, self.is_over = blocks, False
        self._done, self._good, self._open = done, [False] * len(blocks), len(blocks)
        self._changed, self._writing = threading.Condition(), 0
        self._timer = threading.Timer(seconds, self._end) if seconds else None
        if self._timer:
            self._timer.daemon = True
            self._timer.start()

    def take(self, index: int, data: Bytes | None, memory: BlockMemory) -> None:
        with self._changed:
            if self.is_over:
                return
            self._writing += 1
        try:
            if data is not None:
                memory.write(self.blocks[index][1], data)
                self._good[index] = True
        finally:
            with self._changed:
                self._writing, self._open = self._writing - 1, self._open - 1
                self._changed.notify_all()
            if not self._open:
                self._end()

    def _end(self) -> None:
        with self._changed:
            if self.is_over:
                return
            self.is_over = True
            self._changed.wait_for(lambda: not self._writing)
        if self._timer:
            self._timer.cancel()
        self._done([*self._good, False].index(False))


class Loader:
    def __init__(self, fetch: Fetch, memory: BlockMemory, batch_blocks: int) -> None:
        self._fetch, self._memory, self._batch_blocks = fetch, memory, batch_blocks
        self._tasks: queue.SimpleQueue[tuple[_Load, range] | None] = queue.SimpleQueue()
        self._closed = False
        for _ in range(_THREADS):
            threading.Thread(target=self._serve, name="tierline-reader", daemon=True).start()

    def load(
        self, blocks: Sequence[tuple[str, int]], done: Callable[[int], None], seconds: float = 0
    ) -> None:
        """`done` hears how many leading blocks are good, once none of them is being touched.

        That is after `seconds` at the latest, unless it is 0. Blocks after a bad one are still
        read, so that one recomputation repairs them all.
        """
        load, indices = _Load(blocks, done, seconds), range(len(blocks))
        for start in indices[:: self._batch_blocks]:
            self._tasks.put((load, indices[start : start + self._batch_blocks]))

    def close(self) -> None:
        self._closed = True
        for _ in range(_THREADS):
            self._tasks.put(None)

    def _serve(self) -> None:
        buffer = np.empty(self._memory.block_bytes, np.uint8)
        while (task := self._tasks.get()) and not self._closed:
            load, indices = task
            if load.is_over:
                continue
            fetched = self._fetch([load.blocks[index][0] for index in indices], buffer)
            for index in indices:
                try:
                    data = next(fetched, None)
                except Exception:  # the request must hear of it, or it would wait for ever
                    logger.exception("A block could not be loaded")
                    data = None
                try:
                    load.take(index, data, self._memory)
                except Exception:
                    logger.exception("A block could not be put in the first tier")
