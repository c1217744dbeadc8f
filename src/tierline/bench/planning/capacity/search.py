"""Finds the cheapest setup that meets the objectives, and what keeps it from taking more load.

Trying every setup would take hours. So it finds the fewest replicas that pass with ample tiers, and
then shrinks one tier after another.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from tierline.bench.planning.capacity.space import CHOICES, TIERS, Setup
from tierline.bench.planning.capacity.trials import Trial, Trials
from tierline.bench.planning.tiers import ladder
from tierline.bench.studies import find_rate

logger = logging.getLogger(__name__)

_RANK = attrgetter("rank")
_PRECISION = 0.03  # of the highest load
_MOST_LOAD = 64  # times the one that is planned for
_WORTH_LIFTING = 1.1  # a limit binds if this much more load passes without it
_FEW_HITS = 0.005  # of those in all tiers
_COUNTS_TO_A_DOUBLING = 4  # of replicas beyond the fewest


class Limit(NamedTuple):
    highest_passing: float | None
    lowest_failing: float | None
    objective: str | None  # the first to be missed, or "overloaded" or "too_short"
    resource: str | None


def _with(setup: Setup, name: str, value: Any) -> Setup:
    return setup._replace(**{name: value})


class Search:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._space = trials, trials.space

    def cheapest(self) -> Trial:
        """If no setup passes, the one that comes closest."""
        ample = self._fewest_replicas()
        if not ample.passed:
            return ample
        best, space = self._shrunk(ample.setup), self._space
        fewest, most = ample.setup.replicas, space.replicas[-1]
        for count in ladder(fewest, most, _COUNTS_TO_A_DOUBLING)[1:]:
            if space.price_of(space.setup(0)._replace(replicas=count)) >= self._price(best):
                break
            if (more := self._with_replicas(ample.setup, count)).passed:
                best = min(best, self._shrunk(more.setup), key=self._price)
        return best

    def _judged(self, setup: Setup) -> Trial:
        """Without a lower tier that is hardly ever hit, since that could pass only by luck."""
        trial = self._trials.of(setup)
        hits = trial.prediction["hit_tokens"] if trial.prediction else {}
        for tier in hits:
            is_optional = getattr(setup, tier) and not self._space.sizes[tier][0]
            if is_optional and hits[tier] <= _FEW_HITS * sum(hits.values()):
                return self._judged(_with(setup, tier, 0))
        return trial

    def _with_replicas(self, setup: Setup, count: int) -> Trial:
        """And with ample tiers."""
        sizes: dict[str, Any] = {tier: self._space.sizes[tier][-1] for tier in TIERS}
        trial = self._tuned(setup._replace(replicas=count, **sizes), ["policy"])
        logger.info("Replicas: %d %s", count, "pass" if trial.passed else "fail")
        return trial

    def _price(self, trial: Trial) -> float:
        return self._space.price_of(trial.setup)

    def _tuned(self, setup: Setup, names: Iterable[str] | None = None) -> Trial:
        """Changes one choice after another, keeping what helps, until it passes."""
        # Writing to a store takes time, so a setup may do better without one.
        stores = {tier: tuple(self._space.sizes[tier][:1]) for tier in ("remote", "disk")}
        best, choices = self._judged(setup), self._space.choices | stores
        for name in names or choices:
            for value in choices[name] if name != "policy" or setup.replicas > 1 else ():
                if best.passed:
                    return best
                best = min(best, self._judged(_with(best.setup, name, value)), key=_RANK)
        return best

    def _fewest_replicas(self) -> Trial:
        counts, with_replicas = self._space.replicas, self._with_replicas
        best, too_few = with_replicas(self._space.setup(-1), counts[0]), counts[0] - 1
        while not best.passed and best.setup.replicas < counts[-1]:
            too_few = best.setup.replicas
            best = with_replicas(best.setup, min(2 * too_few, counts[-1]))
        if not best.passed:
            best, too_few = self._tuned(best.setup), counts[0] - 1
        while best.passed:
            while best.setup.replicas - too_few > 1:
                middle = with_replicas(best.setup, (too_few + best.setup.replicas) // 2)
                best, too_few = (
                    (middle, too_few) if middle.passed else (best, middle.setup.replicas)
                )
            if too_few not in counts:
                break
            if not (fewer := self._tuned(with_replicas(best.setup, too_few).setup)).passed:
                break
            best, too_few = fewer, counts[0] - 1
        return best

    def _shrunk(self, ample: Setup) -> Trial:
        """The tier that is shrunk first gives way to the others, so prices try both ends."""
        logger.info("Replicas: %d, sizing the tiers", ample.replicas)
        found = []
        for order in [TIERS, TIERS[::-1]] if self._space.prices else [TIERS]:
            setup = ample
            for tier in order:
                setup = self._least(setup, tier)
            found.append(self._trials.of(setup))
        return min(found, key=self._price)

    def _least(self, passing: Setup, tier: str) -> Setup:
        sizes = [size for size in self._space.sizes[tier] if size <= getattr(passing, tier)]

        def with_size(size: int) -> Trial:
            return self._tuned(_with(passing, tier, size), ["policy"])

        def passes(size: int) -> bool:
            return with_size(size).passed

        index = 0 if passes(sizes[0]) else bisect_left(sizes, True, 1, len(sizes) - 1, key=passes)
        return with_size(sizes[index]).setup

    def limit_of(self, chosen: Trial) -> Limit:
        demand, found = self._trials.demand, list[Trial]()
        most = min(demand.load * _MOST_LOAD, demand.most)

        def attempt(load: float) -> find_rate.Trial:
            found.append(trial := self._trials.of(chosen.setup, load))
            extremes = load * _MOST_LOAD <= demand.load, 2 * load > most
            return find_rate.Trial(trial.passed, *extremes)

        find_rate.search(attempt, demand.load, _PRECISION, demand.is_count)
        highest = max((trial.load for trial in found if trial.passed), default=None)
        if not (failing := [trial for trial in found if not trial.passed]):
            return Limit(highest, None, None, None)
        first = min(failing, key=attrgetter("load"))
        beyond = demand.times(_WORTH_LIFTING, first.load) if chosen.passed else demand.load
        judged = first if chosen.passed else chosen
        judged = judged if judged.prediction else self._trials.whole(judged.setup, judged.load)
        shares = judged.shares
        worst = max(shares, key=shares.__getitem__)
        if (judged.prediction or {})["too_short"] and (chosen.passed or shares[worst] <= 1):
            return Limit(highest, first.load, "too_short", None)
        objective = worst if shares[worst] > 1 else "overloaded"
        return Limit(highest, first.load, objective, self._resource(chosen.setup, beyond, judged))

    def _resource(self, setup: Setup, load: float, failed: Trial) -> str:
        """What would have to be lifted for this load to pass."""
        trials = self._trials
        if not (trials.of(setup).passed or trials.alone(setup)):
            return "speed"
        if trials.of(setup._replace(primary=self._space.useful), load).passed:
            return "cache"
        largest = setup._replace(max_batch_size=max(setup.max_batch_size, 1 << 16))
        if trials.of(largest, load).passed:
            return "max_batch_size"
        for name in ("policy", "max_step_time")[setup.replicas == 1 :]:
            if any(trials.of(_with(setup, name, value), load).passed for value in CHOICES[name]):
                return name
        figures = failed.prediction or {}
        return "decode" if figures["decode_share"] > 0.5 else "prefill"
