"""A worker for each of several ranks, each in a process of its own."""

import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierline.backends.interface import Cost, Draw, Outcome, Pending, StepCancelled
from tierline.cluster.placement import Placement
from tierline.config.resolve import Configuration
from tierline.core.plan import Plan
from tierline.core.transfers import Save, Transfer
from tierline.errors import EngineError
from tierline.model.parallel.layout import Layout
from tierline.runtime.cache_folder import absolute, folder_at
from tierline.runtime.disk_tier import namespace_of
from tierline.runtime.workers import messages
from tierline.runtime.workers.agreement import check_agreement
from tierline.runtime.workers.connection import Connection
from tierline.runtime.workers.messages import Status, Survey
from tierline.storage.block_file import name_of
from tierline.weights.model_files import ModelFiles

_HURRIED_SECONDS = 0.4
_RECENT_SAVES = 1 << 12


def _portable(config: Configuration, repository: ModelFiles) -> dict[str, Any]:
    """The settings as they read from any working folder, with the hub's revision pinned."""
    values = config.as_json()
    cache = values["kv_cache_config"]
    cache["remote_cache_url"] = config.settings.kv_cache_config.remote_cache_url  # with secrets
    values["model"] = repository.location
    values["revision"] = None if repository.is_local else repository.revision
    for block, name in ((values, "download_dir"), (cache, "disk_cache_path")):
        block[name] = block[name] and str(absolute(block[name]))
    return values | {"skip_tokenizer_init": True, "generation_config": "trtllm"}


class RemoteWorkers:
    def __init__(self, config: Configuration, repository: ModelFiles, layout: Layout) -> None:
        self._layout, self._settings = layout, _portable(config, repository)
        self._origins = dict(config.origins)
        self._connection = Connection(layout.size)
        self._running = self._closed = False
        self._arrivals: dict[int, list[int]] = {}
        self._recent: OrderedDict[bytes, None] = OrderedDict()  # saves that may still be queued

    def survey(self) -> list[Survey]:
        ask = self._connection.ask
        surveys = ask(messages.Open(self._settings, self._origins, self._layout), Survey)
        check_agreement(self._settings["model"], surveys, partial(ask, kind=messages.Digests))
        return surveys

    def prepare(self, placements: list[Placement]) -> list[bytes]:
        command = messages.Prepare(placements)
        return [reply.identity for reply in self._connection.ask(command, messages.Prepared)]

    def warm_up(self) -> list[int]:
        replies = self._connection.ask(messages.WarmUp(), messages.Warmed)
        return [reply.free_gpu_bytes for reply in replies]

    def begin(self, command: messages.Begin, on_failure: Callable[[str], None]) -> None:
        self._namespace = namespace_of(command.identity, 0)
        self._folder = folder_at(self._settings["kv_cache_config"]["disk_cache_path"] or "")
        self._connection.on_failure = on_failure
        self._connection.ask(command, messages.Done)
        self._running = True

    def start(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None = None
    ) -> Pending:
        self._connection.send(messages.Step(plan, list(draws), logits is not None))
        return partial(self._collect, len(draws), logits)

    def cancel(self) -> None:
        self._connection.interrupt()

    def when_told_to_stop(self, stop: Callable[[], None]) -> None:
        self._connection.on_stop = stop

    def on_disk(self, key: bytes) -> bool:
        """Judges by rank 0, which is on this host. The load tells whether all have their part."""
        path = self._folder.path_of(name_of(self._namespace, key))
        return key in self._recent or os.access(path, os.F_OK)

    def move(self, transfers: Sequence[Transfer], loaded: Callable[[int, int], None]) -> None:
        self._recent.update((t.key, None) for t in transfers if isinstance(t, Save))
        while len(self._recent) > _RECENT_SAVES:
            self._recent.popitem(last=False)
        self._connection.on_arrived = partial(self._on_load, loaded)
        self._connection.send(messages.Move.of(transfers))

    def take_profiles(self) -> list[list[Cost]]:
        return [reply.costs for reply in self._connection.ask(messages.Profile(), messages.Costs)]

    def statuses(self) -> list[Status]:
        return list(self._connection.statuses)

    def close(self, hurry: bool) -> None:
        if self._closed:
            return
        self._closed, connection, flushed = True, self._connection, False
        deadline = time.monotonic() + _HURRIED_SECONDS if hurry else None
        try:
            with contextlib.suppress(EngineError):
                if self._running:
                    connection.send(messages.Close(hurry))
                    flushed = all(self._is_done(r, deadline) for r in range(self._layout.size))
        finally:
            connection.close(hurry or not flushed)

    def _is_done(self, rank: int, deadline: float | None) -> bool:
        """Passes over the answers to steps that were cancelled."""
        while not isinstance(self._connection.answer(rank, deadline), messages.Done):
            if deadline and time.monotonic() > deadline:
                return False
        return True

    def _collect(self, count: int, logits: NDArray[np.float32] | None) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        for rank in self._layout.ranks_of(self._layout.stages - 1):
            if not isinstance(drawn := self._connection.answer(rank), messages.Drawn):
                raise StepCancelled
            outcomes.update(drawn.outcomes)
            if logits is not None and drawn.outcomes:
                rows = np.frombuffer(drawn.logits, np.float32).reshape(len(drawn.outcomes), -1)
                logits.reshape(count, -1)[[index for index, _ in drawn.outcomes]] = rows
        return [outcomes[index] for index in range(count)]

    def _on_load(self, loaded: Callable[[int, int], None], arrived: messages.Arrived) -> None:
        counts = self._arrivals.setdefault(arrived.request_id, [])
        counts.append(arrived.blocks)
        if len(counts) == self._layout.size:
            loaded(arrived.request_id, min(self._arrivals.pop(arrived.request_id)))
