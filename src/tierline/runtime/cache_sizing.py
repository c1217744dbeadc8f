"""Sizes the tiers in memory, and the longest sequence that follows from the first."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tierline.config.resolve import (
    CACHE_BYTES,
    DEFAULT,
    GPU_BYTES,
    HOST_BYTES,
    MAX_TOKENS,
    Configuration,
)
from tierline.config.settings import CACHE_SPACE_VARIABLE
from tierline.config.sizes import format_size
from tierline.errors import InputError
from tierline.machine import Memory
from tierline.model.spec import ModelSpec
from tierline.runtime.cache_groups import CacheGroups

logger = logging.getLogger(__name__)

_MAX_INDEX = (1 << 31) - 1  # of a block, and of a token in the first tier
# For requests, outputs and the interpreter's growth.
_SPARE_BYTES = 64 << 20


@dataclass(frozen=True)
class TierSize:
    blocks: int
    groups: CacheGroups
    block_bytes: int
    limit: str  # the one that won
    cure: str  # how to get more

    @property
    def block_tokens(self) -> int:
        return self.groups.block_tokens

    @property
    def tokens(self) -> int:
        """For which it can keep every layer's keys and values."""
        return self.groups.tokens_kept(self.blocks)

    @property
    def longest_request(self) -> int:
        return self.groups.longest_request(self.blocks)

    @property
    def bytes(self) -> int:
        return self.blocks * self.block_bytes

    def __str__(self) -> str:
        return (
            f"{self.blocks:,} blocks of {self.block_bytes:,} bytes and {self.block_tokens} tokens"
            f" = {self.tokens:,} tokens, limited by {self.limit}"
        )


@dataclass(frozen=True)
class HostDemand:
    """The sums over the ranks that share one host's memory."""

    label: str  # empty for a single rank
    ranks: int
    memory: Memory
    weight_bytes: int
    scratch_bytes: int
    block_bytes: int
    draft_bytes: int = 0


def size_host_tier(
    config: Configuration, groups: CacheGroups, block_bytes: int, on_gpu: bool
) -> TierSize | None:
    cache = config.settings.kv_cache_config
    if not cache.host_cache_size:
        return None
    blocks, size = cache.host_cache_size // block_bytes, cache.tokens_per_block
    limit = f"{HOST_BYTES} = {format_size(cache.host_cache_size)} ({config.origin(HOST_BYTES)})"
    if blocks == 0:
        raise InputError(
            f"{limit} is less than one block, which is {size} tokens and {block_bytes:,} bytes;"
            " raise it, or set it to 0"
        )
    tier = TierSize(min(blocks, _MAX_INDEX), groups, block_bytes, limit, f"raise {HOST_BYTES}")
    if cache.max_tokens and cache.max_tokens >= size:
        capped = (most := groups.blocks_to_keep(cache.max_tokens)) < blocks
        logger.warning(
            "The host tier takes the smaller of %s (%d tokens) and %s (%d tokens), so %s wins; to"
            " size the first tier alone, use %s in place of max_tokens",
            *(HOST_BYTES, tier.tokens, MAX_TOKENS, cache.max_tokens),
            *("max_tokens" if capped else "host_cache_size", GPU_BYTES if on_gpu else CACHE_BYTES),
        )
        if capped:
            limit = f"{MAX_TOKENS} = {cache.max_tokens} ({config.origin(MAX_TOKENS)})"
            cure = f"raise or remove {MAX_TOKENS}"
            return TierSize(most, groups, block_bytes, limit, cure)
    return tier


def tightest(
    config: Configuration,
    groups: CacheGroups,
    block_bytes: int,
    limits: Sequence[tuple[int, str, str]],
) -> TierSize:
    """Of max_tokens and these limits, each a count of blocks with its name and its cure."""
    cache = config.settings.kv_cache_config
    size = cache.tokens_per_block
    if cache.max_tokens:
        limit = f"{MAX_TOKENS} = {cache.max_tokens} ({config.origin(MAX_TOKENS)})"
        limits = [(groups.blocks_to_keep(cache.max_tokens), limit, f"raise {MAX_TOKENS}"), *limits]
    blocks, limit, cure = min(limits, key=lambda each: each[0])
    if blocks < (least := groups.blocks_to_run(1)):
        needed = (
            f"one block, which is {size} tokens and {block_bytes:,} bytes"
            if least == 1
            else f"the {least:,} blocks of {block_bytes:,} bytes that the shortest request takes"
        )
        raise InputError(f"{limit} is less than {needed}; {cure}")
    return TierSize(min(blocks, _MAX_INDEX // size), groups, block_bytes, limit, cure)


def check_host_memory(config: Configuration, hosts: Sequence[HostDemand], host_blocks: int) -> None:
    """For ranks on GPUs, whose host tier is pinned and so takes all its memory at once."""
    for host in hosts if host_blocks else ():
        fixed, fixed_bytes = _fixed_memory(host, host_blocks)
        if fixed_bytes > host.memory.available:
            raise InputError(
                f"{config.origin(HOST_BYTES)}: {fixed} are over the {_free_memory(host)}; lower"
                f" {HOST_BYTES}"
            )


def size_cache(
    config: Configuration,
    groups: CacheGroups,
    block_bytes: int,
    hosts: Sequence[HostDemand],
    host_blocks: int,
) -> TierSize:
    """One count of blocks for all ranks. `block_bytes` is that of the rank with the largest."""
    cache, origin = config.settings.kv_cache_config, config.origin(CACHE_BYTES)
    space = cache.cpu_kvcache_space_bytes
    if origin == DEFAULT:
        logger.info(
            "%s is unset or 0, so the KV cache gets up to %s",
            CACHE_SPACE_VARIABLE,
            format_size(space),
        )
    limit = f"{CACHE_BYTES} = {format_size(space)} ({origin})"
    cure = f"raise {CACHE_BYTES} or {CACHE_SPACE_VARIABLE}"
    chosen = tightest(config, groups, block_bytes, [(space // block_bytes, limit, cure)])
    for host in hosts:
        chosen = _fit(config, chosen, host, host_blocks)
    for host in hosts:
        fixed, fixed_bytes = _fixed_memory(host, host_blocks)
        cache_bytes = chosen.blocks * host.block_bytes
        sizes = format_size(cache_bytes), format_size(fixed_bytes + cache_bytes), _free_memory(host)
        logger.info("Memory: %s + KV cache %s = %s, of %s", fixed, *sizes)
    logger.info("KV cache: %s", chosen)
    return chosen


def _fixed_memory(host: HostDemand, host_blocks: int) -> tuple[str, int]:
    sizes = {
        "weights": host.weight_bytes,
        "working memory": host.scratch_bytes + host.ranks * _SPARE_BYTES,
        "draft model": host.draft_bytes,
        "host tier": host_blocks * host.block_bytes,
    }
    terms = (f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    return " + ".join(terms), sum(sizes.values())


def _free_memory(host: HostDemand) -> str:
    return f"{format_size(host.memory.available)} available under {host.memory.limit}{host.label}"


def _fit(config: Configuration, chosen: TierSize, host: HostDemand, host_blocks: int) -> TierSize:
    """The default size shrinks to fit the memory; a size that was asked for has to fit."""
    fixed, fixed_bytes = _fixed_memory(host, host_blocks)
    room, free = (host.memory.available - fixed_bytes) // host.block_bytes, _free_memory(host)
    if room < (least := chosen.groups.blocks_to_run(1)):
        cure = "give the process more memory, or use a smaller model or a 16-bit dtype"
        if room + host_blocks >= least:
            raise InputError(
                f"{config.origin(HOST_BYTES)}: {fixed} leave no room for a first tier in the"
                f" {free}; lower {HOST_BYTES}"
            )
        raise InputError(
            f"the model does not fit: {fixed} leave no room for a KV cache in the {free}; {cure}"
        )
    if chosen.blocks <= room:
        return chosen
    if config.origin(CACHE_BYTES) != DEFAULT:
        asked, most = chosen.blocks * host.block_bytes, room * chosen.block_bytes * 99 // 100
        raise InputError(
            f"{chosen.limit} does not fit: {fixed} + KV cache {format_size(asked)} is over the"
            f" {free}; lower it to {format_size(most)} or less"
        )
    limit = host.memory.limit + host.label
    return replace(chosen, blocks=room, limit=limit, cure="give the process more memory")


def model_seq_len(config: Configuration, spec: ModelSpec, wanted: int | None) -> int:
    """`max_seq_len` as far as the model decides it. `wanted` is the default, if not its context."""
    given, context = config.settings.max_seq_len, spec.context
    if given and given > context:
        raise InputError(
            f"{config.origin('max_seq_len')}: max_seq_len is {given}, but the model's context is"
            f" {context} tokens; lower it, or extend the context through model_kwargs"
        )
    return given or min(wanted or context, context)


def context_cure(config: Configuration, tier: TierSize) -> str:
    """How to make room for a longer request."""
    cache = config.settings.kv_cache_config
    if cache.host_cache_size or cache.disk_cache_size:
        return f"{tier.cure} (the host and disk tiers do not lengthen a context)"
    return tier.cure


def fit_seq_len(config: Configuration, length: int, tier: TierSize) -> int:
    if length <= (longest := tier.longest_request):
        return length
    cure = context_cure(config, tier)
    if config.settings.max_seq_len:
        needed = tier.groups.blocks_to_run(length) * tier.block_bytes
        raise InputError(
            f"{config.origin('max_seq_len')}: max_seq_len is {length}, which takes"
            f" {format_size(needed)} of KV cache, but that has {tier}; {cure}, or lower"
            f" max_seq_len to {longest}"
        )
    logger.warning(
        "max_seq_len is lowered from %d to %d, which is what the KV cache holds; for more, %s",
        *(length, longest, cure),
    )
    return longest
