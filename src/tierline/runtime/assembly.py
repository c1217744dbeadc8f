"""Puts the parts together: starts the ranks, sizes the cache and starts the engine."""

import hashlib
import itertools
import logging
import os
import secrets
import time
from typing import Self

from tierline import machine
from tierline.backends.native.targets import choose_target
from tierline.cluster.placement import place
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.core.cache import Cache, Tiers
from tierline.core.keys import root_key
from tierline.core.scheduler import Policy, Scheduler
from tierline.engine.loop import Engine, StepRecord
from tierline.engine.thread import EngineThread
from tierline.model.layout import choose_layout
from tierline.runtime import budget, disk_tier, world
from tierline.runtime.model import Model
from tierline.runtime.ranks.interface import Ranks
from tierline.runtime.ranks.local import LocalRank
from tierline.runtime.ranks.rank import Rank
from tierline.runtime.ranks.remote import RemoteRanks

logger = logging.getLogger(__name__)

_MACHINE_DEFAULT = "default for this machine"


def _policy(settings: Settings) -> Policy:
    return Policy(
        max_batch_size=settings.max_batch_size,
        max_num_tokens=settings.max_num_tokens,
        chunk_prompts=settings.enable_chunked_prefill,
        wait_for_prefixes=settings.scheduler_config.enable_prefix_aware_scheduling,
        reserve_outputs=settings.scheduler_config.capacity_scheduler_policy != "MAX_UTILIZATION",
        plans_in_flight=settings.pipeline_parallel_size,
    )


def _log_step(step: StepRecord) -> None:
    logger.info(
        "Step of %.2f ms: %d prompt tokens of %d requests, %d generating, %d finished",
        (step.ended_ns - step.started_ns) / 1e6,
        *(step.prompt_tokens, step.prompt_requests, step.generating_requests),
        step.finished_requests,
    )


def _with_found(config: Configuration, **found: object) -> Configuration:
    new = {name: value for name, value in found.items() if config.value(name) in (None, "auto")}
    return config.with_values(new, _MACHINE_DEFAULT)


def with_machine_defaults(config: Configuration) -> Configuration:
    """Fills in the settings whose defaults depend on this machine, as far as one rank's do."""
    config = _with_found(config, backend="native")
    if config.settings.world_size > 1:
        return config
    [placement] = place([machine.processors()], None)
    target = choose_target(config.settings.kernel_target)
    return _with_found(config, kernel_target=target, num_threads=placement.threads)


class Runtime:
    """A loaded model and its running engine."""

    def __init__(self, config: Configuration, model: Model, seq_len: int | None = None) -> None:
        """`seq_len` is the default of `max_seq_len`, where the caller knows its longest request."""
        started, settings = time.perf_counter(), config.settings
        world.check_world(settings)
        self.not_applied = config.not_applied(has_experts=model.spec.mixture is not None)
        for name, reason in self.not_applied.items():
            logger.warning("%s is not applied: %s", name, reason)
        self.model, self.layout = model, choose_layout(config, model.spec)
        length = budget.model_seq_len(config, model.spec, seq_len)
        weights = model.open_weights(settings)
        if weights.unused:
            logger.warning(
                "config.json has no use for %d of the checkpoint's tensors, such as %s",
                *(len(weights.unused), weights.unused[0]),
            )

        self._process = os.getpid()
        self.ranks: Ranks = (
            LocalRank(Rank(config, weights, self.layout))
            if self.layout.size == 1
            else RemoteRanks(config, model.repository, self.layout)
        )
        try:
            self._plan(config, length)
            self._start()
        except BaseException:
            self.ranks.close(hurry=True)
            raise
        self.request_ids = itertools.count()
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self.load_seconds = time.perf_counter() - started
        logger.info(
            "Loaded %s in %.2f s: %s weights, %s kernels, num_threads %s%s",
            *(settings.model, self.load_seconds, self.dtype, self.surveys[0].kernel_target),
            self.placements[0].threads,
            f", {self.layout.size} ranks" if self.layout.size > 1 else "",
        )

    def _plan(self, config: Configuration, length: int) -> None:
        """Decides threads and sizes for all ranks, before any of them loads its weights."""
        self.surveys = surveys = self.ranks.survey()
        self.placements = world.place_ranks(surveys, config.settings.num_threads)
        self.dtype, self.weight_bytes = surveys[0].dtype, max(s.weight_bytes for s in surveys)
        block_bytes = max(survey.block_bytes for survey in surveys)
        self.host_budget = budget.size_host_tier(config, block_bytes)
        host_blocks = self.host_budget.blocks if self.host_budget else 0
        self.budget = budget.size_cache(
            config, block_bytes, world.host_demands(surveys), host_blocks
        )
        if self.host_budget:
            logger.info("Host tier: %s", self.host_budget)
        by_host = [[surveys[r].block_bytes for r in own] for own in world.ranks_by_host(surveys)]
        self.disk_blocks = disk_tier.size_disk_tier(config, by_host)
        self.max_seq_len = budget.fit_seq_len(config, length, self.budget)
        if config.settings.max_seq_len is None:
            origin = "default for this model, cache and workload"
            config = config.with_values({"max_seq_len": self.max_seq_len}, origin)
        self.config = _with_found(
            config,
            backend="native",
            kernel_target=surveys[0].kernel_target,
            num_threads=self.placements[0].threads,
            gpus_per_node=world.inferred_gpus_per_node(surveys),
        )

    def _start(self) -> None:
        ranks, settings = self.ranks, self.config.settings
        cache = settings.kv_cache_config
        blocks = self.budget.blocks, self.host_budget.blocks if self.host_budget else 0
        identities = ranks.prepare(self.placements, *blocks)
        self._identity = disk_tier.joint_identity(identities, self.layout)
        on_disk = ranks.on_disk if self.disk_blocks else None
        tiers = Tiers(
            cache.tokens_per_block, *blocks, on_disk, cache.secondary_offload_min_priority
        )
        scheduler = Scheduler(_policy(settings), Cache(tiers))
        self.engine = Engine(scheduler, ranks, ranks.move, self.model.spec.vocab_size)
        if settings.print_iter_log:
            self.engine.observers.append(_log_step)
        self.thread = EngineThread(self.engine)
        try:
            ranks.begin(self._identity, self.thread.fail)
        except BaseException:
            self.thread.stop()
            raise
        if self.disk_blocks:
            logger.info(
                "Disk tier: %s, with room for %d blocks. It holds %d for this model and settings",
                *(cache.disk_cache_path, self.disk_blocks),
                min(status.blocks_at_start for status in ranks.statuses()),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close(hurry=isinstance(error, KeyboardInterrupt))

    def close(self, hurry: bool = False) -> None:
        """Aborts every request and flushes the disk tier, in a hurry for a moment only."""
        if os.getpid() == self._process:
            self.thread.stop()
            self.ranks.close(hurry)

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
                f" {budget.context_cure(self.config, self.budget)}"
            )
        if total > self.max_seq_len:
            return f"{size} is over max_seq_len ({self.max_seq_len}); shorten it or raise that"
        if prompt_tokens > settings.max_num_tokens and not settings.enable_chunked_prefill:
            return (
                f"a prompt of {prompt_tokens} tokens is over max_num_tokens"
                f" ({settings.max_num_tokens}); raise that, or set enable_chunked_prefill"
            )
        return None
