"""What the engine would do with a workload in given tiers, one request at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tierline.bench.planning.blocks import blocks_of_state, engine_curve
from tierline.bench.planning.calibration import Rates
from tierline.bench.planning.tiers import TierBlocks
from tierline.bench.reports.metrics import ratio
from tierline.bench.workloads.sample import Sample
from tierline.runtime import CacheGroups


def prediction(
    tiers: TierBlocks, hit_rate: float | None, seconds: float | None, saved: float | None
) -> dict[str, Any]:
    return {
        "tier_blocks": tiers._asdict(),
        "predicted_hit_rate": hit_rate,
        "predicted_seconds": seconds,
        "predicted_seconds_saved": saved,
    }


class Predictor:
    def __init__(self, samples: Sequence[Sample], groups: CacheGroups) -> None:
        self.curve, self._size = engine_curve(samples, groups), groups.block_tokens
        # A running request's last block is seldom full, and like its working state it takes a
        # place without ever being cached.
        self._uncached = 1 + blocks_of_state(groups)
        self.rates: Rates | None = None
        self._inputs = np.array([sample.input_tokens for sample in samples], np.int64)
        self._outputs = np.array([sample.output_tokens for sample in samples], np.int64)
        self.prompt_tokens = int(self._inputs.sum())

    def hit_rate(self, capacity: int) -> float | None:
        """The share of prompt tokens that are not computed."""
        return ratio(self.curve.hits(capacity - self._uncached) * self._size, self.prompt_tokens)

    def best_hit_rate(self) -> float | None:
        return self.hit_rate(self.curve.distinct_blocks + self._uncached)

    def capacity_for(self, share: float) -> int:
        blocks = self.curve.capacity_for(share)
        return blocks and blocks + self._uncached

    def predict(self, tiers: TierBlocks) -> dict[str, Any]:
        seconds = saved = None
        if rates := self.rates:
            uncached = rates.compute_seconds(self._inputs, 0 * self._inputs, self._outputs)
            seconds = self._seconds(tiers, rates)
            saved = uncached - seconds
        return prediction(tiers, self.hit_rate(tiers.capacity), seconds, saved)

    def _seconds(self, tiers: TierBlocks, rates: Rates) -> float:
        capacities = tiers.primary, tiers.primary + tiers.host, tiers.capacity
        first, in_memory, hits = (
            self.curve.hits_by_request(c - self._uncached) for c in capacities
        )
        seconds = rates.compute_seconds(self._inputs, hits * self._size, self._outputs)
        seconds += rates.host_block * (in_memory - first).sum()
        seconds += rates.disk_block * (hits - in_memory).sum()
        kept = (self._inputs + self._outputs - 1) // self._size
        if tiers.disk:
            seconds += rates.disk_write * (kept - hits).sum()
        if tiers.host:  # any other block that enters a full first tier costs half a swap
            entered = (kept - in_memory).sum()
            seconds += rates.host_block / 2 * max(0, entered - tiers.primary)
        return float(seconds)
