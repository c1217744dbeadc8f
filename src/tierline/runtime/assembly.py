"""Puts the parts together: loads the weights and starts the engine."""

import hashlib
import itertools
import logging
import os
import secrets
import time
from typing import Self

from tierline import machine
from tierline.backends.native.backend import (
    NUMERICS_VERSION,
    NativeBackend,
    block_bytes,
    scratch_bytes,
)
from tierline.backends.native.packing import WeightLayout
from tierline.backends.native.targets import choose_target
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.core.cache import Cache, Tiers
from tierline.core.keys import root_key
from tierline.core.scheduler import Policy, Scheduler
from tierline.engine.loop import Engine, StepRecord
from tierline.engine.thread import EngineThread
from tierline.model.decoder import record
from tierline.model.program import Program
from tierline.runtime.budget import (
    context_cure,
    fit_seq_len,
    model_seq_len,
    size_cache,
    size_host_tier,
)
from tierline.runtime.disk_tier import cache_identity, open_disk_store, start_disk_tier
from tierline.runtime.model import Model
from tierline.storage.tiers import LowerTiers
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.dummy import DummyWeights
from tierline.weights.hashing import HashingSource
from tierline.weights.source import WeightSource

logger = logging.getLogger(__name__)


def _open_weights(model: Model, settings: Settings) -> tuple[Program, WeightSource]:
    if settings.load_format == "dummy":
        return record(model.spec), DummyWeights(settings.seed or 0, model.spec.dtype)
    checkpoint = Checkpoint(model.repository)
    program = record(model.spec, checkpoint.tensors)
    if unused := checkpoint.check(part for weight in program.weights() for part in weight.parts):
        logger.warning(
            "config.json has no use for %d of the checkpoint's tensors, such as %s",
            *(len(unused), unused[0]),
        )
    return program, checkpoint


def _policy(settings: Settings) -> Policy:
    return Policy(
        max_batch_size=settings.max_batch_size,
        max_num_tokens=settings.max_num_tokens,
        chunk_prompts=settings.enable_chunked_prefill,
        wait_for_prefixes=settings.scheduler_config.enable_prefix_aware_scheduling,
        reserve_outputs=settings.scheduler_config.capacity_scheduler_policy != "MAX_UTILIZATION",
    )


def _log_step(step: StepRecord) -> None:
    logger.info(
        "Step of %.2f ms: %d prompt tokens of %d requests, %d generating, %d finished",
        (step.ended_ns - step.started_ns) / 1e6,
        *(step.prompt_tokens, step.prompt_requests, step.generating_requests),
        step.finished_requests,
    )


def with_machine_defaults(config: Configuration) -> Configuration:
    """Fills in the settings whose defaults depend on this machine."""
    settings = config.settings
    target = choose_target(settings.kernel_target)
    found = {"backend": "native", "kernel_target": target}
    found = {name: value for name, value in found.items() if getattr(settings, name) != value}
    threads = {} if settings.num_threads else {"num_threads": machine.default_threads()}
    return config.with_values({**found, **threads}, "default for this machine")


class Runtime:
    """A loaded model and its running engine."""

    def __init__(self, config: Configuration, model: Model, seq_len: int | None = None) -> None:
        """`seq_len` is the default of `max_seq_len`, where the caller knows its longest request."""
        started = time.perf_counter()
        for name, reason in config.not_applied().items():
            logger.warning("%s is not applied: %s", name, reason)
        self.model = model
        config = with_machine_defaults(config)
        settings = config.settings
        length = model_seq_len(config, model.spec, seq_len)
        program, source = _open_weights(model, settings)
        cache = settings.kv_cache_config
        hashed = HashingSource(source) if cache.disk_cache_size else None
        layout = WeightLayout(program, hashed or source, settings.dtype)
        self.dtype, self.weight_bytes = layout.dtype, layout.size
        size = block_bytes(model.spec, cache)
        self.host_budget = size_host_tier(config, size)
        self.budget = size_cache(
            config,
            size,
            layout.size,
            scratch_bytes(program, settings),
            machine.available_memory(),
            self.host_budget.bytes if self.host_budget else 0,
        )
        if self.host_budget:
            logger.info("Host tier: %s", self.host_budget)
        self.max_seq_len = fit_seq_len(config, length, self.budget)
        if settings.max_seq_len is None:
            origin = "default for this model, cache and workload"
            config = config.with_values({"max_seq_len": self.max_seq_len}, origin)
        self.config = config

        blocks = self.budget.blocks, self.host_budget.blocks if self.host_budget else 0
        store = open_disk_store(config, size)
        try:
            backend = NativeBackend(program, layout, settings, *blocks)
        except BaseException:
            if store:
                store.close()
            raise
        self._identity, self.disk = b"", None  # blocks in memory never meet another model's
        if store and hashed:
            dtypes = [place.dtype for place in layout.places.values()]
            numerics = f"native {NUMERICS_VERSION}"
            self._identity = cache_identity(model.spec, cache, numerics, dtypes, hashed.digest())
            self.disk = start_disk_tier(store, backend.memory, self._identity)
        on_disk = self.disk.has if self.disk else None
        tiers = Tiers(
            cache.tokens_per_block, *blocks, on_disk, cache.secondary_offload_min_priority
        )
        scheduler = Scheduler(_policy(settings), Cache(tiers))
        lower_tiers = LowerTiers(backend.memory, self.disk)
        self.engine = Engine(scheduler, backend, lower_tiers, model.spec.vocab_size)
        self._process = os.getpid()
        if settings.print_iter_log:
            self.engine.observers.append(_log_step)
        self.thread = EngineThread(self.engine)
        self.request_ids = itertools.count()
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self.load_seconds = time.perf_counter() - started
        logger.info(
            "Loaded %s in %.2f s: %s weights, %s kernels, num_threads %s",
            *(settings.model, self.load_seconds, self.dtype, settings.kernel_target),
            settings.num_threads,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close(hurry=isinstance(error, KeyboardInterrupt))

    def close(self, hurry: bool = False) -> None:
        """Aborts every request and flushes the disk tier, in a hurry for a moment only."""
        self.thread.stop()
        if self.disk and os.getpid() == self._process:
            self.disk.close(hurry)

    def root_for(self, salt: str | None) -> bytes | None:
        reuse = self.config.settings.kv_cache_config.enable_block_reuse
        return root_key(self._identity, salt) if reuse else None

    def seed_for(self, seed: int | None, request_id: int, choice: int) -> int:
        """Each of a request's completions draws from a stream of its own."""
        key = (self._seed, request_id) if seed is None else (seed, choice)
        return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")

    def refusal(self, prompt_tokens: int, output_tokens: int = 1) -> str | None:
        """Why a request of this size can never run, if it cannot."""
        settings, total = self.config.settings, prompt_tokens + output_tokens
        size = f"a prompt of {prompt_tokens} tokens with {output_tokens} more for its output"
        if total > self.budget.tokens == self.max_seq_len:
            return (
                f"{size} does not fit the KV cache, which holds {self.budget.tokens} tokens;"
                f" {context_cure(self.config, self.budget)}"
            )
        if total > self.max_seq_len:
            return f"{size} is over max_seq_len ({self.max_seq_len}); shorten it or raise that"
        if prompt_tokens > settings.max_num_tokens and not settings.enable_chunked_prefill:
            return (
                f"a prompt of {prompt_tokens} tokens is over max_num_tokens"
                f" ({settings.max_num_tokens}); raise that, or set enable_chunked_prefill"
            )
        return None
