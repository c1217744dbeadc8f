"""How a capacity is spread over the tiers, and the settings that give it.

A block in a plan has every attention layer's keys and values for its tokens. Where a model has
several block tables, that is one of the engine's blocks in each.
"""

import math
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
from tierline.simulation.costs import Costs
from tierline.simulation.fleet import Layout
from tierline.simulation.replica import Engine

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


def ladder(least: int, most: int, to_a_doubling: int = 2) -> list[int]:
    """Sizes to try, evenly spaced on a log scale."""
    count = math.ceil(to_a_doubling * math.log2(most / least)) if most > least else 0
    below = {round(least * 2 ** (step / to_a_doubling)) for step in range(count)}
    return [*sorted(below - {most}), most]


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
        on_gpu: bool | None = None,
    ) -> None:
        """`longest` is in tokens. `max_host` is in bytes, for each rank.

        `on_gpu` is for another machine than this one.
        """
        settings, cache = config.settings, config.settings.kv_cache_config
        self._given, self.block_tokens = config.given(), cache.tokens_per_block
        self._disk_path = disk_path or cache.disk_cache_path or _DEFAULT_DISK_PATH
        self.footprint = footprint = CacheFootprint(config, model, longest, on_gpu)
        self._settings = settings
        self._primary_settings = (
            [CACHE_BYTES] if on_gpu is False else _primary_settings(config, footprint.on_gpu)
        )
        self.groups, self._tables = footprint.groups, len(footprint.groups.tables)
        self.block_bytes = footprint.block_bytes * self._tables

        spaces = [] if on_gpu is False else [cache.max_gpu_total_bytes or None]
        spaces += [footprint.left_by_utilization()] if on_gpu is None else []
        if GPU_CACHE_BYTES in self._primary_settings:
            spaces.append(cache.gpu_kvcache_space_bytes)
        space = min(filter(None, spaces), default=cache.cpu_kvcache_space_bytes)
        cap = self.groups.blocks_to_keep(cache.max_tokens or 1 << 62) // self._tables
        self.current = TierBlocks(
            min(space // self.block_bytes, cap),
            min((cache.host_cache_size or 0) // self.block_bytes, cap),
            footprint.disk_blocks(cache.disk_cache_size or 0) // self._tables,
        )
        self.is_primary_given = any(spaces) or bool(cache.max_tokens)
        self.is_primary_given |= not footprint.on_gpu and CACHE_BYTES in self._given
        self.least = self.blocks_to_run(max(longest, settings.max_seq_len or 2))
        self.primary = max(self.current.primary, self.least)
        self._max_host = max_host
        self._free = machine.available_memory().available // 2 // footprint.ranks

    def blocks_to_run(self, tokens: int) -> int:
        return -(-self.groups.blocks_to_run(tokens) // self._tables)

    def longest_request(self, primary: int) -> int:
        return self.groups.longest_request(primary * self._tables)

    def blocks_to_hold(self, tokens: int) -> int:
        """The most that a request has in the cache, counting what it has let go of."""
        states = self.groups.recurrent
        saved = states.blocks * (tokens // states.interval + 4) if states else 0
        return -(-(self.groups.blocks_to_keep(tokens + self.block_tokens) + saved) // self._tables)

    def spread(self, capacity: int) -> TierBlocks:
        primary = min(self.primary, capacity)
        if (most := self._max_host) is None:
            is_in_host_memory = not self.footprint.on_gpu and CACHE_BYTES in self._primary_settings
            most = self._free - is_in_host_memory * self.primary * self.block_bytes
        host = min(capacity - primary, max(0, most) // self.block_bytes)
        return TierBlocks(primary, host, capacity if primary + host < capacity else 0)

    def disk_bytes(self, blocks: int) -> int:
        """With all ranks in one folder."""
        return self.footprint.disk_bytes(blocks * self._tables)

    def layout_for(self, tiers: TierBlocks, costs: Costs, **limits: Any) -> Layout:
        """One replica to simulate, whose settings have these other limits on a step."""
        footprint, settings = self.footprint, self._settings.model_copy(update=limits)
        primary, host, disk = (blocks * self._tables for blocks in tiers)
        groups, work = footprint.groups_under(settings), footprint.token_work
        engine = Engine(settings, groups, work, footprint.on_gpu, costs, primary, host)
        return Layout(engine, disk_blocks=disk)

    def settings_for(self, tiers: TierBlocks) -> dict[str, Any]:
        """The given ones, with these sizes. max_tokens would cap the host tier too, so it goes."""
        values = {name: value for name, value in self._given.items() if name not in _SIZES}
        values.pop("deploy", None)  # of an earlier plan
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
