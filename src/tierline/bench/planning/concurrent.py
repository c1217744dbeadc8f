"""What the engine would do with a workload in given tiers, with several requests open at once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

from tierline.bench.load import Load
from tierline.bench.planning.calibration import Rates
from tierline.bench.planning.prediction import prediction
from tierline.bench.planning.probes import GREEDY
from tierline.bench.planning.simulated import Simulated, simulate
from tierline.bench.planning.tiers import Sizing, TierBlocks, ladder
from tierline.bench.reports.metrics import ratio
from tierline.bench.workloads.sample import Sample
from tierline.simulation.costs import Costs, StepCosts

# Without a calibration. Hits depend on times only through the pauses of sessions and through loads.
_NOMINAL = Costs(StepCosts(((1, 0.01), (1001, 0.51)), ((1, 0), (2, 0)), 0, 0, 0))
_SIZES_TO_A_DOUBLING = 16


class ConcurrentPredictor:
    """Has `Predictor`'s methods, and simulates a run for each of their answers."""

    def __init__(self, samples: Sequence[Sample], sizing: Sizing, concurrency: int) -> None:
        self._samples, self._sizing, self._load = samples, sizing, Load(GREEDY, concurrency)
        self._prompt_tokens = sum(sample.input_tokens for sample in samples)
        self._unlimited = max(sizing.least, sum(sizing.blocks_to_hold(s.length) for s in samples))
        self._costs: Costs | None = None
        self._simulated = cache(self._simulate)

    def use(self, steps: StepCosts, rates: Rates) -> None:
        blocks = rates.host_block, rates.disk_block, rates.disk_write
        tables = len(self._sizing.groups.tables)
        host, disk, write = (seconds / tables for seconds in blocks)
        self._costs = Costs(steps, host_block=host, disk_block=disk, store_write=write)
        self._simulated.cache_clear()

    def _simulate(self, tiers: TierBlocks, reuses: bool = True) -> Simulated:
        layout = self._sizing.layout_for(tiers, self._costs or _NOMINAL)
        if not reuses:
            settings = layout.engine.settings.model_copy(deep=True)
            settings.kv_cache_config.enable_block_reuse = False
            layout = replace(layout, engine=replace(layout.engine, settings=settings))
        return simulate(layout, self._samples, self._load)

    def _hit_rate(self, tiers: TierBlocks) -> float | None:
        if tiers.primary < self._sizing.least:
            return None
        done = self._simulated(tiers).results.measurements
        return ratio(sum(m.cached_tokens for m in done), self._prompt_tokens)

    def running_blocks(self) -> int:
        """The most that requests take at once, if none shares any."""
        changes: list[tuple[int, int]] = []
        for m in self._simulated(TierBlocks(self._unlimited)).results.measurements:
            blocks = self._sizing.blocks_to_run(m.input_tokens + m.output_tokens)
            changes += (m.start, blocks), (m.end, -blocks)
        return max(accumulate(blocks for _, blocks in sorted(changes)))

    def best_hit_rate(self) -> float | None:
        return self._hit_rate(TierBlocks(self._unlimited))

    def capacity_for(self, share: float) -> int:
        if not (enough := share * (self.best_hit_rate() or 0)):
            return 0

        def is_enough(capacity: int) -> bool:
            return (self._hit_rate(self._sizing.spread(capacity)) or 0) >= enough

        sizes = ladder(self._sizing.least, self._unlimited, _SIZES_TO_A_DOUBLING)
        return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)]

    def predict(self, tiers: TierBlocks) -> dict[str, Any]:
        seconds = saved = None
        if (hit_rate := self._hit_rate(tiers)) is not None and self._costs:
            runs = self._simulated(tiers), self._simulated(TierBlocks(tiers.primary), False)
            seconds, uncached = ((run.results.wall_time or 0) / 1e9 for run in runs)
            saved = uncached - seconds
        return prediction(tiers, hit_rate, seconds, saved)
