"""The report's section on the KV cache, which says why a tier was never hit."""

import hashlib
from collections.abc import Sequence
from typing import Any

from tierline.bench.workloads.sample import Sample
from tierline.config.resolve import DISK_BYTES, OFFLOAD_PRIORITY
from tierline.runtime import Loaded, Runtime, Stats


def tier_figures(loaded: Loaded, stats: Stats) -> dict[str, dict[str, Any]]:
    size = loaded.primary_tier
    figures = {
        name: {
            "blocks": tier.blocks,
            "tokens": size.groups.tokens_kept(tier.blocks),
            "bytes": tier.blocks * size.block_bytes,
            "used_blocks": tier.used_blocks,
            "hit_tokens": tier.hit_tokens,
            "errors": tier.errors,
            "evictions": tier.evictions,
            "bytes_read": tier.bytes_read,
            "bytes_written": tier.bytes_written,
        }
        for name, tier in stats.tiers.items()
    }
    figures["disk"]["dropped_writes"] = stats.disk.dropped_writes
    figures["remote"]["dropped_writes"] = stats.remote.dropped_writes
    return figures


def _prefix_digests(sample: Sample, block_tokens: int) -> list[bytes]:
    """For each full block of the prompt, a digest of all tokens up to its end."""
    tokens, prefix, digests = sample.tokens, hashlib.sha256(), []
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        prefix.update(tokens[end - block_tokens : end])
        digests.append(prefix.digest())
    return digests


def _repeated_tokens(samples: Sequence[Sample], block_tokens: int) -> int:
    """What a cache of any size could save on these prompts, starting empty."""
    seen: set[bytes] = set()
    repeated = 0
    for sample in samples:
        if sample.history_tokens:
            repeated += (sample.history_tokens - 1) // block_tokens
            continue
        keys = _prefix_digests(sample, block_tokens)
        repeated += len(seen.intersection(keys[: (sample.input_tokens - 1) // block_tokens]))
        seen.update(keys)
    return repeated * block_tokens


def _why_no_hits(name: str, loaded: Loaded, stats: Stats, repeated: int) -> str:
    cache, counters, tier = loaded.settings.kv_cache_config, stats.counters, stats.tiers[name]
    if not cache.enable_block_reuse:
        return "kv_cache_config.enable_block_reuse is off"
    if tier.errors or tier.dropped_writes:
        return f"it had {tier.errors} errors, and dropped {tier.dropped_writes} writes"
    if name == "remote" and counters.recomputed_remote_tokens:
        return "computing the prefixes was measured to be quicker than loading them"
    if name != "primary" and counters.below_threshold:
        return f"its blocks' priority is under {OFFLOAD_PRIORITY}"
    if not repeated:
        return f"no two prompts start with the same block of {cache.tokens_per_block} tokens"
    if counters.state_miss_tokens and not counters.hit_tokens:
        return "prefixes matched, but had no saved window or recurrent state to resume from"
    if name == "host" and not counters.primary_evictions:
        return "the first tier never had to evict a block"
    if counters.hit_tokens >= repeated:
        return "the other tiers served every repeated prefix"
    if name in ("disk", "remote") and tier.evictions:
        limit = DISK_BYTES if name == "disk" else "the store's maxmemory"
        return f"blocks were evicted before they were needed again; raise {limit}"
    size = {"primary": loaded.primary_tier, "host": loaded.host_tier}.get(name)
    if size and tier.evictions:
        return f"blocks were evicted before they were needed again; {size.cure}"
    return "the requests that share a prefix computed it side by side, or scored their prompts"


def kv_cache_report(runtime: Runtime, started: Sequence[Sample], scratch: bool) -> dict[str, Any]:
    """`scratch` says that the disk tier was an empty folder made for this run."""
    loaded, stats = runtime.loaded, runtime.stats()
    primary, disk = loaded.primary_tier, loaded.disk_tier
    tiers, repeated = tier_figures(loaded, stats), _repeated_tokens(started, primary.block_tokens)
    for name, tier in tiers.items():
        is_on = loaded.remote_url if name == "remote" else tier["blocks"]
        unused = is_on and not tier["hit_tokens"]
        tier["no_hit_reason"] = _why_no_hits(name, loaded, stats, repeated) if unused else None
    tiers["primary"] |= {
        "committed_bytes": stats.committed_blocks * primary.block_bytes,
        "limited_by": primary.limit,
    }
    tiers["host"]["limited_by"] = loaded.host_tier and loaded.host_tier.limit
    tiers["disk"] |= {
        "path": str(disk.path) if disk.path else None,
        "scratch": scratch,
        "started": ("warm" if disk.blocks_at_start else "empty") if disk.path else None,
        "blocks_at_start": disk.blocks_at_start,
    }
    recomputed = stats.counters.recomputed_remote_tokens
    tiers["remote"] |= {"url": loaded.remote_url, "recomputed_tokens": recomputed}
    if tiers["disk"]["no_hit_reason"]:
        if disk.blocks_at_start:
            before = f"no prompt used the {disk.blocks_at_start} blocks that it started with"
        elif disk.others_at_start:
            before = "it started with blocks of other weights or settings only"
        else:
            before = "it started empty"
        tiers["disk"]["no_hit_reason"] = f"{before}, and {tiers['disk']['no_hit_reason']}"
    return {
        "prompt_tokens": stats.counters.prompt_tokens,
        "computed_prompt_tokens": stats.counters.computed_prompt_tokens,
        "state_miss_tokens": stats.counters.state_miss_tokens,
        "pauses": stats.counters.preemptions,
        "tokens_per_block": primary.block_tokens,
        "block_bytes": primary.block_bytes,
        "block_tables": len(primary.groups.tables),
        "state_blocks": primary.groups.recurrent.blocks if primary.groups.recurrent else 0,
        "tiers": tiers,
    }
