"""What a tier below the memory needs of the place where it keeps its blocks."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tierline.storage.block_file import Image, Recency
from tierline.storage.memory import Bytes

logger = logging.getLogger(__name__)


@dataclass
class StoreCounters:
    errors: int = 0
    evictions: int = 0
    dropped_writes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0


class Entry(NamedTuple):
    name: str
    recency: Recency


class BlockStore(ABC):
    """Blocks by name. Any call but `believes_stored` may take time, so the engine makes no other.

    A fault is counted and never raised. One thread renews and saves; any thread may look and load.
    """

    label: ClassVar[str]
    batch_bytes: ClassVar[int] = 0  # how much it likes to be given at once; at least one block

    def __init__(self) -> None:
        self.counters = StoreCounters()
        self._counting = threading.Lock()
        self._warned: set[str] = set()

    @abstractmethod
    def believes_stored(self, name: str) -> bool:
        """From memory alone."""

    @abstractmethod
    def look_up(self, names: Sequence[str]) -> list[bool]:
        """For each, whether a load is worth trying."""

    @abstractmethod
    def load_all(self, names: Sequence[str], buffer: Bytes) -> Iterator[Bytes | None]:
        """Each block once it is checked, or None. It lasts until the next, and may be `buffer`."""

    @abstractmethod
    def renew_all(self, entries: Sequence[Entry]) -> list[bool]:
        """Marks stored blocks as used. False for one that has to be saved instead."""

    @abstractmethod
    def save_all(self, entries: Sequence[Entry], images: Sequence[Image]) -> None:
        """Returns once each is acknowledged, or counted as dropped."""

    @abstractmethod
    def close(self) -> None: ...

    def batch_blocks(self, block_bytes: int) -> int:
        return min(max(1, self.batch_bytes // block_bytes), 256)

    def count(self, **amounts: int) -> None:
        with self._counting:
            for name, amount in amounts.items():
                setattr(self.counters, name, getattr(self.counters, name) + amount)

    def fault(self, action: str, error: Exception, times: int = 1) -> None:
        """Counts it, and warns of the first of each kind."""
        self.count(errors=times)
        message = f"cannot {action} ({getattr(error, 'strerror', None) or error})"
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("The %s tier %s, which costs only a recomputation", self.label, message)
