"""One rank's part of a model: its weights, its backend and its share of every tier."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tierline import machine
from tierline.backends.interface import Draw, Outcome
from tierline.backends.native import backend as native
from tierline.backends.native.packing import WeightLayout
from tierline.backends.native.targets import choose_target
from tierline.cluster.mesh import Mesh
from tierline.cluster.placement import Placement
from tierline.config.resolve import Configuration
from tierline.core.plan import Plan
from tierline.core.transfers import Transfer
from tierline.model.layout import Layout
from tierline.model.sharding import shard
from tierline.runtime.disk_tier import cache_identity, namespace_of, open_disk_store
from tierline.runtime.model import Weights
from tierline.runtime.ranks.agreement import files_digest, model_digest
from tierline.runtime.ranks.messages import Status, Survey
from tierline.storage.disk import DiskStore
from tierline.storage.tiers import DiskTier, LowerTiers
from tierline.weights.hashing import HashingSource


class Rank:
    """Call `survey`, `prepare` and `begin` in that order, and `close` in any case."""

    def __init__(
        self, config: Configuration, weights: Weights, layout: Layout, mesh: Mesh | None = None
    ) -> None:
        settings = config.settings
        self.weights = weights
        self.disk: DiskTier | None = None
        self._config, self._mesh, self._number = config, mesh, mesh.rank if mesh else 0
        self._program = shard(weights.program, layout, self._number)
        self._target = choose_target(settings.kernel_target)
        hashing = settings.kv_cache_config.disk_cache_size
        self._hashed = HashingSource(weights.source) if hashing else None
        self._places = WeightLayout(self._program, self._hashed or weights.source, settings.dtype)
        self._block_bytes = native.block_bytes(self._program, settings.kv_cache_config)
        self._store: DiskStore | None = None
        self._cpus_to_bind: tuple[int, ...] = ()

    @property
    def samples(self) -> bool:
        return bool(self._program.head)

    def survey(self) -> Survey:
        return Survey(
            host=socket.gethostname(),
            node=self._mesh.node if self._mesh else 0,
            processors=machine.processors(),
            memory=machine.available_memory(),
            gpus=machine.visible_gpus(),
            kernel_target=self._target,
            dtype=self._places.dtype,
            weight_bytes=self._places.size,
            scratch_bytes=native.scratch_bytes(self._program, self._config.settings),
            block_bytes=self._block_bytes,
            model_digest=model_digest(self.weights) if self._mesh else b"",
            files_digest=files_digest(self.weights) if self._mesh else b"",
        )

    def prepare(self, placement: Placement, blocks: int, host_blocks: int) -> bytes:
        """Loads the weights. Returns their identity, if there is a disk tier."""
        own = {"num_threads": placement.threads, "kernel_target": self._target}
        settings = self._config.settings.model_copy(update=own)
        self._store = open_disk_store(self._config)
        library = self._mesh.library() if self._mesh else None
        # The pool's threads inherit the binding, and the weights land in their NUMA node.
        with machine.bound_to(placement.cpus):
            self.backend = native.NativeBackend(
                self._program, self._places, settings, blocks, host_blocks, library
            )
        self._cpus_to_bind = placement.cpus
        if self._hashed is None:
            return b""
        dtypes = [place.dtype for place in self._places.places.values()]
        numerics, cache = f"native {native.NUMERICS_VERSION}", settings.kv_cache_config
        return cache_identity(self._program.spec, cache, numerics, dtypes, self._hashed.digest())

    def begin(self, identity: bytes) -> None:
        if self._store:
            namespace = namespace_of(identity, self._number)
            self.disk = DiskTier(self._store, self.backend.memory, namespace)
        self._lower_tiers = LowerTiers(self.backend.memory, self.disk)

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

    def status(self, peak_bytes: int = 0) -> Status:
        if (disk := self.disk) is None:
            return Status(peak_bytes)
        counts = disk.store.totals.blocks, disk.blocks_at_start, disk.others_at_start
        return Status(peak_bytes, replace(disk.store.counters), *counts)

    def close(self, hurry: bool) -> None:
        if self.disk:
            self.disk.close(hurry)
        elif self._store:
            self._store.close()
