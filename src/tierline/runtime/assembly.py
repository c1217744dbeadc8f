"""Puts the parts together: loads the weights and starts the engine."""

import hashlib
import itertools
import logging
import secrets
import time

from tierline import machine
from tierline.backends.native.backend import NativeBackend, block_bytes, scratch_bytes
from tierline.backends.native.packing import WeightLayout
from tierline.backends.native.targets import choose_target
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.core.scheduler import Policy, Scheduler
from tierline.engine.loop import Engine, StepRecord
from tierline.engine.thread import EngineThread
from tierline.model.decoder import record
from tierline.model.program import Program
from tierline.runtime.budget import fit_seq_len, model_seq_len, size_cache
from tierline.runtime.model import Model
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.dummy import DummyWeights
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
        block_tokens=settings.kv_cache_config.tokens_per_block,
        max_batch_size=settings.max_batch_size,
        max_num_tokens=settings.max_num_tokens,
        chunk_prompts=settings.enable_chunked_prefill,
        reuse_blocks=settings.kv_cache_config.enable_block_reuse,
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
        layout = WeightLayout(program, source, settings.dtype)
        self.dtype, self.weight_bytes = layout.dtype, layout.size
        self.budget = size_cache(
            config,
            block_bytes(model.spec, settings.kv_cache_config),
            layout.size,
            scratch_bytes(program, settings),
            machine.available_memory(),
        )
        self.max_seq_len = fit_seq_len(config, length, self.budget)
        if settings.max_seq_len is None:
            origin = "default for this model, cache and workload"
            config = config.with_values({"max_seq_len": self.max_seq_len}, origin)
        self.config = config

        backend = NativeBackend(program, layout, settings, self.budget.blocks)
        scheduler = Scheduler(_policy(settings), self.budget.blocks)
        self.engine = Engine(scheduler, backend, model.spec.vocab_size)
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
                f" {self.budget.cure}"
            )
        if total > self.max_seq_len:
            return f"{size} is over max_seq_len ({self.max_seq_len}); shorten it or raise that"
        if prompt_tokens > settings.max_num_tokens and not settings.enable_chunked_prefill:
            return (
                f"a prompt of {prompt_tokens} tokens is over max_num_tokens"
                f" ({settings.max_num_tokens}); raise that, or set enable_chunked_prefill"
            )
        return None
