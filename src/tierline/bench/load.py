"""Sends a workload to the engine, and times each request."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tierline.bench.dataset import Sample
from tierline.bench.metrics import Measurement
from tierline.config.sampling import SamplingParams
from tierline.errors import EngineError
from tierline.runtime.assembly import Runtime
from tierline.runtime.generation import Generation, submit
from tierline.runtime.reuse import SHARED, Reuse


@dataclass(frozen=True)
class Load:
    params: SamplingParams  # but for max_tokens, which each sample gives
    concurrency: int | None = None
    streaming: bool = False
    duration: float | None = None  # seconds after which no request starts
    reuse: Reuse = SHARED


@dataclass(slots=True)
class _Open:
    generation: Generation
    start: int = 0
    first_token: int | None = None


class ClosedLoop:
    """Keeps `concurrency` requests open, in the order given.

    A request is replaced on the engine's own thread, so its successor joins the very next step and
    no client thread competes for a core.
    """

    def __init__(self, runtime: Runtime, samples: Sequence[tuple[int, Sample]], load: Load) -> None:
        self.measurements: list[Measurement] = []  # in order of completion
        self.failures: dict[int, str] = {}
        self._runtime, self._samples, self._load = runtime, samples, load
        self._open: dict[int, _Open] = {}
        self._sent = 0
        self._deadline = float("inf")
        self._done = threading.Event()

    def run(self, show_progress: Callable[[int], None]) -> None:
        if self._load.duration:
            self._deadline = time.monotonic() + self._load.duration
        self._send(self._load.concurrency or len(self._samples))
        while not self._done.wait(0.25):
            show_progress(len(self.measurements) + len(self.failures))

    def _send(self, count: int) -> None:
        end = min(self._sent + count, len(self._samples))
        opened = {place: self._prepare(place) for place in range(self._sent, end)}
        self._sent = end
        self._open.update(opened)
        if not self._open:
            self._done.set()
        now = time.perf_counter_ns()
        for request in opened.values():
            request.start = now
        submit(self._runtime, [request.generation for request in opened.values()])

    def _prepare(self, place: int) -> _Open:
        (index, sample), params = self._samples[place], self._load.params
        own = {
            "max_tokens": sample.output_tokens,
            # By dataset row, so that the outputs do not depend on the load or the warm-up.
            "seed": (params.seed or 0) << 32 | index,
        }
        generation = Generation(
            self._runtime,
            sample.tokens,
            params.model_copy(update=own),
            streaming=self._load.streaming,
            on_progress=partial(self._hear, place),
            reuse=self._load.reuse,
        )
        return _Open(generation)

    def _hear(self, place: int) -> None:
        now, request = time.perf_counter_ns(), self._open[place]
        if self._load.streaming and request.first_token is None:
            request.first_token = now
        if not request.generation.finished:
            return
        del self._open[place]
        (index, sample), result = self._samples[place], request.generation.result()
        if result.error:
            self.failures[index] = result.error
        elif all(output.finish_reason != "abort" for output in result.outputs):
            outputs = [output.token_ids for output in result.outputs]
            times = request.start, request.first_token, now
            self.measurements.append(
                Measurement(index, len(sample.tokens), result.num_cached_tokens, outputs, *times)
            )
        try:
            self._send(1 if time.monotonic() < self._deadline else 0)
        except EngineError:
            self._done.set()
