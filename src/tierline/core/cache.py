"""Decides which tier each block is in, and lists the transfers that put it there."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Protocol

from tierline.core.counters import Counters
from tierline.core.eviction import Entry
from tierline.core.host_pool import HostPool
from tierline.core.pool import BlockPool
from tierline.core.retention import Standing
from tierline.core.transfers import Load, LookUp, Save, Swap, Transfer


class Remote(Protocol):
    """What is known of the remote tier without waiting."""

    def is_worth_asking(self, tokens: int) -> bool:
        """Whether a look-up that could save these tokens is worth its wait."""

    def is_quicker(self, blocks: int, tokens: int) -> bool:
        """Whether loading these blocks beats computing the tokens that they stand for."""


@dataclass(frozen=True)
class Tiers:
    block_tokens: int
    primary_blocks: int
    host_blocks: int = 0
    on_disk: Callable[[bytes], bool] | None = None  # a guess, since the load may still fail
    offload_priority: int = 0  # the lowest that goes below the first tier
    remote: Remote | None = None

    @property
    def has_store(self) -> bool:
        return bool(self.on_disk or self.remote)


class Cache:
    """Knows blocks by their keys, and nothing of requests or groups."""

    def __init__(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self.pool = BlockPool(tiers.primary_blocks)
        self.host = HostPool(tiers.host_blocks)
        self.counters = Counters()
        self.now = 0  # microseconds since the epoch, set by the owner
        self.look_ups: list[LookUp] = []  # which the owner takes
        self._transfers: list[Transfer] = []

    def take_transfers(self) -> list[Transfer]:
        transfers, self._transfers = self._transfers, []
        return transfers

    def queue(self, transfer: Save | Load) -> None:
        self._transfers.append(transfer)

    def forget(self) -> None:
        """Empties the tiers in memory of all that no request holds."""
        self.pool.forget()
        self.host.forget()

    def in_memory(self, key: bytes) -> bool:
        return key in self.pool or key in self.host

    def hold(self, keys: list[bytes]) -> tuple[dict[bytes, int], Set[bytes]]:
        """A held block for each of these keys in memory, and which came from the host tier."""
        # Every one is secured before any block is allocated, which could evict it.
        blocks = {key: self.pool.hold(key) for key in keys if key in self.pool}
        taken = {key: self.host.take(key) for key in keys if key not in blocks}
        for key, (slot, entry) in taken.items():
            blocks[key] = self._restore(slot, entry)
        return blocks, taken.keys()

    def allocate(self, restore_from: int | None = None) -> int:
        """A block to write to. One must be available; what it held may go to the host tier."""
        block, evicted = self.pool.allocate(self.now)
        self.counters.allocated_blocks += 1
        self.counters.primary_evictions += evicted is not None
        save_to = None
        if evicted and self.tiers.host_blocks and self.may_offload(evicted.standing):
            self.counters.host_evictions += self.host.full
            save_to = self.host.admit(evicted, self.now)
            self.counters.offloaded += save_to is not None
        if self.tiers.host_blocks or self.tiers.has_store:
            self._transfers.append(Swap(block, save_to, restore_from))
        return block

    def publish(self, block: int, key: bytes, parent: bytes | None) -> None:
        """Makes a held, committed block findable. It replaces any copy in the host tier."""
        standing = self._drop_from_host(key).standing if key in self.host else None
        self.pool.publish(block, key, parent, standing)

    def withdraw(self, key: bytes) -> None:
        """Makes a block unfindable, if it is still in memory."""
        if key in self.pool:
            self.pool.withdraw(key)
        elif key in self.host:
            self._drop_from_host(key)

    def may_offload(self, standing: Standing) -> bool:
        """Whether a block may go below the first tier. A refusal is counted."""
        allowed = standing.priority >= self.tiers.offload_priority
        self.counters.below_threshold += not allowed
        return allowed

    def _drop_from_host(self, key: bytes) -> Entry:
        slot, entry = self.host.take(key)
        self.host.free(slot)
        return entry

    def _restore(self, slot: int, entry: Entry) -> int:
        self.host.free(slot)  # for the block that makes way, if one has to
        block = self.allocate(restore_from=slot)
        self.pool.publish(block, entry.key, entry.parent, entry.standing)
        self.counters.restored += 1
        return block
