"""How a capacity is spread over the tiers, and the settings that give it.

A block in a plan has every attention layer's keys and values for its tokens. Where a model has
several block tables, that is one of the engine's blocks in each.
"""

from typing import Any, NamedTuple

from tierline import machine
from tierline.config.names import REMOTE_URL
from tierline.config.resolve import (
    CACHE_BYTES,
    DISK_BYTES,
    DISK_PATH,
    GPU_BYTES,
    GPU_CACHE_BYTES,
    HOST_BYTES,
    MAX_TOKENS,
    Configuration,
    from_mapping,
    resolve,
)
from tierline.runtime import CacheFootprint, Model

_DEFAULT_DISK_PATH = "~/.cache/tierline/kv"
_SIZES = {CACHE_BYTES, GPU_BYTES, GPU_CACHE_BYTES, MAX_TOKENS, HOST_BYTES, DISK_BYTES, DISK_PATH}


class TierBlocks(NamedTuple):
    primary: int
    host: int = 0
    disk: int = 0

    @property
    def capacity(self) -> int:
        """The tiers in memory add up, while the disk also holds what they do."""
        return max(self.primary + self.host, self.disk)


def _primary_settings(config: Configuration, on_gpu: bool) -> list[str]:
    """A size that was given for a GPU is planned for one, whether or not there is one here."""
    if config.value(GPU_CACHE_BYTES):
        return [GPU_CACHE_BYTES] if on_gpu else [CACHE_BYTES, GPU_CACHE_BYTES]
    return [GPU_BYTES if on_gpu or config.value(GPU_BYTES) else CACHE_BYTES]


class Sizing:
    def __init__(
        self,
        config: Configuration,
        model: Model,
        longest: int,
        max_host: int | None,
        disk_path: str | None,
    ) -> None:
        """`longest` is in tokens. `max_host` is in bytes, for each rank."""
        settings, cache = config.settings, config.settings.kv_cache_config
        self._given, self.block_tokens = config.given(), cache.tokens_per_block
        self._disk_path = disk_path or cache.disk_cache_path or _DEFAULT_DISK_PATH
        self._footprint = footprint = CacheFootprint(config, model, longest)
        self._primary_settings = _primary_settings(config, footprint.on_gpu)
        self.groups, self._tables = footprint.groups, len(footprint.groups.tables)
        self.block_bytes = footprint.block_bytes * self._tables

        spaces = [cache.max_gpu_total_bytes, footprint.left_by_utilization()]
        if GPU_CACHE_BYTES in self._primary_settings:
            spaces.append(cache.gpu_kvcache_space_bytes)
        space = min(filter(None, spaces), default=cache.cpu_kvcache_space_bytes)
        cap = self.groups.blocks_to_keep(cache.max_tokens or 1 << 62) // self._tables
        self.current = TierBlocks(
            min(space // self.block_bytes, cap),
            min((cache.host_cache_size or 0) // self.block_bytes, cap),
            footprint.disk_blocks(cache.disk_cache_size or 0) // self._tables,
        )
        self.least = self.blocks_to_run(max(longest, settings.max_seq_len or 2))
        self.primary = max(self.current.primary, self.least)
        if max_host is None:
            max_host = machine.available_memory().available // 2 // footprint.ranks
            if not footprint.on_gpu and CACHE_BYTES in self._primary_settings:
                max_host -= self.primary * self.block_bytes
        self._most_host = max(0, max_host) // self.block_bytes

    def blocks_to_run(self, tokens: int) -> int:
        return -(-self.groups.blocks_to_run(tokens) // self._tables)

    def spread(self, capacity: int) -> TierBlocks:
        primary = min(self.primary, capacity)
        host = min(capacity - primary, self._most_host)
        return TierBlocks(primary, host, capacity if primary + host < capacity else 0)

    def disk_bytes(self, blocks: int) -> int:
        """With all ranks in one folder."""
        return self._footprint.disk_bytes(blocks * self._tables)

    def settings_for(self, tiers: TierBlocks) -> dict[str, Any]:
        """The given ones, with these sizes. max_tokens would cap the host tier too, so it goes."""
        values = {name: value for name, value in self._given.items() if name not in _SIZES}
        values |= dict.fromkeys(self._primary_settings, tiers.primary * self.block_bytes)
        if tiers.host:
            values[HOST_BYTES] = tiers.host * self.block_bytes
        if tiers.disk:
            values[DISK_PATH] = self._disk_path
            values[DISK_BYTES] = self.disk_bytes(tiers.disk)
        return values

    def config_for(self, tiers: TierBlocks) -> Configuration:
        """To run on this machine alone, whose tiers are what is planned."""
        values = self.settings_for(tiers) | {REMOTE_URL: None}
        return resolve(from_mapping(values, "plan-cache"))
