"""Runs a Program on the CPU, a whole step in one call."""

import os
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tierline.backends.interface import ADJUSTMENT, Draw, Outcome, StepCancelled
from tierline.backends.native import _kernels
from tierline.backends.native.binding import bind_program
from tierline.backends.native.memory import reserve
from tierline.backends.native.packing import PackedWeights, WeightLayout
from tierline.cluster.mesh import MpiLibrary
from tierline.config.settings import KvCacheConfig, Settings
from tierline.core.plan import Plan
from tierline.errors import InputError
from tierline.model import program as ops
from tierline.storage.memory import RamBlocks
from tierline.weights.source import ELEMENT_BYTES

# Part of every block's key. Raise it with any change to the bits or the layout of a block.
NUMERICS_VERSION = 1

# Rows in the layers at once, and rows of logits at once. Both are enough to hide the reading of
# the weights behind the arithmetic, so more would only take memory.
_PASS_ROWS = 512
_HEAD_ROWS = 48

# Span and Draw of csrc/step.h.
_SPAN = np.dtype([(name, np.int32) for name in ("token_count", "position", "first_block")])
_DRAW = np.dtype(
    [(name, np.int32) for name in ("row", "known_token", "logprobs", "adjustment_count", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [("seed", np.uint64)]
)
_NO_ADJUSTMENTS = np.empty(0, ADJUSTMENT)


def block_bytes(program: ops.Program, cache: KvCacheConfig) -> int:
    shard = program.shard
    keys_and_values = 2 * len(shard.layers) * len(shard.kv_heads) * program.spec.head_dim
    return keys_and_values * cache.tokens_per_block * ELEMENT_BYTES[cache.stored_dtype]


def _expert_rows(settings: Settings) -> int:
    return min(settings.moe_config.max_num_tokens or _PASS_ROWS, _PASS_ROWS)


def scratch_bytes(program: ops.Program, settings: Settings) -> int:
    """About the most memory that a step takes beside the weights and the cache."""
    spec = program.spec
    floats = _PASS_ROWS * (sum(program.widths.values()) - spec.vocab_size)
    floats += (_HEAD_ROWS + 3 * (settings.num_threads or os.cpu_count() or 1)) * spec.vocab_size
    if mixture := spec.mixture:
        slots = _expert_rows(settings) * mixture.experts_per_token
        floats += slots * (mixture.inner_size + spec.hidden_size)
    return 4 * floats * (3 if program.shard.parts > 1 else 1)  # what is exchanged is staged twice


class NativeBackend:
    def __init__(
        self,
        program: ops.Program,
        layout: WeightLayout,
        settings: Settings,
        block_count: int,
        host_blocks: int,
        library: MpiLibrary | None = None,
    ) -> None:
        config = settings.kv_cache_config
        size = block_bytes(program, config)
        # The executor borrows these two. Attention may read one vector past the last block.
        self.cache = reserve(block_count * size + 4 * _kernels.LANES, "the KV cache")
        self._weights = PackedWeights(layout)
        host = reserve(host_blocks * size, "the host tier") if host_blocks else self.cache[:0]
        primary = self.cache[: block_count * size]
        self.memory = RamBlocks(primary.reshape(-1, size), host.reshape(-1, size))
        bound = bind_program(program, self._weights)
        heads = len(program.shard.layers), len(program.shard.kv_heads), program.spec.head_dim
        shape = block_count, config.tokens_per_block, *heads
        transport = _kernels.mpi_transport(*library) if library else None
        cache = _kernels.KvCache(self.cache, _kernels.Dtype[config.stored_dtype], *shape)
        threads = settings.num_threads or 1
        limits = _kernels.Limits(threads, _PASS_ROWS, _HEAD_ROWS, _expert_rows(settings))
        try:
            self.executor = _kernels.Executor(
                settings.kernel_target, bound, cache, limits, transport
            )
        except (RuntimeError, MemoryError) as error:
            raise InputError(
                f"cannot start {threads} threads ({error}); lower num_threads"
            ) from None

    def run(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None = None
    ) -> list[Outcome | None]:
        """None stands for a draw that another rank makes."""
        spans, first_block = [], 0
        for span in plan.spans:
            spans.append((len(span.tokens), span.position, first_block))
            first_block += len(span.blocks)
        records, adjustments = [], [_NO_ADJUSTMENTS]
        for row, known_token, logprobs, *sampling, changes in draws:
            count = 0 if changes is None else len(changes)
            records.append((row, known_token, logprobs, count, *sampling))
            if changes is not None:
                adjustments.append(changes)
        try:
            return self.executor.run(
                np.fromiter(chain.from_iterable(span.tokens for span in plan.spans), np.int32),
                np.array(spans, _SPAN).view(np.uint8),
                np.fromiter(chain.from_iterable(span.blocks for span in plan.spans), np.int32),
                np.array(records, _DRAW).view(np.uint8),
                np.concatenate(adjustments).view(np.uint8),
                logits,
            )
        except _kernels.Cancelled:
            raise StepCancelled from None

    def cancel(self) -> None:
        self.executor.cancel()
