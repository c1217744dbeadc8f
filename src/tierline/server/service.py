"""What the routes share: the engine, the slots in its queue, and whether it takes work."""

import asyncio
import contextlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tierline import machine
from tierline.runtime import Runtime
from tierline.server.errors import ApiError
from tierline.server.metrics import Metrics
from tierline.server.options import ServerOptions
from tierline.server.parsing import Parser
from tierline.server.preprocess import Preprocessor
from tierline.server.recording import TraceRecorder
from tierline.server.responses.store import ResponseStore
from tierline.text.grammar.compiler import Compiler

SHUTTING_DOWN = "the server is shutting down"
_CPUS_FOR_A_LANE = 8  # so slow grammars take about an eighth of a large machine


class Service:
    """Belongs to the event loop, but for `wake`."""

    def __init__(
        self, runtime: Runtime, options: ServerOptions, recorder: TraceRecorder | None = None
    ) -> None:
        self.runtime, self.options, self.recorder = runtime, options, recorder
        lanes = max(1, len(machine.allowed_cpus()) // _CPUS_FOR_A_LANE)
        self.compiler = Compiler(lanes)
        self.preprocessor = Preprocessor(runtime, options, self.compiler)
        self.parser = Parser(options.strict_requests)
        self.responses = ResponseStore(options.response_store_size)
        self.metrics = Metrics(runtime, options.served_model_name[0])
        self.draining = False
        self.capacity = runtime.loaded.settings.max_batch_size + options.max_queued_requests
        self.slots_taken = 0
        # More threads would only take the interpreter's lock from the engine and the event loop.
        self.medium_worker, self.bulk_worker = ThreadPoolExecutor(lanes + 1), ThreadPoolExecutor(1)
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._posted = False

    def trouble(self) -> str | None:
        failure = self.runtime.failure
        if (seconds := self.runtime.seconds_without_progress()) > self.options.stall_timeout:
            return failure or f"the engine has not finished a step for {seconds:.0f} seconds"
        return failure or (SHUTTING_DOWN if self.draining else None)

    def admit(self, slots: "QueueSlots") -> None:
        if trouble := self.trouble():
            raise ApiError(trouble, status=503)
        slots.hold(1)

    def wake(self, event: asyncio.Event) -> None:
        """Sets the event from the engine's thread. A whole step's events take one system call."""
        self._due.append(event)
        if not self._posted:
            self._posted = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._set_due)

    def _set_due(self) -> None:
        self._posted = False
        while self._due:
            self._due.popleft().set()


class Caller(NamedTuple):
    service: Service
    owner: int  # which API key it has


class QueueSlots:
    """One request's. It keeps them until its reply is sent, so unread replies are bounded too."""

    def __init__(self, service: Service) -> None:
        self._service, self._held = service, 0

    def hold(self, count: int) -> None:
        service = self._service
        if count > service.capacity:
            raise ApiError(f"{count} choices are more than the server holds ({service.capacity})")
        if service.slots_taken - self._held + count > service.capacity:
            message = "the queue is full; try again, or raise --max-queued-requests"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        service.slots_taken += count - self._held
        self._held = count
