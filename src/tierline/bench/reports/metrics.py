"""trtllm-bench's formulas. Times are in nanoseconds, and what was not measured is None."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean

import numpy as np

PERCENTILES = (50, 90, 95, 99)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


@dataclass(frozen=True, slots=True)
class Measurement:
    """One finished request."""

    index: int  # in the dataset
    input_tokens: int
    cached_tokens: int
    outputs: list[list[int]]  # of each completion
    start: int
    first_token: int | None  # None unless streamed
    end: int
    lag: int = 0  # from `start`, where that is a planned arrival, until it was sent
    gaps: Sequence[int] = ()  # between the chunks of its stream
    came_whole: bool = False  # though it was to be streamed, so it has no time between tokens
    prompt_end: Sequence[int] = ()  # its last tokens, on which the output's spelling depends
    steps: Sequence[int] = ()  # that gave each completion tokens
    # A server gives these two in place of `outputs`.
    counted_tokens: int = 0
    text: str | None = None

    @property
    def output_tokens(self) -> int:
        return self.counted_tokens or sum(map(len, self.outputs))

    @property
    def latency(self) -> int:
        return self.end - self.start

    @property
    def time_to_first_token(self) -> int | None:
        return None if self.first_token is None else self.first_token - self.start

    @property
    def generation_time(self) -> int:
        return self.latency - (self.time_to_first_token or 0)

    @property
    def time_per_output_token(self) -> float | None:
        return None if self.came_whole else ratio(self.generation_time, self.output_tokens - 1)

    @property
    def output_rate(self) -> float | None:
        return ratio(self.output_tokens, self.latency)

    @property
    def generation_rate(self) -> float | None:
        return ratio(1, self.time_per_output_token)


def gaps_between(times: Iterable[int]) -> "array[int]":
    return array("q", (later - earlier for earlier, later in pairwise(times)))


def summarise(values: Iterable[float | None], scale: float = 1) -> dict[str, float | None]:
    """A percentile is the sorted value at floor(N * q), without interpolation."""
    ordered = sorted(value * scale for value in values if value is not None)
    places = {f"p{q}": len(ordered) * q // 100 for q in PERCENTILES} | {"minimum": 0, "maximum": -1}
    if not ordered:
        return dict.fromkeys([*places, "average"])
    return {**{name: ordered[place] for name, place in places.items()}, "average": fmean(ordered)}


def unsupported(count: int) -> list[str]:
    """The percentiles that so few values cannot tell from the maximum."""
    return [f"p{q}" for q in PERCENTILES if count * q // 100 >= count - 1] if count else []


def wall_time(
    measurements: Sequence[Measurement], failed_spans: Iterable[tuple[int, int]] = ()
) -> int | None:
    """Failures count too, or a server that gave up early would seem the faster for it."""
    if not measurements:
        return None
    times = [*chain(*failed_spans), *(time for m in measurements for time in (m.start, m.end))]
    return max(times) - min(times)


def issue_rate(measurements: Sequence[Measurement]) -> float | None:
    """Requests per second; None when all were sent at once."""
    starts = [m.start for m in measurements] or [0]
    return ratio(len(measurements) * 1e9, max(starts) - min(starts))


def batch_full_throughput(measurements: Sequence[Measurement], batch_size: int) -> float | None:
    """Tokens per second while a full batch was open, each request's being spread evenly."""
    events = sorted(
        (time, sign, sign * (m.output_rate or 0))
        for m in measurements
        for time, sign in ((m.start, 1), (m.end, -1))
    )
    active = duration = previous = 0
    rate = tokens = 0.0
    for time, sign, change in events:
        if active >= batch_size:
            duration += time - previous
            tokens += rate * (time - previous)
        active, rate, previous = active + sign, rate + change, time
    return ratio(tokens * 1e9, duration)


def output_digest(measurements: Iterable[Measurement]) -> str:
    """SHA-256 of each output's length and tokens, as little-endian int32, in dataset order."""
    digest = hashlib.sha256()
    for measurement in sorted(measurements, key=lambda m: m.index):
        for tokens in measurement.outputs:
            digest.update(np.array([len(tokens), *tokens], "<i4").tobytes())
    return digest.hexdigest()


def text_digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for encoded in (text.encode(errors="surrogatepass") for text in texts):
        digest.update(len(encoded).to_bytes(4, "little") + encoded)
    return digest.hexdigest()
