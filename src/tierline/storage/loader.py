"""Reads blocks into the first tier on background threads, while steps go on."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tierline.storage.memory import BlockMemory, Bytes

logger = logging.getLogger(__name__)

# Reads in flight. They mostly wait for the disk, so this does not follow the number of cores.
_THREADS = 4


@dataclass(slots=True)
class _Batch:
    done: Callable[[int], None]
    open: int
    leading: int  # how many blocks come before the first that failed


class Loader:
    def __init__(self, fetch: Callable[[str, Bytes], bool], memory: BlockMemory) -> None:
        self._fetch, self._memory = fetch, memory
        self._tasks: queue.SimpleQueue[tuple[_Batch, int, str, int] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        for _ in range(_THREADS):
            threading.Thread(target=self._serve, name="tierline-reader", daemon=True).start()

    def load(self, blocks: list[tuple[str, int]], done: Callable[[int], None]) -> None:
        """`done` hears how many leading blocks are good, once none of them is being touched.

        Blocks after a bad one are still read, so that one recomputation repairs them all.
        """
        batch = _Batch(done, len(blocks), len(blocks))
        for index, (name, block) in enumerate(blocks):
            self._tasks.put((batch, index, name, block))

    def close(self) -> None:
        self._closed = True
        for _ in range(_THREADS):
            self._tasks.put(None)

    def _serve(self) -> None:
        buffer = np.empty(self._memory.block_bytes, np.uint8)
        while (task := self._tasks.get()) and not self._closed:
            batch, index, name, block = task
            try:
                if good := self._fetch(name, buffer):
                    self._memory.write(block, buffer)
            except Exception:  # the request must hear of it, or it would wait for ever
                logger.exception("A block could not be loaded")
                good = False
            with self._lock:
                batch.open -= 1
                batch.leading = batch.leading if good else min(batch.leading, index)
                last = batch.open == 0
            if last:
                batch.done(batch.leading)
