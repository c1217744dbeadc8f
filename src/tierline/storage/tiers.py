"""Carries out the scheduler's transfers."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

from tierline.core.transfers import Load, Save, Swap, Transfer
from tierline.storage.block_file import Recency, name_of
from tierline.storage.disk import DiskStore
from tierline.storage.folder import LOCK_TIMEOUT
from tierline.storage.loader import Loader
from tierline.storage.memory import BlockMemory, Bytes
from tierline.storage.store import BlockStore
from tierline.storage.write_queue import WriteQueue

S = TypeVar("S", bound=BlockStore)

_PATIENCE = LOCK_TIMEOUT + 5  # for one write
_HURRIED_SECONDS = 0.3


class StoreTier(Generic[S]):
    """One model's blocks in a store. `namespace` is the first part of their names."""

    def __init__(
        self, store: S, memory: BlockMemory, namespace: bytes, closing_seconds: float = 1e9
    ) -> None:
        self.store, self.namespace, self._closing_seconds = store, namespace, closing_seconds
        self.writes = WriteQueue(store, memory)
        self._loader = Loader(self._fetch, memory, store.batch_blocks(memory.block_bytes))

    def save(self, save: Save) -> None:
        name = name_of(self.namespace, save.key)
        self.writes.put(name, save.block, Recency(save.standing, save.stamp))

    def load(
        self, blocks: Sequence[tuple[bytes, int]], done: Callable[[int], None], seconds: float
    ) -> None:
        named = [(name_of(self.namespace, key), block) for key, block in blocks]
        self._loader.load(named, done, seconds)

    def flush(self) -> None:
        self.writes.flush(_PATIENCE)

    def close(self, hurry: bool) -> None:
        self._loader.close()
        seconds = _HURRIED_SECONDS if hurry else self._closing_seconds
        try:
            self.writes.flush(_PATIENCE, time.monotonic() + seconds)
        finally:
            self.writes.close()
            self.store.close()

    def _fetch(self, names: Sequence[str], buffer: Bytes) -> Iterator[Bytes | None]:
        yield from self.store.load_all(names, buffer)


class DiskTier(StoreTier[DiskStore]):
    """It is near enough to be asked within a step, so blocks that are still queued hit too."""

    def __init__(self, store: DiskStore, memory: BlockMemory, namespace: bytes) -> None:
        super().__init__(store, memory, namespace)
        self.blocks_at_start = store.blocks_at_start[namespace.hex()]
        self.others_at_start = store.blocks_at_start.total() - self.blocks_at_start

    def has(self, key: bytes) -> bool:
        name = name_of(self.namespace, key)
        return self.writes.has(name) or self.store.has(name)

    def _fetch(self, names: Sequence[str], buffer: Bytes) -> Iterator[Bytes | None]:
        for name in names:
            # In this order, a block that is written meanwhile is found in one or the other.
            yield buffer if self.writes.read(name, buffer) else next(super()._fetch([name], buffer))


class _Parts:
    """Joins the parts of a Load that different tiers carry out."""

    def __init__(self, count: int, blocks: int, done: Callable[[int], None]) -> None:
        self._open, self._leading, self._done = count, blocks, done
        self._lock = threading.Lock()

    def arrived(self, places: Sequence[int], good: int) -> None:
        with self._lock:
            self._leading = min([self._leading, *places[good : good + 1]])
            self._open -= 1
            if not self._open:
                self._done(self._leading)


class LowerTiers:
    def __init__(
        self, memory: BlockMemory, disk: DiskTier | None, remote: StoreTier[BlockStore] | None
    ) -> None:
        self._memory, self._disk, self._remote = memory, disk, remote
        self._tiers = [tier for tier in (disk, remote) if tier]

    def apply(self, transfers: Sequence[Transfer], loaded: Callable[[int, int], None]) -> None:
        """`loaded` gets a request's id and its count of good blocks, on another thread."""
        swaps: list[Swap] = []
        for transfer in transfers:
            if isinstance(transfer, Swap):
                for tier in self._tiers:
                    tier.writes.detach(transfer.block)
                swaps.append(transfer)
                continue
            self._memory.swap(swaps)
            swaps = []
            if isinstance(transfer, Save):
                for tier in self._tiers:
                    tier.save(transfer)
            else:
                self._load(transfer, partial(loaded, transfer.request_id))
        self._memory.swap(swaps)

    def _load(self, load: Load, done: Callable[[int], None]) -> None:
        near = sorted(set(range(len(load.keys))).difference(load.remote))
        shares = (self._disk, near, 0.0), (self._remote, load.remote, load.seconds)
        parts = _Parts(bool(near) + bool(load.remote), len(load.keys), done)
        for tier, places, seconds in shares:
            if tier and places:
                blocks = [(load.keys[place], load.blocks[place]) for place in places]
                tier.load(blocks, partial(parts.arrived, places), seconds)
