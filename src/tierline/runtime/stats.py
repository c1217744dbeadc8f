"""What the engine and each tier of its KV cache hold, and have done."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import astuple
from typing import NamedTuple

from tierline.core.counters import Counters
from tierline.runtime.loading import Parts
from tierline.runtime.workers.messages import Status
from tierline.storage.store import StoreCounters


class TierStats(NamedTuple):
    """A tier that is off has no blocks."""

    blocks: int
    used_blocks: int  # held by requests, or cached
    hit_tokens: int
    evictions: int
    bytes_read: int  # on all workers
    bytes_written: int
    errors: int = 0
    dropped_writes: int = 0


class PeakMemory(NamedTuple):
    host_bytes: int
    gpu_bytes: int


class Stats(NamedTuple):
    """Plain numbers, cheap enough to take at every step. A request here is one choice."""

    running: int
    waiting: int
    held_blocks: int  # of the first tier, by requests
    committed_blocks: int  # of the first tier, that take memory
    counters: Counters
    primary: TierStats
    host: TierStats
    disk: TierStats
    remote: TierStats  # its sizes and evictions are those of the whole store
    peaks: list[PeakMemory]  # by rank, and final once the runtime is closed

    @property
    def tiers(self) -> dict[str, TierStats]:
        return {
            "primary": self.primary,
            "host": self.host,
            "disk": self.disk,
            "remote": self.remote,
        }


def _total(each: Iterable[StoreCounters]) -> StoreCounters:
    return StoreCounters(*map(sum, zip(*map(astuple, each), strict=True)))


def _remote(parts: Parts, statuses: Sequence[Status], hit_tokens: int) -> TierStats:
    if parts.remote is None:
        return TierStats(0, 0, 0, 0, 0, 0)
    store, size = parts.remote.store, parts.loaded.whole_block_bytes
    of_driver = [store.counters] if len(statuses) > 1 else []
    counted, usage = _total([*(s.remote for s in statuses), *of_driver]), store.connection.usage
    return TierStats(
        blocks=usage.capacity // size,
        used_blocks=min(usage.used, usage.capacity) // size,
        hit_tokens=hit_tokens,
        evictions=usage.evictions,
        bytes_read=counted.read_bytes,
        bytes_written=counted.written_bytes,
        errors=counted.errors,
        dropped_writes=counted.dropped_writes,
    )


def take_stats(parts: Parts) -> Stats:
    loaded, scheduler = parts.loaded, parts.thread.engine.scheduler
    cache, statuses = scheduler.cache, parts.workers.statuses()
    pool, counters = cache.pool, copy(cache.counters)

    disk = _total(status.disk for status in statuses)
    remote = _remote(parts, statuses, counters.remote_hit_tokens)
    files = max(statuses[rank].folder_blocks for rank in parts.local_ranks)
    on_disk = min(files // len(parts.local_ranks), loaded.disk_tier.blocks)
    block_bytes = loaded.whole_block_bytes
    offloaded, restored = counters.offloaded * block_bytes, counters.restored * block_bytes

    return Stats(
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        held_blocks=pool.held,
        committed_blocks=loaded.primary_tier.blocks if loaded.on_gpu else pool.touched,
        counters=counters,
        primary=TierStats(
            blocks=loaded.primary_tier.blocks,
            used_blocks=pool.used,
            hit_tokens=counters.primary_hit_tokens,
            evictions=counters.primary_evictions,
            bytes_read=offloaded + disk.written_bytes + remote.bytes_written,
            bytes_written=restored + disk.read_bytes + remote.bytes_read,
        ),
        host=TierStats(
            blocks=loaded.host_tier.blocks if loaded.host_tier else 0,
            used_blocks=len(cache.host),
            hit_tokens=counters.host_hit_tokens,
            evictions=counters.host_evictions,
            bytes_read=restored,
            bytes_written=offloaded,
        ),
        disk=TierStats(
            blocks=loaded.disk_tier.blocks,
            used_blocks=on_disk,
            hit_tokens=counters.disk_hit_tokens,
            evictions=disk.evictions,
            bytes_read=disk.read_bytes,
            bytes_written=disk.written_bytes,
            errors=disk.errors,
            dropped_writes=disk.dropped_writes,
        ),
        remote=remote,
        peaks=[PeakMemory(status.peak_bytes, status.device_peak_bytes) for status in statuses],
    )
