"""Opens the disk tier, and works out under which identity a model's blocks go there."""

import json
import logging
from collections.abc import Sequence

from tierline.backends.interface import RankBackend
from tierline.config.resolve import DISK_BYTES, Configuration
from tierline.config.sizes import format_size
from tierline.core.keys import digest
from tierline.errors import InputError
from tierline.model import cache_layout
from tierline.model.cached_operations import KvOperation
from tierline.model.identity import describe
from tierline.model.mixers import LatentAttentionSpec
from tierline.model.parallel.layout import Layout
from tierline.runtime.cache_folder import folder_at, unusable_folder
from tierline.storage.disk import DiskStore, blocks_within, least_budget

logger = logging.getLogger(__name__)


def cache_identity(backend: RankBackend, block_tokens: int, weights: bytes) -> bytes:
    """Covers all that a block's bytes depend on but its tokens."""
    description = {
        "model": describe(backend.program.spec),
        "numerics": backend.numerics,
        "weight_dtypes": list(backend.weight_dtypes),
        "kv_dtype": backend.needs.cache_dtype,
        "tokens_per_block": block_tokens,
    }
    tables, layers = backend.needs.tables, backend.program.spec.layers
    has_latents = any(isinstance(layer.mixer, LatentAttentionSpec) for layer in layers)
    if has_latents or tables != cache_layout.Tables():
        description["cache_groups"] = [cache_layout.VERSION, *tables]
    if backend.needs.cache_dtype == "fp8":
        places = (op.place for op in backend.program.body if isinstance(op, KvOperation))
        description["cache_scales"] = [(p.key_scale, p.value_scale) for p in places if p]
    return digest((b"D", json.dumps(description, sort_keys=True).encode()), (b"W", weights))


def joint_identity(identities: Sequence[bytes], layout: Layout) -> bytes:
    """A rank's blocks depend on the other ranks' weights too, which it never sees."""
    if len(identities) == 1:
        return identities[0]
    shape = [layout.tensor, layout.context, layout.experts, layout.stage_layers]
    return digest((b"L", json.dumps(shape).encode()), *((b"I", each) for each in identities))


def namespace_of(identity: bytes, rank: int) -> bytes:
    return (digest((b"I", identity), (b"R", b"%d" % rank)) if rank else identity)[:8]


def size_disk_tier(config: Configuration, block_bytes: Sequence[Sequence[int]]) -> int:
    """Its capacity in blocks. `block_bytes` has each rank's, by host; a host's share one folder."""
    if not (size := config.settings.kv_cache_config.disk_cache_size):
        return 0
    fullest = max(block_bytes, key=lambda parts: least_budget(*parts))
    if size < least_budget(*fullest):
        raise InputError(
            f"{config.origin(DISK_BYTES)}: {DISK_BYTES} = {format_size(size)} is less than one"
            f" block, which is {sum(fullest):,} bytes and takes {least_budget(*fullest):,} with its"
            " folder; raise it, or set it to 0"
        )
    return blocks_within(size, *fullest)


def open_disk_store(config: Configuration) -> DiskStore | None:
    cache = config.settings.kv_cache_config
    if not (cache.disk_cache_size and cache.disk_cache_path):
        return None
    try:
        store = DiskStore(folder_at(cache.disk_cache_path), cache.disk_cache_size)
    except OSError as error:
        raise unusable_folder(config, error) from None
    if (room := store.room_on_volume()) is not None and room < store.budget:
        logger.warning(
            "%s is %s, but the volume of %s has room for only %s, so the disk tier stops growing"
            " there",
            *(DISK_BYTES, format_size(store.budget), cache.disk_cache_path, format_size(room)),
        )
    return store
