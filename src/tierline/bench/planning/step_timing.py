"""Times a real engine's steps in many shapes, none taken from a workload, and fits their costs."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, pairwise

import numpy as np

from tierline.bench.planning.probes import Prober, fit, rounds
from tierline.bench.workloads.sample import Sample
from tierline.config.names import (
    CACHE_BYTES,
    DISK_BYTES,
    DISK_PATH,
    HOST_BYTES,
    MAX_TOKENS,
    REMOTE_URL,
)
from tierline.config.resolve import Configuration, from_mapping, resolve
from tierline.runtime import Model, Runtime, StepRecord
from tierline.simulation.costs import Attention, Curve, StepCosts, Work

_PROBING_SECONDS = 25
_LONGEST_STEP_SECONDS = 1.5  # larger steps are extrapolated
_CONTEXT_SECONDS = 3  # to compute the long prompt, and as much for the shorter ones together
_LONGEST_CONTEXT, _SHORTER_CONTEXTS = 8192, 8
_DECODE_STEPS, _STEPS_IN_CONTEXT = 3, 6
_CHUNKS = 8, 32, 128
_PLANNED = (
    CACHE_BYTES, MAX_TOKENS, HOST_BYTES, DISK_BYTES, DISK_PATH, REMOTE_URL, "max_batch_size",
    "max_seq_len", "max_num_tokens", "max_step_time", "long_prefill_token_threshold",
    "enable_chunked_prefill", "kv_cache_config.enable_block_reuse", "deploy",
)  # fmt: skip


def _doublings(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _segments(knots: Sequence[int], value: float) -> list[float]:
    """How much of the value lies between each two knots. The last segment has no end."""
    ends = pairwise([*knots[:-1], math.inf])
    return [max(0, min(value, high) - low) for low, high in ends]


def _curve(knots: Sequence[int], start: float, slopes: Sequence[float]) -> Curve:
    rises = (
        slope * (high - low) for slope, (low, high) in zip(slopes, pairwise(knots), strict=True)
    )
    return tuple(zip(knots, accumulate(rises, initial=start), strict=True))


def _knots(most: float, spacing: int) -> list[int]:
    """The last segment spans half of what was measured or more, since it is extrapolated."""
    inner = (1 << power for power in range(spacing, 31, spacing))
    return [1, *(knot for knot in inner if 2 * knot <= most), max(2, math.ceil(most))]


def fit_steps(works: Sequence[Work], seconds: Sequence[float]) -> StepCosts:
    tokens = _knots(max(work.tokens for work in works), 1)
    samples = _knots(max(work.samples for work in works), 2)
    terms = [
        (1, *_segments(tokens, work.tokens), *_segments(samples, work.samples), *work[2:])
        for work in works
    ]
    # Weighing a step by its own time would favour the quick ones, so a first fit gives the weights.
    usual = np.array(terms) @ fit(terms, seconds)
    start, *slopes, decode, prefill, pairs = fit(terms, seconds, usual.clip(min(seconds)).tolist())
    by_tokens, by_samples = slopes[: len(tokens) - 1], slopes[len(tokens) - 1 :]
    curves = _curve(tokens, start, by_tokens), _curve(samples, 0, by_samples)
    return StepCosts(*curves, decode, prefill, pairs)


class _Timer:
    def __init__(self, runtime: Runtime) -> None:
        self._loaded, self._prober = runtime.loaded, Prober(runtime)
        self._attention = Attention(runtime.loaded.primary_tier.groups)
        self._names = count()
        self._random = random.Random(0)
        self.steps: list[tuple[Work, float]] = []
        runtime.observe_steps(self._observe)

    def _observe(self, step: StepRecord) -> None:
        pieces = ((span.position, len(span.tokens), span.samples) for span in step.spans)
        work, seconds = self._attention.work_of(pieces), (step.ended_ns - step.started_ns) / 1e9
        self.steps.append((work, seconds))

    def _timed(self, samples: Sequence[Sample], use_cache: bool = False) -> float:
        """Blocks that are not cached are used again, so no new memory is timed with the steps."""
        started = time.perf_counter()
        self._prober.run_together(samples, use_cache)
        return time.perf_counter() - started

    def _prompt(self, length: int) -> list[Sample]:
        return [self._prober.sample(next(self._names), length)]

    def _batch(self, size: int) -> list[Sample]:
        return [self._prober.sample(next(self._names), 1, _DECODE_STEPS) for _ in range(size)]

    def _after(self, context: Sample, tokens: int, outputs: int) -> Sample:
        """New tokens after a prompt that is cached."""
        new = self._prober.sample(next(self._names), tokens).tokens
        return Sample(context.tokens + new, outputs, context.place)

    def explore(self) -> None:
        """Finds the sizes that are quick enough to time, and fills the cache with contexts."""
        settings, tier = self._loaded.settings, self._loaded.primary_tier
        longest = self._loaded.max_seq_len - _STEPS_IN_CONTEXT
        self._lengths, self._sizes, speed = list[int](), list[int](), 0.0
        for length in _doublings(min(settings.max_num_tokens, longest)):
            self._lengths.append(length)
            speed = length / (seconds := self._timed(self._prompt(length)))
            if seconds > _LONGEST_STEP_SECONDS / 2:
                break
        most = min(settings.max_batch_size, tier.blocks // tier.groups.blocks_to_run(_DECODE_STEPS))
        for size in _doublings(most):
            self._sizes.append(size)
            if self._timed(self._batch(size)) > _LONGEST_STEP_SECONDS:
                break
        size, self._chunks = tier.block_tokens, [n for n in _CHUNKS if 4 * n <= longest]
        tokens = min(speed * _CONTEXT_SECONDS, _LONGEST_CONTEXT, tier.tokens / 4)
        lengths = [tokens / 2**halvings for halvings in range(1 + _SHORTER_CONTEXTS)]
        room = (longest - max(self._chunks, default=1)) // size
        blocks = (min(max(1, int(length) // size), room) for length in lengths)
        self._contexts = [self._prompt(number * size or 1)[0] for number in blocks]
        for context in self._contexts:
            self._timed([self._after(context, 1, 1)], use_cache=True)

    def _up_to(self, most: int) -> int:
        """Powers of two fill the kernels' tiles, so they alone would look too quick."""
        return self._random.randint(most // 2 + 1, most)

    def _plain_probes(self) -> Iterator[list[Sample]]:
        yield from (self._prompt(self._up_to(length)) for length in self._lengths)
        yield from (self._batch(self._up_to(size)) for size in self._sizes)

    def _probes_in_context(self) -> Iterator[list[Sample]]:
        for size in 1, 1, 2, 3, self._up_to(6), len(self._contexts):
            chosen = self._random.sample(self._contexts, size)
            yield [self._after(context, 1, _STEPS_IN_CONTEXT) for context in chosen]
        for tokens in self._chunks:
            yield [self._after(self._contexts[0], self._up_to(tokens), 1)]
            first, *others = self._random.sample(self._contexts, self._up_to(6))
            decodes = (self._after(context, 1, 1) for context in others)
            yield [*decodes, self._after(first, self._up_to(tokens), 1)]

    def measure(self) -> None:
        self.explore()
        self.steps.clear()  # those steps also touched memory for the first time
        for _ in rounds(_PROBING_SECONDS):
            for samples in self._plain_probes():
                self._timed(samples)
            for samples in self._probes_in_context():
                self._timed(samples, use_cache=True)


def timing_engine(config: Configuration, model: Model) -> Runtime:
    """With the settings that decide its speed, and the defaults of those that a plan chooses."""
    kept = {name: value for name, value in config.given().items() if not name.startswith(_PLANNED)}
    return Runtime(resolve(from_mapping(kept, "calibration")), model)


def time_steps(runtime: Runtime) -> StepCosts:
    (timer := _Timer(runtime)).measure()
    return fit_steps(*zip(*timer.steps, strict=True))
