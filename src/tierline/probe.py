"""For Tierline's own tests and benchmarks: an LLM's runtime, and the parts behind its face.

This is no part of the public API, and nothing else in the package may import it.
"""

from collections.abc import Callable
from typing import TypeVar

from tierline.backends.interface import RankBackend
from tierline.llm.llm import LLM
from tierline.runtime import Runtime
from tierline.runtime.workers.local import LocalWorker
from tierline.runtime.workers.runner import ModelRunner
from tierline.storage.store import BlockStore
from tierline.storage.tiers import DiskTier, StoreTier

T = TypeVar("T")


def runtime_of(llm: LLM) -> Runtime:
    """Take it before the LLM shuts down. Its `loaded` and `stats()` stay readable afterwards."""
    return llm._running()


class Probe:
    """For what no caller may do: replace a part, break it, or look at its memory."""

    def __init__(self, llm: LLM) -> None:
        self._parts = runtime_of(llm)._parts
        # Each step goes to `engine.backend`, which may be replaced while nothing runs.
        self.engine = self._parts.thread.engine

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the engine's thread between two steps, and waits for it."""
        return self._parts.thread.call(function)

    @property
    def is_local(self) -> bool:
        """Whether the model runs in this process, which `backend` and `disk` need."""
        return isinstance(self._parts.workers, LocalWorker)

    @property
    def backend(self) -> RankBackend:
        return self._runner.backend

    @property
    def remote(self) -> StoreTier[BlockStore]:
        assert self._runner.remote is not None, "there is no remote tier"
        return self._runner.remote

    @property
    def disk(self) -> DiskTier:
        assert self._runner.disk is not None, "there is no disk tier"
        return self._runner.disk

    @property
    def _runner(self) -> ModelRunner:
        assert isinstance(self._parts.workers, LocalWorker), "the workers are other processes"
        return self._parts.workers.runner
