"""Opens the disk tier, and works out under which identity a model's blocks go there."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from tierline.config.resolve import DISK_BYTES, DISK_PATH, Configuration
from tierline.config.settings import KvCacheConfig
from tierline.config.sizes import format_size
from tierline.core.keys import digest
from tierline.errors import InputError
from tierline.model.spec import ModelSpec
from tierline.storage.disk import DiskStore, blocks_within, least_budget
from tierline.storage.folder import Folder
from tierline.storage.memory import BlockMemory
from tierline.storage.tiers import DiskTier

logger = logging.getLogger(__name__)

# What decides no bit of a block: how tensors are named and first stored, and the length limits.
_NOT_IN_IDENTITY = {"dtype", "layouts", "context", "sliding_window"}


def _described(value: Any) -> Any:
    """A field at its default is left out, so that adding one does not orphan stored blocks."""
    if hasattr(value, "__dataclass_fields__"):
        return {
            field.name: _described(getattr(value, field.name))
            for field in fields(value)
            if field.name not in _NOT_IN_IDENTITY and getattr(value, field.name) != field.default
        }
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, tuple):
        return [_described(item) for item in value]
    # As the kernels get it, which also hides the last bits in which C libraries differ.
    return np.array(value, "<f4").tobytes().hex() if isinstance(value, float) else value


def cache_identity(
    spec: ModelSpec, cache: KvCacheConfig, numerics: str, dtypes: Sequence[str], weights: bytes
) -> bytes:
    """Covers all that a block's bytes depend on but its tokens. `dtypes` has each weight's."""
    description = {
        "model": _described(spec),
        "numerics": numerics,
        "weight_dtypes": list(dtypes),
        "kv_dtype": cache.stored_dtype,
        "tokens_per_block": cache.tokens_per_block,
    }
    return digest((b"D", json.dumps(description, sort_keys=True).encode()), (b"W", weights))


def folder_at(path: str | Path) -> Folder:
    return Folder(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (never raises)


def unusable_folder(config: Configuration, error: OSError) -> InputError:
    reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
    return InputError(
        f"{config.origin(DISK_PATH)}: cannot use {config.value(DISK_PATH)} as {DISK_PATH}:"
        f" {reason}; choose a folder that you can write to"
    )


def open_disk_store(config: Configuration, block_bytes: int) -> DiskStore | None:
    cache = config.settings.kv_cache_config
    if not (cache.disk_cache_size and cache.disk_cache_path):
        return None
    if cache.disk_cache_size < least_budget(block_bytes):
        raise InputError(
            f"{config.origin(DISK_BYTES)}: {DISK_BYTES} = {format_size(cache.disk_cache_size)} is"
            f" less than one block, which is {block_bytes:,} bytes and takes"
            f" {least_budget(block_bytes):,} with its folder; raise it, or set it to 0"
        )
    try:
        return DiskStore(folder_at(cache.disk_cache_path), cache.disk_cache_size)
    except OSError as error:
        raise unusable_folder(config, error) from None


def start_disk_tier(store: DiskStore, memory: BlockMemory, identity: bytes) -> DiskTier:
    tier = DiskTier(store, memory, identity[:8])
    logger.info(
        "Disk tier: %s, with room for %s blocks in %s. It holds %s for this model and these"
        " settings, and %s others",
        *(store.folder.path, f"{blocks_within(store.budget, memory.block_bytes):,}"),
        *(format_size(store.budget), f"{tier.blocks_at_start:,}", f"{tier.others_at_start:,}"),
    )
    return tier
