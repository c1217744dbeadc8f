"""Sends a workload to the engine, and times each request."""

import contextlib
import heapq
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tierline.bench.load import Failure, Load, Results, Schedule
from tierline.bench.reports.metrics import Measurement, gaps_between
from tierline.bench.workloads.sample import Conversation
from tierline.errors import EngineError
from tierline.outputs import RequestOutput
from tierline.runtime import Generation, GenerationRequest, Runtime

_PROGRESS_SECONDS = 0.25
_PROMPT_END = 32  # tokens


@dataclass(slots=True)
class _Open:
    turns: Conversation  # this one, and those after it
    tokens: "array[int]"
    generation: Generation
    planned: int | None
    sent: int = 0
    chunks: "array[int]" = field(default_factory=lambda: array("q"))

    @property
    def start(self) -> int:
        return self.planned or self.sent


class EngineLoad:
    """The calling thread sends what falls due. A request that ends is replaced on the engine's own
    thread, so its successor joins the very next step and no client thread competes for a core.
    """

    def __init__(
        self,
        runtime: Runtime,
        load: Load,
        results: Results,
        use_cache: bool = True,
        salt: str | None = None,
    ) -> None:
        self._runtime, self._load, self._results = runtime, load, results
        self._use_cache, self._salt = use_cache, salt
        self._open: dict[int, _Open] = {}
        # A heap of the later turns that wait: the time, the number, the turns and their history.
        self._paused: list[tuple[int, int, Conversation, array[int]]] = []
        self._lock = threading.RLock()  # of the schedule; a refused request ends within `_send`
        self._changed = threading.Event()

    def run(
        self,
        conversations: Sequence[Conversation],
        show_progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        schedule = self._schedule = Schedule(conversations, self._load)
        while not self._runtime.failure:
            self._changed.clear()
            self._send_due()
            with self._lock:
                if schedule.finished:
                    return
                seconds = schedule.seconds_to_next(now := time.perf_counter_ns())
                if self._paused:
                    seconds = min(seconds, max(0, self._paused[0][0] - now) / 1e9)
            self._changed.wait(min(seconds, _PROGRESS_SECONDS))
            show_progress(len(self._results))

    def _send_due(self) -> None:
        with self._lock:
            due = self._schedule.take(now := time.perf_counter_ns())
            requests = [self._prepare(turns, array("i"), planned) for turns, planned in due]
            while self._paused and self._paused[0][0] <= now:
                planned, _, turns, history = heapq.heappop(self._paused)
                requests.append(self._prepare(turns, history, planned))
            self._send(requests)

    def _send(self, requests: Sequence[_Open]) -> None:
        now = time.perf_counter_ns()
        for request in requests:
            request.sent = now
        if requests:
            with contextlib.suppress(EngineError):  # the run is over, and the runtime knows why
                self._runtime.submit([request.generation for request in requests])

    def _prepare(self, turns: Conversation, history: "array[int]", planned: int | None) -> _Open:
        (number, sample), load = turns[0], self._load
        overrides = {"max_tokens": sample.output_tokens, "seed": load.seed_for(number)}
        tokens = history + sample.tokens if sample.history_tokens else sample.tokens
        request = GenerationRequest(
            tokens,
            load.params.model_copy(update=overrides),
            streaming=load.streaming,
            on_progress=partial(self._on_progress, number),
            use_cache=self._use_cache,
            cache_salt=self._salt,
        )
        self._open[number] = _Open(turns, tokens, self._runtime.prepare(request), planned)
        return self._open[number]

    def _on_progress(self, number: int) -> None:
        request = self._open[number]
        request.chunks.append(time.perf_counter_ns())
        if not request.generation.finished:
            return
        del self._open[number]
        result = request.generation.result()
        if result.error:
            self._results.fail(request.turns, Failure("engine", result.error), request.start)
        elif all(output.finish_reason != "abort" for output in result.outputs):
            self._results.measurements.append(self._measurement(request, result))
            if later := request.turns[1:]:
                history = request.tokens + array("i", result.outputs[0].token_ids)
                self._follow(later, history, request.chunks[-1])
                return
        with self._lock:
            self._schedule.release()
        self._send_due()
        if self._schedule.finished or self._load.arrivals != "closed":
            self._changed.set()

    def _follow(self, later: Conversation, history: "array[int]", last_end: int) -> None:
        if (due := self._schedule.due(later[0].sample, last_end)) is None:
            self._send([self._prepare(later, history, None)])
            return
        with self._lock:
            heapq.heappush(self._paused, (due, later[0].number, later, history))
        self._changed.set()

    def _measurement(self, request: _Open, result: RequestOutput) -> Measurement:
        start, streaming = request.start, self._load.streaming
        # With several completions, the chunks of one step say nothing about a reader's wait.
        chunks = request.chunks if len(result.outputs) == 1 else ()
        return Measurement(
            index=request.turns[0].number,
            input_tokens=len(request.tokens),
            cached_tokens=result.num_cached_tokens,
            outputs=[output.token_ids for output in result.outputs],
            start=start,
            first_token=request.chunks[0] if streaming else None,
            end=request.chunks[-1],
            lag=request.sent - start,
            gaps=gaps_between(chunks),
            steps=request.generation.steps,
            prompt_end=request.tokens[-_PROMPT_END:],
        )
