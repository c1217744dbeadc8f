"""A worker's part of a model: its weights, its backend and its share of every tier."""

import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierline import machine
from tierline.backends.choice import backend_factory
from tierline.backends.interface import Draw, Outcome
from tierline.cluster.placement import Placement
from tierline.cluster.transport.mesh import Mesh
from tierline.config.resolve import Configuration
from tierline.core.plan import Plan
from tierline.core.transfers import Transfer
from tierline.model.parallel.layout import Layout
from tierline.runtime.disk_tier import cache_identity, namespace_of, open_disk_store
from tierline.runtime.model import Weights
from tierline.runtime.remote_tier import CLOSING_SECONDS, has_remote_tier
from tierline.runtime.workers.agreement import files_digest, model_digest
from tierline.runtime.workers.messages import Begin, Status, Survey
from tierline.storage.disk import DiskStore
from tierline.storage.store import BlockStore
from tierline.storage.tiers import DiskTier, LowerTiers, StoreTier
from tierline.weights.hashing import HashingSource


class ModelRunner:
    """Call `survey`, `prepare`, the backend's `warm_up` and `begin`, and `close` in any case."""

    def __init__(
        self,
        config: Configuration,
        weights: Weights,
        layout: Layout,
        mesh: Mesh | None = None,
        remote_store: BlockStore | None = None,
    ) -> None:
        """It closes `remote_store` with the rest."""
        settings = config.settings
        self.weights = weights
        self.disk: DiskTier | None = None
        self.remote: StoreTier[BlockStore] | None = None
        self._config, self._mesh, self._rank = config, mesh, mesh.rank if mesh else 0
        hashing = settings.kv_cache_config.disk_cache_size or has_remote_tier(config)
        self._hashed = HashingSource(weights.source) if hashing else None
        source, make_backend = self._hashed or weights.source, backend_factory(settings.backend)
        self.backend = make_backend(weights.program, source, settings, layout, mesh)
        self._store: DiskStore | None = None
        self._remote_store = remote_store
        self._cpus_to_bind: tuple[int, ...] = ()

    @property
    def samples(self) -> bool:
        return bool(self.backend.program.head)

    def survey(self) -> Survey:
        return Survey(
            host=socket.gethostname(),
            node=self._mesh.node if self._mesh else 0,
            processors=machine.processors(),
            memory=machine.available_memory(),
            gpus=machine.visible_gpus(),
            needs=self.backend.needs,
            model_digest=model_digest(self.weights) if self._mesh else b"",
            files_digest=files_digest(self.weights) if self._mesh else b"",
        )

    def prepare(self, placement: Placement) -> bytes:
        """Loads the weights. Returns their identity, if a tier outlives the process."""
        self._store = open_disk_store(self._config)
        self._cpus_to_bind = placement.cpus
        with machine.bound_to(placement.cpus):  # so the weights land in the rank's NUMA node
            self.backend.load(placement.threads)
        if self._hashed is None:
            return b""
        block_tokens = self._config.settings.kv_cache_config.tokens_per_block
        return cache_identity(self.backend, block_tokens, self._hashed.digest())

    def begin(self, command: Begin) -> None:
        with machine.bound_to(self._cpus_to_bind):  # the compute threads inherit the binding
            memory = self.backend.allocate(command.blocks, command.host_blocks)
        namespace = namespace_of(command.identity, self._rank)
        if self._store:
            self.disk = DiskTier(self._store, memory, namespace)
        if self._remote_store:
            self.remote = StoreTier(self._remote_store, memory, namespace, CLOSING_SECONDS)
        self._lower_tiers = LowerTiers(memory, self.disk, self.remote)

    def run(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None
    ) -> list[Outcome | None]:
        """Always call this on one thread, which stays bound to the rank's CPUs."""
        if self._cpus_to_bind:
            machine.bind(self._cpus_to_bind)
            self._cpus_to_bind = ()
        return self.backend.run(plan, draws if self.samples else (), logits)

    def move(self, transfers: Sequence[Transfer], loaded: Callable[[int, int], None]) -> None:
        self._lower_tiers.apply(transfers, loaded)

    def peaks(self) -> tuple[int, int]:
        """The most memory that it has had, on the host and on its GPU."""
        return machine.peak_memory(), self.backend.device_peak_bytes()

    def status(self, peak_bytes: int = 0, device_peak_bytes: int = 0) -> Status:
        status = Status(peak_bytes, device_peak_bytes)
        if disk := self.disk:
            counts = disk.store.totals.blocks, disk.blocks_at_start, disk.others_at_start
            status = Status(peak_bytes, device_peak_bytes, replace(disk.store.counters), *counts)
        if self.remote:
            status.remote = replace(self.remote.store.counters)
        return status

    def close(self, hurry: bool) -> None:
        with ExitStack() as stack:
            stack.callback(self.backend.close)
            for tier, store in (self.remote, self._remote_store), (self.disk, self._store):
                if tier:
                    stack.callback(tier.close, hurry)
                elif store:
                    stack.callback(store.close)
