"""When each request is sent, whatever it is sent to."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tierline.bench.reports.metrics import Measurement, wall_time
from tierline.bench.workloads.sample import Conversation, Sample
from tierline.config.sampling import SamplingParams


@dataclass(frozen=True)
class Load:
    params: SamplingParams  # but for max_tokens, which each sample gives
    concurrency: int | None = None
    streaming: bool = False
    duration: float | None = None  # seconds after which no request starts
    arrivals: str = "closed"  # or "trace" or "rate"
    request_rate: float | None = None
    burstiness: float = 1.0
    staggered: bool = False  # the first `concurrency` conversations start one after another

    def seed_for(self, request: int) -> int:
        """By request, so that the outputs do not depend on the load or the warm-up."""
        return (self.params.seed or 0) << 32 | request


class Failure(NamedTuple):
    cause: str
    message: str


@dataclass
class Results:
    measurements: list[Measurement] = field(default_factory=list)  # in order of completion
    failures: dict[int, Failure] = field(default_factory=dict)
    failed_spans: list[tuple[int, int]] = field(default_factory=list)  # of those that were sent

    def __len__(self) -> int:
        return len(self.measurements) + len(self.failures)

    @property
    def wall_time(self) -> int | None:
        return wall_time(self.measurements, self.failed_spans)

    def fail(self, turns: Conversation, failure: Failure, start: int | None = None) -> None:
        """The first of these turns has just failed, so the others cannot be sent."""
        if start is not None:
            self.failed_spans.append((start, time.perf_counter_ns()))
        self.failures[turns[0].number] = failure
        for turn in turns[1:]:
            self.failures[turn.number] = Failure("earlier_turn", "an earlier turn failed")


def _offsets(conversations: Sequence[Conversation], load: Load, earliest: float) -> list[float]:
    if load.arrivals == "trace":
        return [(turns[0].sample.arrival or 0) - earliest for turns in conversations]
    count = len(conversations)
    if load.staggered and (users := load.concurrency):
        # Over one mean pause, or else all users would be in step.
        pause = fmean([sample.delay for turns in conversations for _, sample in turns[1:]] or [0])
        return [pause * min(index, users - 1) / users for index in range(count)]
    if load.request_rate is None:
        return [0.0] * count
    gaps = np.ones(count)
    if math.isfinite(shape := load.burstiness):
        generator = np.random.default_rng([abs(load.params.seed or 0), 2])
        gaps = generator.gamma(shape, 1 / shape, count)
    return list((gaps.cumsum() - gaps) / load.request_rate)


class Schedule:
    """Hands out conversations as they fall due and have a place. Times are in nanoseconds."""

    def __init__(self, conversations: Sequence[Conversation], load: Load) -> None:
        self._load, self._is_open_loop = load, load.arrivals != "closed"
        self._earliest = min((turns[0].sample.arrival or 0 for turns in conversations), default=0)
        planned = zip(_offsets(conversations, load, self._earliest), conversations, strict=True)
        self._queue = deque(
            (round(offset * 1e9), conversation)
            for offset, conversation in sorted(planned, key=lambda item: item[0])
            if offset < (load.duration or math.inf)
        )
        self._open = 0
        self._origin: int | None = None

    @property
    def finished(self) -> bool:
        return not (self._queue or self._open)

    def take(self, now: int) -> list[tuple[Conversation, int | None]]:
        """Each with its planned arrival, which a closed loop has not. The first call starts it."""
        origin = self._origin = now if self._origin is None else self._origin
        if not self._is_open_loop and now - origin > (self._load.duration or math.inf) * 1e9:
            self._queue.clear()
        due = []
        while self.seconds_to_next(now) == 0:
            offset, conversation = self._queue.popleft()
            due.append((conversation, origin + offset if self._is_open_loop else None))
            self._open += 1
        return due

    def due(self, turn: Sample, last_end: int) -> int | None:
        """When a later turn is to be sent. None if that is as soon as the one before has ended."""
        due = last_end + round(turn.delay * 1e9)
        if self._load.arrivals == "trace" and turn.arrival is not None:
            due = max(due, (self._origin or 0) + round((turn.arrival - self._earliest) * 1e9))
        return due if due > last_end else None

    def release(self) -> None:
        """A conversation has ended."""
        self._open -= 1

    def seconds_to_next(self, now: int) -> float:
        """Infinite while nothing can start before a release."""
        if not self._queue or self._open == self._load.concurrency:
            return math.inf
        return max(0, (self._origin or 0) + self._queue[0][0] - now) / 1e9
