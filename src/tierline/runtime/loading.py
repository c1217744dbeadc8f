"""Loads a model: starts the workers, sizes the cache and starts the engine."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tierline.backends.interface import Needs
from tierline.config.resolve import Configuration
from tierline.config.sizes import format_size
from tierline.core.cache import Cache, Tiers
from tierline.core.scheduler import Scheduler
from tierline.engine.loop import Engine, StepRecord
from tierline.engine.remote_tier import RemoteTier
from tierline.engine.thread import EngineThread
from tierline.model.parallel.layout import Layout, choose_layout
from tierline.model.work import token_work
from tierline.runtime import cache_sizing, disk_tier, gpu_cache_sizing, world
from tierline.runtime.cache_folder import absolute
from tierline.runtime.cache_groups import CacheGroups
from tierline.runtime.cache_sizing import TierSize
from tierline.runtime.defaults import preflight, with_found
from tierline.runtime.drafting import Drafting
from tierline.runtime.loaded import DiskInfo, Loaded, WorkerInfo, log_loaded
from tierline.runtime.model import Model
from tierline.runtime.remote_tier import open_remote_store
from tierline.runtime.scheduling import pacer_of, policy_of
from tierline.runtime.workers.interface import Workers
from tierline.runtime.workers.local import LocalWorker
from tierline.runtime.workers.messages import Begin, Survey
from tierline.runtime.workers.remote import RemoteWorkers
from tierline.runtime.workers.runner import ModelRunner
from tierline.storage.remote.look_ups import LookUps

if TYPE_CHECKING:
    from tierline.storage.remote.store import RemoteStore

logger = logging.getLogger(__name__)


class Remote(NamedTuple):
    """The driver's own way to the remote tier. A worker in its process shares the store."""

    store: "RemoteStore"
    look_ups: LookUps


class Parts(NamedTuple):
    """What a Runtime is made of."""

    loaded: Loaded
    workers: Workers
    thread: EngineThread
    identity: bytes  # covers all that a block's bytes depend on but its tokens
    local_ranks: Sequence[int]  # those on rank 0's host, which share one disk tier's folder
    remote: Remote | None


def load(config: Configuration, model: Model, seq_len: int | None) -> Parts:
    """Makes every check that it can before it reads weights, and leaves nothing if it fails."""
    started, config = time.perf_counter(), preflight(config)
    layout = choose_layout(config, model.spec)
    length = cache_sizing.model_seq_len(config, model.spec, seq_len)
    # longrope depends on it, so the workers get the value that reports will show.
    sized = config.with_values({"max_seq_len": length}, config.origin("max_seq_len"))
    weights = model.open_weights(sized.settings)
    for notice in weights.notices:
        logger.warning("%s", notice)
    drafting = Drafting(config, model, length)
    with ExitStack() as on_failure:
        if store := open_remote_store(config):
            on_failure.callback(store.close)
        workers: Workers = (
            LocalWorker(ModelRunner(sized, weights, layout, remote_store=store))
            if layout.size == 1
            else RemoteWorkers(sized, model.repository, layout)
        )
        on_failure.callback(workers.close, hurry=True)
        loader = _Loader(config, model, layout, workers, drafting)
        loader.load_weights(length)
        parts = loader.start_engine(started, token_work(weights.program), store)
        on_failure.pop_all()
    log_loaded(parts.loaded)
    return parts


class _Loader:
    """Surveys the workers when it is made. Then call `load_weights` and `start_engine`."""

    def __init__(
        self,
        config: Configuration,
        model: Model,
        layout: Layout,
        workers: Workers,
        drafting: Drafting,
    ) -> None:
        self._drafting = drafting
        self._config, self._model, self._layout, self._workers = config, model, layout, workers
        self._surveys = surveys = workers.survey()
        world.check_devices(surveys)
        self._needs = [survey.needs for survey in surveys]
        self._on_gpu = self._needs[0].gpu is not None
        self._groups = CacheGroups.of(self._needs[0].tables, config.settings)
        has_state = self._groups.recurrent is not None
        self._not_applied = config.not_applied(model.spec.has_experts, has_state)
        self._not_applied |= config.not_applied_on(self._on_gpu)
        for name, reason in self._not_applied.items():
            logger.warning("%s is not applied: %s", name, reason)
        _log_expanded(self._needs)
        threads = None if self._on_gpu else config.settings.num_threads
        self._placements = world.place_ranks(surveys, threads)
        self._disk_blocks = disk_tier.size_disk_tier(config, _block_bytes_by_host(surveys))

    def load_weights(self, length: int) -> None:
        """Sizes what it can before any worker loads its weights. Only a GPU's first tier waits."""
        config, needs, hosts = self._config, self._needs, world.host_demands(self._surveys)
        hosts[0] = replace(hosts[0], draft_bytes=self._drafting.bytes)
        groups, block_bytes = self._groups, max(worker.block_bytes for worker in needs)
        self._host_tier = cache_sizing.size_host_tier(config, groups, block_bytes, self._on_gpu)
        self._host_blocks = host_blocks = self._host_tier.blocks if self._host_tier else 0
        if self._on_gpu:
            cache_sizing.check_host_memory(config, hosts, host_blocks)
            gpu_cache_sizing.check_utilization(config, needs)
        else:
            tier = cache_sizing.size_cache(config, groups, block_bytes, hosts, host_blocks)
            self._settle(tier, length)
        identities = self._workers.prepare(self._placements)
        self._identity = disk_tier.joint_identity(identities, self._layout)
        self._free_gpu_bytes = free = self._workers.warm_up()
        if self._on_gpu:
            self._settle(gpu_cache_sizing.size_gpu_cache(config, groups, needs, free), length)

    def start_engine(
        self, load_started: float, token_work: int, store: "RemoteStore | None"
    ) -> Parts:
        workers, settings = self._workers, self._config.settings
        cache, blocks = settings.kv_cache_config, (self._primary_tier.blocks, self._host_blocks)
        on_disk = workers.on_disk if self._disk_blocks else None
        remote = remote_tier = None
        if store:
            remote = Remote(store, LookUps(store, disk_tier.namespace_of(self._identity, 0)))
            link = store.connection
            remote_tier = RemoteTier(remote.look_ups, lambda: link.is_up, cache.tokens_per_block)
        lowest = cache.secondary_offload_min_priority
        tiers = Tiers(cache.tokens_per_block, *blocks, on_disk, lowest, remote_tier)
        scheduler = Scheduler(
            policy_of(settings), Cache(tiers), self._groups.tables, self._groups.recurrent
        )
        local_ranks = world.ranks_by_host(self._surveys)[0]
        pacer = pacer_of(settings, token_work, self._on_gpu)
        speculator = self._drafting.start([self._placements[rank] for rank in local_ranks])
        vocab_size = self._model.spec.vocab_size
        engine = Engine(
            scheduler, workers, workers.move, vocab_size, pacer, speculator, remote_tier
        )
        if settings.print_iter_log:
            engine.observers.append(_log_step)
        thread = EngineThread(engine)
        try:
            workers.begin(Begin(self._identity, *blocks), thread.fail)
            loaded = self._describe(time.perf_counter() - load_started)
        except BaseException:
            thread.stop()
            raise
        return Parts(loaded, workers, thread, self._identity, local_ranks, remote)

    def _settle(self, primary_tier: TierSize, length: int) -> None:
        """Fixes the settings in effect."""
        config, self._primary_tier = self._config, primary_tier
        if description := str(self._groups):
            logger.info("Cache groups: %s", description)
        if self._host_tier:
            logger.info("Host tier: %s", self._host_tier)
        self._max_seq_len = cache_sizing.fit_seq_len(config, length, primary_tier)
        if config.settings.max_seq_len is None:
            origin = "default for this model, cache and workload"
            config = config.with_values({"max_seq_len": self._max_seq_len}, origin)
        if config.settings.backend == "native":
            config = with_found(config, kernel_target=self._needs[0].kernels)
        self._config = with_found(
            config,
            num_threads=self._placements[0].threads,
            gpus_per_node=world.inferred_gpus_per_node(self._surveys),
        )

    def _describe(self, load_seconds: float) -> Loaded:
        layout, statuses = self._layout, self._workers.statuses()
        workers = (
            WorkerInfo(survey.host, layout.stage_layers[layout.place(rank).stage], needs, placement)
            for rank, (survey, needs, placement) in enumerate(
                zip(self._surveys, self._needs, self._placements, strict=True)
            )
        )
        path = self._config.settings.kv_cache_config.disk_cache_path
        disk = DiskInfo(
            path=absolute(path) if path and self._disk_blocks else None,
            blocks=self._disk_blocks,
            blocks_at_start=min(status.blocks_at_start for status in statuses),
            others_at_start=statuses[0].others_at_start,
        )
        return Loaded(
            config=self._config,
            not_applied=self._not_applied,
            workers=tuple(workers),
            max_seq_len=self._max_seq_len,
            primary_tier=self._primary_tier,
            host_tier=self._host_tier,
            disk_tier=disk,
            free_gpu_memory_fraction=self._free_fraction(),
            load_seconds=load_seconds,
        )

    def _free_fraction(self) -> float:
        if not self._on_gpu or gpu_cache_sizing.applies_free_fraction(self._config):
            return self._config.settings.kv_cache_config.free_gpu_memory_fraction
        each = zip(self._needs, self._free_gpu_bytes, strict=True)
        return max(self._primary_tier.blocks * needs.block_bytes / free for needs, free in each)


def _block_bytes_by_host(surveys: Sequence[Survey]) -> list[list[int]]:
    hosts = world.ranks_by_host(surveys)
    return [[surveys[rank].needs.block_bytes for rank in ranks] for ranks in hosts]


def _log_expanded(needs: Sequence[Needs]) -> None:
    if names := dict.fromkeys(name for each in needs for name in each.expanded_formats):
        logger.warning(
            "Weights in %s are dequantised as they load, and then take %s of memory",
            *(", ".join(names), format_size(sum(each.expanded_bytes for each in needs))),
        )


def _log_step(step: StepRecord) -> None:
    logger.info(
        "Step of %.2f ms: %d prompt tokens of %d requests, %d generating, %d finished",
        (step.ended_ns - step.started_ns) / 1e6,
        *(step.prefill_tokens, step.prefill_requests, step.decode_requests),
        step.finished_requests,
    )
