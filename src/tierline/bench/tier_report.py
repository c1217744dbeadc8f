"""What each tier of the KV cache holds and has done, and why one was never hit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tierline.bench.dataset import Sample
from tierline.config.resolve import DISK_BYTES, OFFLOAD_PRIORITY
from tierline.core.counters import Counters
from tierline.core.keys import extend_keys
from tierline.runtime.assembly import Runtime
from tierline.storage.disk import DiskCounters, blocks_within


class TierState(NamedTuple):
    """Plain numbers, cheap enough to take at every step."""

    counters: Counters
    disk: DiskCounters
    primary_blocks: int
    host_blocks: int
    disk_blocks: int

    @classmethod
    def of(cls, runtime: Runtime) -> "TierState":
        cache, store = runtime.engine.scheduler.cache, runtime.disk and runtime.disk.store
        disk = replace(store.counters) if store else DiskCounters()
        used = cache.pool.used, len(cache.host), store.totals.blocks if store else 0
        return cls(replace(cache.counters), disk, *used)


def tier_figures(runtime: Runtime, state: TierState) -> dict[str, dict[str, Any]]:
    """A tier that is off has no blocks."""
    size, counters, disk = runtime.budget.block_bytes, state.counters, state.disk
    disk_budget = runtime.disk.store.budget if runtime.disk else 0

    def tier(blocks: int, used: int, hits: int, evictions: int, read: int, written: int) -> Any:
        return {
            "blocks": blocks,
            "tokens": blocks * runtime.budget.block_tokens,
            "bytes": blocks * size,
            "used_blocks": used,
            "hit_tokens": hits,
            "errors": 0,
            "evictions": evictions,
            "bytes_read": read,
            "bytes_written": written,
        }

    offloaded, restored = counters.offloaded * size, counters.restored * size
    return {
        "primary": tier(
            runtime.budget.blocks,
            state.primary_blocks,
            counters.primary_hit_tokens,
            counters.primary_evictions,
            read=offloaded + disk.written_bytes,
            written=restored + disk.read_bytes,
        ),
        "host": tier(
            runtime.host_budget.blocks if runtime.host_budget else 0,
            state.host_blocks,
            counters.host_hit_tokens,
            counters.host_evictions,
            read=restored,
            written=offloaded,
        ),
        "disk": tier(
            blocks_within(disk_budget, size),
            state.disk_blocks,
            counters.disk_hit_tokens,
            disk.evictions,
            read=disk.read_bytes,
            written=disk.written_bytes,
        )
        | {"errors": disk.errors, "dropped_writes": disk.dropped_writes},
    }


def _repeated_tokens(samples: Sequence[Sample], block_tokens: int) -> int:
    """What a cache of any size could save on these prompts, starting empty."""
    seen: set[bytes] = set()
    repeated = 0
    for sample in samples:
        keys: list[bytes] = []
        extend_keys(keys, b"", sample.tokens, block_tokens)
        repeated += len(seen.intersection(keys[: (len(sample.tokens) - 1) // block_tokens]))
        seen.update(keys)
    return repeated * block_tokens


def _why_no_hits(name: str, runtime: Runtime, state: TierState, repeated: int) -> str:
    cache, counters, disk = runtime.config.settings.kv_cache_config, state.counters, state.disk
    if not cache.enable_block_reuse:
        return "kv_cache_config.enable_block_reuse is off"
    if name == "disk" and (disk.errors or disk.dropped_writes):
        return f"it had {disk.errors} errors, and dropped {disk.dropped_writes} writes"
    if name != "primary" and counters.below_threshold:
        return f"its blocks' priority is under {OFFLOAD_PRIORITY}"
    if not repeated:
        return f"no two prompts start with the same block of {cache.tokens_per_block} tokens"
    if name == "host" and not counters.primary_evictions:
        return "the first tier never had to evict a block"
    if counters.hit_tokens >= repeated:
        return "the other tiers served every repeated prefix"
    if name == "disk" and disk.evictions:
        return f"blocks were evicted before they were needed again; raise {DISK_BYTES}"
    budget = {"primary": runtime.budget, "host": runtime.host_budget}.get(name)
    if budget and (counters.host_evictions if name == "host" else counters.primary_evictions):
        return f"blocks were evicted before they were needed again; {budget.cure}"
    return "the requests that share a prefix computed it side by side, or scored their prompts"


def kv_cache_report(runtime: Runtime, started: Sequence[Sample], scratch: bool) -> dict[str, Any]:
    """`scratch` says that the disk tier was an empty folder made for this run."""
    state, budget, disk = TierState.of(runtime), runtime.budget, runtime.disk
    tiers, repeated = tier_figures(runtime, state), _repeated_tokens(started, budget.block_tokens)
    for name, tier in tiers.items():
        unused = tier["blocks"] and not tier["hit_tokens"]
        tier["no_hit_reason"] = _why_no_hits(name, runtime, state, repeated) if unused else None
    tiers["primary"] |= {
        "committed_bytes": runtime.engine.scheduler.cache.pool.touched * budget.block_bytes,
        "limited_by": budget.limit,
    }
    tiers["host"]["limited_by"] = runtime.host_budget and runtime.host_budget.limit
    tiers["disk"] |= {
        "path": disk and str(disk.store.folder.path),
        "scratch": scratch,
        "started": disk and ("warm" if disk.blocks_at_start else "empty"),
        "blocks_at_start": disk.blocks_at_start if disk else 0,
    }
    if disk and tiers["disk"]["no_hit_reason"]:
        if disk.blocks_at_start:
            before = f"no prompt used the {disk.blocks_at_start} blocks that it started with"
        elif disk.others_at_start:
            before = "it started with blocks of other weights or settings only"
        else:
            before = "it started empty"
        tiers["disk"]["no_hit_reason"] = f"{before}, and {tiers['disk']['no_hit_reason']}"
    return {
        "prompt_tokens": state.counters.prompt_tokens,
        "computed_prompt_tokens": state.counters.computed_prompt_tokens,
        "pauses": state.counters.pauses,
        "tokens_per_block": budget.block_tokens,
        "block_bytes": budget.block_bytes,
        "tiers": tiers,
    }
