"""Runs a Program on the CPU, a whole step in one call."""

import os
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tierline.backends.blocks import flat_tables, placed
from tierline.backends.formats import formats_of
from tierline.backends.interface import (
    ADJUSTMENT,
    Cost,
    Draw,
    Needs,
    Outcome,
    StepCancelled,
)
from tierline.backends.memory import reserve
from tierline.backends.native import _kernels
from tierline.backends.native.binding import bind_program
from tierline.backends.native.codings import Codings
from tierline.backends.native.packing import PackedWeights, WeightLayout
from tierline.backends.native.profile import costs_by_kind
from tierline.backends.native.quantization import (
    attends_in_int16,
    cache_dtype,
    integer_dtype,
    with_sensitive_parts_apart,
)
from tierline.backends.native.targets import choose_target
from tierline.cluster.transport.mesh import Mesh
from tierline.config.settings import Settings
from tierline.core.plan import Plan
from tierline.errors import InputError
from tierline.model.parallel.all_gather import shard
from tierline.model.parallel.layout import Layout
from tierline.model.program import Program
from tierline.storage.memory import BlockMemory, RamBlocks
from tierline.weights.source import WeightSource

# Part of every block's key. Raise it with any change to the bits or the layout of a block.
NUMERICS_VERSION = 1

# Rows in the layers at once, and rows of logits at once. Both are enough to hide the reading of
# the weights behind the arithmetic, so more would only take memory.
_PASS_ROWS = 512
_HEAD_ROWS = 48

# Span and Draw of csrc/step.h.
_SPAN = np.dtype([(name, np.int32) for name in ("token_count", "position")])
_DRAW = np.dtype(
    [(name, np.int32) for name in ("row", "known_token", "logprobs", "adjustment_count", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [("seed", np.uint64), ("mask", np.int64)]
)
_NO_ADJUSTMENTS = np.empty(0, ADJUSTMENT)


def _expert_rows(settings: Settings) -> int:
    return min(settings.moe_config.max_num_tokens or _PASS_ROWS, _PASS_ROWS)


def _scratch_bytes(program: Program, settings: Settings) -> int:
    """About the most memory that a step takes beside the weights and the cache."""
    spec = program.spec
    floats = _PASS_ROWS * sum(buffer.width for buffer in program.buffers() - {program.logits})
    floats += (_HEAD_ROWS + 3 * (settings.num_threads or os.cpu_count() or 1)) * spec.vocab_size
    for chosen, inner in {(m.router.experts_per_token, m.inner_size) for m in spec.mixtures}:
        floats += _expert_rows(settings) * chosen * (inner + spec.hidden_size)
    if integer_dtype(settings):
        floats += floats // 4
    return 4 * floats * (3 if program.shard.parts > 1 else 1)  # what is exchanged is staged twice


class NativeBackend:
    def __init__(
        self,
        whole: Program,
        source: WeightSource,
        settings: Settings,
        layout: Layout,
        mesh: Mesh | None,
    ) -> None:
        block_tokens = settings.kv_cache_config.tokens_per_block
        codings = Codings(whole, source, dequantizes=settings.dtype == "float32")
        whole = codings.with_gates_apart(whole)
        dtype, own = cache_dtype(settings, whole), shard(whole, layout, mesh.rank if mesh else 0)
        program, tables, block_bytes = placed(whole, own, block_tokens, dtype)
        if settings.quantization == "int4":
            program = with_sensitive_parts_apart(program)
        self.program = codings.with_segments_apart(program)
        self._settings, self._mesh = settings, mesh
        self.executor: _kernels.Executor | None = None
        types = settings.dtype, integer_dtype(settings)
        self._places = places = WeightLayout(self.program, source, codings, *types)
        self._in_words = attends_in_int16(settings, whole)
        self.numerics = f"native {NUMERICS_VERSION}" + (", int16 attention" * self._in_words)
        self.weight_dtypes: Sequence[str] = [place.dtype for place in self._places.places.values()]
        self.needs = Needs(
            kernels=choose_target(settings.kernel_target),
            dtype=self._places.dtype,
            cache_dtype=dtype,
            weight_bytes=self._places.size,
            scratch_bytes=_scratch_bytes(program, settings),
            block_bytes=block_bytes,
            tables=tables,
            formats=formats_of(whole.weights(), source),
            expanded_formats=formats_of(places.expanded, source),
            expanded_bytes=sum(places.places[weight].size for weight in places.expanded),
        )

    def load(self, threads: int) -> None:
        self._threads = threads
        self._weights = PackedWeights(self._places, self.needs.kernels, threads)

    def warm_up(self) -> int:
        return 0

    def allocate(self, blocks: int, host_blocks: int) -> BlockMemory:
        program, needs, threads = self.program, self.needs, self._threads
        size, block_tokens = needs.block_bytes, self._settings.kv_cache_config.tokens_per_block
        # The executor borrows this and the weights. Attention may read a vector past the end.
        self.cache = reserve(blocks * size + 4 * _kernels.LANES, "the KV cache")
        host = reserve(host_blocks * size, "the host tier")
        dtype = _kernels.Dtype[needs.cache_dtype]
        tables = [window or 0 for window in needs.tables.windows], needs.tables.state_blocks
        shape = blocks, block_tokens, size
        cache = _kernels.KvCache(self.cache, dtype, *shape, self._in_words, *tables)
        transport = _kernels.mpi_transport(*self._mesh.library()) if self._mesh else None
        limits = _kernels.Limits(threads, _PASS_ROWS, _HEAD_ROWS, _expert_rows(self._settings))
        bound = bind_program(program, self._weights)
        try:
            self.executor = _kernels.Executor(needs.kernels, bound, cache, limits, transport)
        except (RuntimeError, MemoryError) as error:
            raise InputError(
                f"cannot start {threads} threads ({error}); lower num_threads"
            ) from None
        return RamBlocks(self.cache[: blocks * size].reshape(-1, size), host.reshape(-1, size))

    def run(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None = None
    ) -> list[Outcome | None]:
        assert self.executor is not None
        spans = [(len(span.tokens), span.position) for span in plan.spans]
        blocks, tables = flat_tables(plan)
        records, adjustments, masks = [], [_NO_ADJUSTMENTS], list[bytes]()
        for row, known_token, logprobs, *sampling, changes, mask in draws:
            count = 0 if changes is None else len(changes)
            records.append(
                (row, known_token, logprobs, count, *sampling, len(masks) if mask else -1)
            )
            if mask:
                masks.append(mask)
            if changes is not None:
                adjustments.append(changes)
        try:
            return self.executor.run(
                np.fromiter(chain.from_iterable(span.tokens for span in plan.spans), np.int32),
                np.array(spans, _SPAN).view(np.uint8),
                tables.reshape(-1).view(np.uint8),
                blocks,
                np.array(records, _DRAW).view(np.uint8),
                np.concatenate(adjustments).view(np.uint8),
                np.frombuffer(b"".join(masks), np.uint8),
                logits,
            )
        except _kernels.Cancelled:
            raise StepCancelled from None

    def cancel(self) -> None:
        if self.executor:
            self.executor.cancel()

    def take_profile(self) -> list[Cost]:
        assert self.executor is not None
        return costs_by_kind(self.program, self.executor.take_profile())

    def device_peak_bytes(self) -> int:
        return 0

    def close(self) -> None:
        """Its memory goes with this object, since the disk tier may still be reading it."""
