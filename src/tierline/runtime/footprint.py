"""What a model's KV cache would take, worked out without loading the model."""

from tierline.backends.blocks import placed
from tierline.backends.native.quantization import cache_dtype
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.model.decoder import record
from tierline.model.parallel.all_gather import shard
from tierline.model.parallel.all_reduce import shard_with_sums
from tierline.model.parallel.layout import choose_layout
from tierline.model.work import token_work
from tierline.runtime.cache_groups import CacheGroups
from tierline.runtime.defaults import would_use_gpu
from tierline.runtime.gpu_cache_sizing import utilization
from tierline.runtime.model import Model
from tierline.storage.block_file import HEADER_BYTES
from tierline.storage.disk import blocks_within, least_budget


def _allocated(size: int) -> int:
    """What a value takes in Valkey, whose allocator has four sizes to each power of two."""
    step = 1 << max(0, size.bit_length() - 3)
    return -(-size // step) * step


class CacheFootprint:
    def __init__(
        self, config: Configuration, model: Model, longest: int, on_gpu: bool | None = None
    ) -> None:
        """`longest` stands in for `max_seq_len`, where that is not set.

        `on_gpu` is for another machine than this one.
        """
        settings, cache = config.settings, config.settings.kv_cache_config
        self._config = config
        self._layout = choose_layout(config, model.spec)
        self._program = whole = record(model.spec.up_to(settings.max_seq_len or longest))
        self._weight_dtype = model.spec.dtype if settings.dtype == "auto" else settings.dtype
        self.on_gpu = would_use_gpu(settings) if on_gpu is None else on_gpu
        self.ranks, self.token_work = self._layout.size, token_work(whole)
        dtype = cache_dtype(settings, whole)
        if cache.dtype == "auto" and (self.on_gpu or settings.backend == "pytorch"):
            dtype = self._weight_dtype
        shards = (shard(self._program, self._layout, rank) for rank in range(self.ranks))
        each = [placed(whole, program, cache.tokens_per_block, dtype) for program in shards]
        self._parts = [rank.block_bytes for rank in each]
        self._tables = each[0].tables
        self.groups = self.groups_under(settings)
        self.block_bytes = max(self._parts)  # on the rank with the largest part
        self.whole_block_bytes = sum(self._parts)
        self.remote_block_bytes = sum(_allocated(HEADER_BYTES + part) for part in self._parts)

    def groups_under(self, settings: Settings) -> CacheGroups:
        """With other limits on a step."""
        return CacheGroups.of(self._tables, settings)

    def disk_blocks(self, size: int) -> int:
        """How many fit in so many bytes, with all ranks in one folder."""
        return blocks_within(size, *self._parts)

    def disk_bytes(self, blocks: int) -> int:
        """The least size that holds so many."""
        return blocks and least_budget() + blocks * (least_budget(*self._parts) - least_budget())

    def left_by_utilization(self) -> int | None:
        """The bytes that `gpu_memory_utilization` leaves for the cache, if it applies.

        An estimate, since the engine measures its largest step. It is at least one byte.
        """
        if not self.on_gpu or (share := utilization(self._config)) is None:
            return None
        from tierline.backends.pytorch import backend, weights  # these import PyTorch

        settings = self._config.settings
        gpu = backend.open_device(settings, None).gpu
        assert gpu is not None
        shards = (shard_with_sums(self._program, self._layout, rank) for rank in range(self.ranks))
        used = max(
            weights.weight_bytes(program, self._weight_dtype)
            + backend.scratch_bytes(program, settings, on_gpu=True)
            for program in shards
        )
        return max(1, int(share * gpu.bytes) - used)
