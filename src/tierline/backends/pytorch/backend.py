"""Runs a Program with PyTorch, on a CUDA device if there is one and on the CPU if not."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierline.backends import gpus
from tierline.backends.blocks import placed
from tierline.backends.formats import formats_of
from tierline.backends.interface import Cost, Draw, Needs, Outcome
from tierline.backends.pytorch import exhaustion
from tierline.backends.pytorch.batch import Packer
from tierline.backends.pytorch.device import Cpu, Device
from tierline.backends.pytorch.executor import Executor
from tierline.backends.pytorch.graphs import Graphs, graph_sizes
from tierline.backends.pytorch.kernels.interface import Tiling
from tierline.backends.pytorch.sampler import Sampling
from tierline.backends.pytorch.warm_up import warm_up_steps
from tierline.backends.pytorch.weights import load_weights, torch_dtype, usual_dtype, weight_bytes
from tierline.backends.pytorch.workspace import Workspace
from tierline.backends.pytorch.world import World
from tierline.cluster.transport.mesh import Mesh
from tierline.config.settings import Settings
from tierline.config.sizes import format_size
from tierline.core.plan import Plan
from tierline.errors import EngineError, InputError, TierlineError
from tierline.model.cached_operations import KvOperation
from tierline.model.parallel.all_reduce import shard_with_sums
from tierline.model.parallel.layout import Layout, even_part
from tierline.model.program import Program
from tierline.storage.memory import BlockMemory
from tierline.weights.numbers import ELEMENT_BYTES
from tierline.weights.source import WeightSource

logger = logging.getLogger(__name__)

# Part of every block's key. Raise it with any change to what a block means, or to its layout.
NUMERICS_VERSION = 1

_GPU_HEAD_ROWS, _CPU_HEAD_ROWS = 256, 48  # of logits at once


def open_device(settings: Settings, mesh: Mesh | None) -> Device:
    if not torch.cuda.is_available():
        if gpus.host_has_a_gpu():
            logger.warning(
                "The pytorch backend runs on the CPU, though this host has a GPU: %s",
                gpus.why_no_gpu(),
            )
        return Cpu()
    from tierline.backends.pytorch.cuda import Cuda  # needs Triton, which CPU builds lack

    return Cuda(mesh.local_rank if mesh else None, settings.gpus_per_node)


def scratch_bytes(program: Program, settings: Settings, on_gpu: bool) -> int:
    """About the most that a step takes, allowing for a few float32 copies of each value."""
    head_rows = _GPU_HEAD_ROWS if on_gpu else _CPU_HEAD_ROWS
    rows = min(settings.max_num_tokens, settings.max_batch_size * program.spec.context)
    layers = rows * sum(buffer.width for buffer in program.buffers() - {program.logits})
    return 4 * (4 * layers + 8 * head_rows * program.logits.width)


class TorchBackend:
    def __init__(
        self,
        whole: Program,
        source: WeightSource,
        settings: Settings,
        layout: Layout,
        mesh: Mesh | None,
    ) -> None:
        self._source, self._settings, self._world = source, settings, World(mesh, layout)
        self._device = device = open_device(settings, mesh)
        self._head_rows = _GPU_HEAD_ROWS if device.gpu else _CPU_HEAD_ROWS
        # A rank that gives up amid collectives would leave the others waiting, so the job ends.
        self._failure = EngineError if mesh else InputError
        self._cache_cure = exhaustion.cache_cure(settings)
        self._threads = torch.get_num_threads()
        self._executor: Executor | None = None
        self._graphs: Graphs | None = None
        self.cache = torch.empty(0)  # as bytes

        cache = settings.kv_cache_config
        dtype = usual_dtype(whole, source) if settings.dtype == "auto" else settings.dtype
        cache_dtype = dtype if cache.dtype == "auto" else cache.dtype
        own = shard_with_sums(whole, layout, mesh.rank if mesh else 0)
        program, tables, block_bytes = placed(whole, own, cache.tokens_per_block, cache_dtype)
        self.program = program
        heads = {op.heads for op in program.body if isinstance(op, KvOperation)}
        tilings = [device.kernels.tiling(each, ELEMENT_BYTES[dtype]) for each in heads]
        tiling = Tiling(*map(min, zip(*tilings or [Tiling(settings.max_num_tokens)], strict=True)))
        self._packer = Packer(cache.tokens_per_block, tiling, tables)
        self.numerics = f"pytorch {NUMERICS_VERSION} {device.place.type}"
        self.weight_dtypes: Sequence[str] = [dtype]
        self.needs = Needs(
            kernels="triton" if device.gpu else "pytorch",
            dtype=dtype,
            cache_dtype=cache_dtype,
            weight_bytes=weight_bytes(program, dtype),
            scratch_bytes=0 if device.gpu else scratch_bytes(program, settings, on_gpu=False),
            block_bytes=block_bytes,
            tables=tables,
            formats=(formats := formats_of(whole.weights(), source)),
            expanded_formats=formats,
            expanded_bytes=weight_bytes(program, dtype, only_quantized=source),
            gpu=device.gpu,
            free_gpu_bytes=self._free_at_start() if device.gpu else 0,
        )

    def load(self, threads: int) -> None:
        self._threads, device, needs = threads, self._device, self.needs
        doing = f"for {format_size(needs.weight_bytes)} of weights"
        with self._working(InputError, doing, exhaustion.WEIGHTS_CURE):
            weights = load_weights(self.program, self._source, needs.dtype, device.place)
            expert_rows = self._settings.moe_config.max_num_tokens
            sizes = expert_rows, self._packer.block_tokens
            workspace = Workspace(self.program, weights, device, self._world, *sizes)
            self._executor = Executor(workspace, device.place)

    def warm_up(self) -> int:
        with self._working(self._failure, "in the largest step", exhaustion.STEP_CURE):
            self._world.connect(self._device.place)
            if not self._device.gpu:
                return 0
            # A capture empties PyTorch's spare memory, so the steps have to come after it.
            self._open_tiers(1, 0)
            for plan, draws in warm_up_steps(self._settings, self._head_rows, self.needs.tables):
                self._step(plan, draws if self.program.head else (), None)
            host_tier = bool(self._settings.kv_cache_config.host_cache_size)
            return self._device.free_bytes(self.needs.block_bytes, host_tier)

    def allocate(self, blocks: int, host_blocks: int) -> BlockMemory:
        doing = f"for a KV cache of {format_size(blocks * self.needs.block_bytes)}"
        with self._working(self._failure, doing, self._cache_cure):
            return self._open_tiers(blocks, host_blocks)

    def run(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None = None
    ) -> list[Outcome | None]:
        cure = self._cache_cure if self._device.gpu else exhaustion.STEP_CURE
        with self._working(EngineError, "in a step", cure):
            return self._step(plan, draws, logits)

    def cancel(self) -> None:
        if self._executor:
            self._executor.cancelled = True

    def take_profile(self) -> list[Cost]:
        raise InputError("the pytorch backend has no profile of its own")

    def device_peak_bytes(self) -> int:
        return self._device.peak_bytes()

    def close(self) -> None:
        executor, self._executor = self._executor, None
        with self._device.in_use(self._threads):
            self._graphs, self.cache = None, torch.empty(0)  # NCCL waits for graphs that use it
            if executor:
                executor.close()
            self._world.close()
            self._device.close()

    @contextmanager
    def _working(self, failure: type[TierlineError], doing: str, cure: str) -> Iterator[None]:
        gpu = self._device.gpu
        name = f"GPU {gpu.number} ({gpu.name}, {format_size(gpu.bytes)})" if gpu else "the process"
        with exhaustion.explained(failure, name, doing, cure), self._device.in_use(self._threads):
            yield

    def _free_at_start(self) -> int:
        with self._working(InputError, "before loading anything", exhaustion.OTHERS_CURE):
            self._device.close()  # what PyTorch has kept from earlier work is free too
            return self._device.free_bytes()

    def _open_tiers(self, blocks: int, host_blocks: int) -> BlockMemory:
        assert self._executor is not None
        device, settings = self._device, self._settings
        # The old graphs go first, since ending one frees the cuBLAS workspace of its whole stream.
        self._graphs = None
        self.cache, memory = device.new_tiers(blocks, host_blocks, self.needs.block_bytes)
        if graph_sizes(settings) and (capture := device.new_capture()):
            parts = device, self._executor, self._packer, self._blocks()
            self._graphs = Graphs(settings, capture, *parts)
        return memory

    def _blocks(self) -> Tensor:
        return self.cache.view(torch_dtype(self.needs.cache_dtype))

    def _forward(self, executor: Executor, plan: Plan) -> Tensor:
        if prepared := self._graphs and self._graphs.prepare(plan):
            residual, run_layers = prepared
        else:
            rows = executor.padded(sum(len(span.tokens) for span in plan.spans))
            shape, values = self._packer.pack(plan, rows)
            batch, residual = (
                shape.batch_in(self._device.upload(values)),
                executor.new_residual(rows),
            )
            run_layers = partial(executor.run_layers, batch, residual, self._blocks())
        executor.receive(residual)
        run_layers()
        return executor.hand_on(residual)

    def _step(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None
    ) -> list[Outcome | None]:
        device, executor, shard = self._device, self._executor, self.program.shard
        assert executor is not None
        residual = self._forward(executor, plan)

        places = (range(span.position, span.position + len(span.tokens)) for span in plan.spans)
        positions = np.fromiter(chain.from_iterable(places), np.int64)
        started = []
        for first in range(0, len(draws), self._head_rows):
            rows = np.array([draw.row for draw in draws[first : first + self._head_rows]])
            found = executor.logits(residual, device.upload(rows))
            if drawn := even_part(len(rows), shard.draws.start, shard.parts):
                place = slice(first + drawn.start, first + drawn.stop)
                drawn_positions = positions[rows[drawn.start : drawn.stop]]
                sampling = Sampling(device, found, draws[place], drawn_positions)
                started.append(
                    (place, sampling, None if logits is None else device.download(found))
                )

        device.synchronize()
        outcomes: list[Outcome | None] = [None] * len(draws)
        for place, sampling, copy in started:
            outcomes[place] = sampling.outcomes()
            if logits is not None and copy is not None:
                logits.reshape(len(draws), -1)[place] = copy.numpy()
        return outcomes
