"""Simulates a setup under a load, and judges it as a real run would be judged."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any

from tierline.bench.load import Load
from tierline.bench.planning.capacity.demand import Demand
from tierline.bench.planning.capacity.space import Setup, Space
from tierline.bench.planning.probes import GREEDY
from tierline.bench.planning.simulated import Simulated, simulate
from tierline.bench.reports.metrics import Measurement, ratio, summarise
from tierline.bench.reports.overload import conversation_spans, is_overloaded
from tierline.bench.reports.slo import LostCause, slo_sections
from tierline.simulation.routing import is_random

logger = logging.getLogger(__name__)

_FAR = 10  # a simulation is given up once it is sure to miss an objective by this factor
# The router's luck moves a short run's latencies by 10% or so. A long run averages it out.
_DRAWS, _MOST_REQUESTS_IN_DRAWS = (3, 5), 2000
_TIMES = {"ttft": "time_to_first_token", "tpot": "time_per_output_token", "e2e": "latency"}
PERCENTILES = "p50", "p95", "p99"


@dataclass(frozen=True)
class Trial:
    setup: Setup
    load: float
    prediction: dict[str, Any] | None  # None if it was given up

    @property
    def passed(self) -> bool:
        return bool(self.prediction and self.prediction["objectives"]["passed"])

    @property
    def shares(self) -> dict[str, float]:
        """Each objective's value over its limit."""
        each = self.prediction["objectives"]["each"] if self.prediction else {}
        return {name: one["value_ms"] / one["limit_ms"] for name, one in each.items()}

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        return not self.passed, max(self.shares.values(), default=math.inf)


def _percentiles(done: list[Measurement]) -> dict[str, float | None]:
    each = {
        name: summarise((getattr(m, time) for m in done), 1e-6) for name, time in _TIMES.items()
    }
    return {f"{name}_{q}": values[q] for name, values in each.items() for q in PERCENTILES}


def _is_too_short(spans: list[tuple[int, int]]) -> bool:
    """Under a heavy load the arrivals end before a queue can show. A single burst is as meant."""
    return 0 < max(spans)[0] - min(spans)[0] < median(end - start for start, end in spans)


def _prediction(
    run: Simulated, slo: Mapping[str, float], overloaded: bool | None, too_short: bool
) -> dict[str, Any]:
    done, seconds = run.results.measurements, (run.results.wall_time or 1) / 1e9
    inputs = sum(m.input_tokens for m in done)
    return {
        **slo_sections(run.results, slo, not (overloaded or too_short)),
        "overloaded": overloaded,
        "too_short": too_short,
        "percentiles_ms": _percentiles(done),
        "cache_hit_rate": ratio(sum(m.cached_tokens for m in done), inputs),
        "hit_tokens": run.hit_tokens,
        "requests_s": len(done) / seconds,
        "input_tok_s": inputs / seconds,
        "output_tok_s": sum(m.output_tokens for m in done) / seconds,
        "busy_share": run.busy_share,
        "decode_share": run.decode_share,
        "preemptions": run.preemptions,
    }


def _draws(setup: Setup, requests: int) -> int:
    counts = _DRAWS if is_random(setup.policy, setup.replicas) else ()
    return max((n for n in counts if n * requests <= _MOST_REQUESTS_IN_DRAWS), default=1)


def _medians(values: Sequence[Any]) -> Any:
    """Figure by figure. Their number is odd, so a verdict is that of most of them."""
    if isinstance(first := values[0], dict):
        return {key: _medians([value[key] for value in values]) for key in first}
    return None if None in values else median(values)


class Trials:
    def __init__(self, space: Space, demand: Demand, slo: Mapping[str, float]) -> None:
        self.space, self.demand, self._slo = space, demand, slo
        self.tried: list[Trial] = []
        self._cached = cache(self._noted)

    def of(self, setup: Setup, load: float | None = None) -> Trial:
        return self._cached(setup, load or self.demand.load)

    def whole(self, setup: Setup, load: float, shares_disk: bool = False) -> Trial:
        """However far it is from its objectives."""
        return self._run(setup, load, math.inf, shares_disk)

    def alone(self, setup: Setup) -> bool:
        """Whether the objectives are met if no request ever meets another."""
        layout = self.space.layout_of(setup._replace(replicas=1, primary=self.space.useful))
        run = simulate(layout, self.demand.workload.samples, Load(GREEDY, concurrency=1))
        return bool(slo_sections(run.results, self._slo, True)["objectives"]["passed"])

    def _noted(self, setup: Setup, load: float) -> Trial:
        self.tried.append(trial := self._run(setup, load, _FAR))
        logger.debug("%s at a load of %g: %s", setup, load, trial.shares or "given up")
        return trial

    def _run(self, setup: Setup, load: float, far: float, shares_disk: bool = False) -> Trial:
        samples, sending = self.demand.at(load)
        predictions = []
        for seed in range(_draws(setup, len(samples))):
            layout = replace(self.space.layout_of(setup), shares_disk=shares_disk, seed=seed)
            run = simulate(layout, samples, sending, LostCause(self._slo, len(samples), far))
            if not run.is_whole:
                return Trial(setup, load, None)
            spans = conversation_spans(run.results.measurements, samples)
            is_open = sending.arrivals != "closed"
            overloaded = is_overloaded(spans) if is_open else None
            too_short = is_open and not overloaded and _is_too_short(spans)
            predictions.append(_prediction(run, self._slo, overloaded, too_short))
        return Trial(setup, load, _medians(predictions))
