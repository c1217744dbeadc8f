"""Times requests on a real engine, and fits costs to the times."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import numpy as np

from tierline.bench.load import Load, Results
from tierline.bench.planning.tiers import Sizing, TierBlocks
from tierline.bench.reports.metrics import Measurement
from tierline.bench.targets.engine.load import EngineLoad
from tierline.bench.workloads.sample import Sample, TracePrompt, Vocabulary, conversations_of
from tierline.config.sampling import SamplingParams
from tierline.errors import EngineError
from tierline.runtime import Model, Runtime, scratch_tier

# A shared machine's speed drifts over seconds, so the probes are spread over many.
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 20
_FLUSH_SECONDS = 30
GREEDY = SamplingParams(temperature=0, end_id=-1, detokenize=False)


def fit(
    terms: Sequence[Sequence[float]], seconds: Sequence[float], usual: Sequence[float] = ()
) -> list[float]:
    """Least squares of the errors relative to `usual`, or else to the times themselves.

    A term that comes out negative is left out.
    """
    scales = np.array(usual or seconds)
    rows, targets = np.array(terms) / scales[:, None], np.array(seconds) / scales
    kept, costs = list(range(rows.shape[1])), np.zeros(rows.shape[1])
    while (fitted := np.linalg.lstsq(rows[:, kept], targets, rcond=None)[0]).min() < 0:
        del kept[fitted.argmin()]
    costs[kept] = fitted
    return list(map(float, costs))


def rounds(seconds: float) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    for number in range(_MOST_ROUNDS):
        if number >= _LEAST_ROUNDS and time.monotonic() >= deadline:
            return
        yield number


class Prober:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._vocabulary = runtime, Vocabulary.within(runtime.model)

    def run_together(self, samples: Sequence[Sample], use_cache: bool = True) -> list[Measurement]:
        load, results = Load(GREEDY, streaming=True), Results()
        EngineLoad(self._runtime, load, results, use_cache).run(conversations_of(samples))
        if len(results.measurements) < len(samples):
            failure = self._runtime.failure or min(results.failures.values()).message
            raise EngineError(f"calibration failed: {failure}")
        return results.measurements

    def sample(self, name: int, length: int, outputs: int = 1) -> Sample:
        """Of two prompts with one name, the shorter is a prefix of the other."""
        return Sample(TracePrompt.unshared(name, length, self._vocabulary), outputs, "a probe")

    def run(self, name: int, length: int, outputs: int = 1, use_cache: bool = True) -> Measurement:
        return self.run_together([self.sample(name, length, outputs)], use_cache)[0]

    def load_costs(self, length: int, size: int) -> list[float]:
        """Two prompts take turns in a first tier that holds one."""
        runtime, blocks = self._runtime, (length - 1) // size
        length = blocks * size + 1  # so that a hit leaves a single token to compute
        self.run(1, length)
        self.run(2, length)
        groups, deadline = runtime.loaded.primary_tier.groups, time.monotonic() + _FLUSH_SECONDS
        files = blocks * len(groups.tables) + (groups.recurrent.blocks if groups.recurrent else 0)
        while runtime.stats().disk.used_blocks < 2 * files and time.monotonic() < deadline:
            time.sleep(0.02)
        turns = [self.run(name, length) for name in (1, 1, 2, 2) * 4]
        from_host, at_hand = turns[::2], median(m.latency for m in turns[1::2])
        from_disk = []
        for name in (2, 1, 2):
            runtime.reset_prefix_cache()
            from_disk.append(self.run(name, length))
        if any(m.cached_tokens < turns[-1].cached_tokens for m in from_disk):
            raise EngineError("calibration failed: the disk tier did not keep its blocks")
        extras = (
            median(m.latency for m in repeats) - at_hand for repeats in (from_host, from_disk)
        )
        return [max(0, extra) / 1e9 / max(1, blocks) for extra in extras]

    def write_cost(self, length: int, outputs: int, size: int, seconds: float) -> float:
        """A prompt that is kept against one that is not. Its writes may slow the next too."""
        extras = []
        for number in rounds(seconds):
            kept, private = (
                self.run(3 + number, length, outputs, use_cache).latency
                + self.run(0, 1, outputs, use_cache=False).latency
                for use_cache in (True, False)
            )
            extras.append(kept - private)
        return max(0, median(extras)) / 1e9 / max(1, (length + outputs - 1) // size)


@contextmanager
def probing_tiers(sizing: Sizing, model: Model, longest: int) -> Iterator[Prober]:
    """On an engine whose first tier holds one request of this length, and its others a few."""
    size, tables = sizing.block_tokens, len(sizing.groups.tables)
    kept = -(-sizing.groups.blocks_to_keep(longest + size) // tables)
    given = sizing.config_for(TierBlocks(sizing.blocks_to_run(longest), 3 * kept, 5 * kept))
    given = given.with_values({"max_seq_len": longest}, "calibration")
    with scratch_tier(given) as config, Runtime(config, model) as runtime:
        yield Prober(runtime)
