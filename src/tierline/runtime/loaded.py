"""What a Runtime says about itself once it has loaded."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tierline.backends.interface import Needs
from tierline.cluster.placement import Placement
from tierline.config.remote_url import SECRET_VARIABLE, secret, without_secrets
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.runtime.cache_sizing import TierSize
from tierline.runtime.remote_tier import has_remote_tier

logger = logging.getLogger(__name__)


class WorkerInfo(NamedTuple):
    host: str
    layers: int
    needs: Needs
    placement: Placement


class DiskInfo(NamedTuple):
    """A tier that is off has no path and no blocks."""

    path: Path | None
    blocks: int
    blocks_at_start: int  # for this model and these settings
    others_at_start: int


@dataclass(frozen=True)
class Loaded:
    """What was loaded, where it runs, and how large its cache is."""

    config: Configuration  # the settings in effect
    not_applied: dict[str, str]  # settings that have no effect here, each with the reason
    workers: tuple[WorkerInfo, ...]  # by rank
    max_seq_len: int
    primary_tier: TierSize
    host_tier: TierSize | None
    disk_tier: DiskInfo
    free_gpu_memory_fraction: float  # the setting, or what vLLM's settings came to in its place
    load_seconds: float

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def remote_url(self) -> str | None:
        """Without its secrets. None if there is no remote tier."""
        url = self.settings.kv_cache_config.remote_cache_url
        return without_secrets(url) if url and has_remote_tier(self.config) else None

    @property
    def on_gpu(self) -> bool:
        return self.workers[0].needs.gpu is not None

    @property
    def dtype(self) -> str:
        return self.workers[0].needs.dtype

    @property
    def quantization(self) -> str | None:
        """The checkpoint's main format, and what the setting made of any other weights."""
        names = *self.workers[0].needs.formats[:1], self.settings.rounding
        return " + ".join(filter(None, names)) or None

    @property
    def cache_dtype(self) -> str:
        return self.workers[0].needs.cache_dtype

    @property
    def weight_bytes(self) -> int:
        """Of the worker that has the most."""
        return max(worker.needs.weight_bytes for worker in self.workers)

    @property
    def whole_block_bytes(self) -> int:
        """Of all workers' parts of a block together."""
        return sum(worker.needs.block_bytes for worker in self.workers)

    @property
    def token_bytes(self) -> int:
        """Of every attention layer's keys and values for one token, on all workers."""
        groups = self.primary_tier.groups
        return self.whole_block_bytes * len(groups.tables) // groups.block_tokens


def log_loaded(loaded: Loaded) -> None:
    settings, disk, first = loaded.settings, loaded.disk_tier, loaded.workers[0]
    if disk.blocks:
        logger.info(
            "Disk tier: %s, limited to %d blocks. It holds %d for this model and settings",
            *(settings.kv_cache_config.disk_cache_path, disk.blocks, disk.blocks_at_start),
        )
    if loaded.remote_url:
        checked = "authenticated" if secret() else f"not authenticated; see {SECRET_VARIABLE}"
        logger.info("Remote tier: %s, whose blocks are %s", loaded.remote_url, checked)
    logger.info(
        "Loaded %s in %.2f s: %s weights, %s kernels, %s%s",
        *(settings.model, loaded.load_seconds, loaded.quantization or loaded.dtype),
        first.needs.kernels,
        gpu.name if (gpu := first.needs.gpu) else f"num_threads {first.placement.threads}",
        f", {len(loaded.workers)} ranks" if len(loaded.workers) > 1 else "",
    )
