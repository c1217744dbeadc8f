"""`plan-cache`: how large the tiers have to be for a workload."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tierline.bench.benchmark import report_of
from tierline.bench.definition import Benchmark
from tierline.bench.planning.blocks import trace_curve, with_chained_ids
from tierline.bench.planning.calibration import Rates, calibrate
from tierline.bench.planning.concurrent import ConcurrentPredictor
from tierline.bench.planning.plan_report import dataset_summary, format_plan, settings_yaml
from tierline.bench.planning.prediction import Predictor
from tierline.bench.planning.simulated import check_chunking, check_supported
from tierline.bench.planning.step_timing import time_steps, timing_engine
from tierline.bench.planning.tiers import Sizing, TierBlocks
from tierline.bench.reports.files import as_json, check_outputs, write_each
from tierline.bench.reports.metrics import ratio
from tierline.bench.reports.pages.plan import plan_page
from tierline.bench.workloads.dataset import Workload
from tierline.bench.workloads.sample import TracePrompt
from tierline.errors import EngineError, InputError
from tierline.logs import only_warnings
from tierline.runtime import Model

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1
_STEPS = 10, 15, 20, 30, 50, 70  # within a power of ten
_CHART_POINTS = 200


@dataclass(frozen=True)
class Plan:
    benchmark: Benchmark  # the workload and the settings
    dataset: Path
    blocks: Sequence[int | None]  # None is unlimited
    target: float
    max_host_size: int | None
    disk_cache_path: str | None
    calibrate: bool
    verify: bool
    output_yaml: Path | None


def _round_capacities(most: int) -> list[int]:
    numbers = {step * 10**power // 10 for power in range(13) for step in _STEPS}
    return [*sorted(number for number in numbers if most / 300 <= number < most), most]


class _Planner:
    def __init__(self, plan: Plan) -> None:
        self._plan, b = plan, plan.benchmark
        self._model = Model(b.config.settings)
        recorded = b.read(plan.dataset, self._model, self._model.context)
        self._workload: Workload = b.fit(recorded, self._model.context)
        self._not_applied = b.flags_not_applied | recorded.flags_not_applied(b.shaping)
        for name, reason in self._not_applied.items():
            logger.warning("%s is not applied: %s", name, reason)
        samples = self._workload.samples
        self._longest = max((sample.length for sample in samples), default=0)
        self._sizing = Sizing(
            b.config, self._model, self._longest, plan.max_host_size, plan.disk_cache_path
        )
        size = self._sizing.block_tokens
        self._predictor = Predictor(samples, self._sizing.groups)
        self._concurrent = None
        if b.concurrency > 1 and samples:
            check_supported(b.config)
            check_chunking(b.config.settings, samples)
            self._concurrent = ConcurrentPredictor(samples, self._sizing, b.concurrency)

        prompts = [s.prompt for s in recorded.samples if isinstance(s.prompt, TracePrompt)]
        if len(prompts) == len(recorded.samples):
            self._curve, self._total = trace_curve(with_chained_ids(prompts))
            self._trace_block, self._scale = prompts[0].block, prompts[0].scale
        else:
            self._curve, self._trace_block, self._scale = self._predictor.curve, size, 1.0
            self._total = sum(-(-sample.input_tokens // size) for sample in samples)

    def _in_engine_blocks(self, blocks: int) -> int:
        return round(blocks * self._trace_block * self._scale / self._sizing.block_tokens)

    def _bytes(self, blocks: int) -> int:
        return self._in_engine_blocks(blocks) * self._sizing.block_bytes

    def chart(self) -> list[tuple[int, float | None, float | None]]:
        """Bytes, and the trace's and the engine's hit rates for one request at a time."""
        most = max(1, self._curve.distinct_blocks)
        spaced = {
            max(1, round(most / 1000 ** (n / _CHART_POINTS))) for n in range(_CHART_POINTS + 1)
        }
        return [
            (
                self._bytes(c),
                ratio(self._curve.hits(c), self._total),
                self._predictor.hit_rate(self._in_engine_blocks(c)),
            )
            for c in sorted(spaced)
        ]

    def _calibrate(self) -> Rates:
        if not self._workload.samples:
            raise InputError("no row fits the model, so there is nothing to time")
        logger.info("Calibrating")
        with only_warnings(logger):
            self._predictor.rates = rates = calibrate(self._sizing, self._model, self._longest)
            if self._concurrent:
                with timing_engine(self._plan.benchmark.config, self._model) as runtime:
                    self._concurrent.use(time_steps(runtime), rates)
        return rates

    def report(self) -> dict[str, Any]:
        plan, sizing, predictor = self._plan, self._sizing, self._concurrent or self._predictor
        rates = self._calibrate() if plan.calibrate or plan.verify else None
        running = max(sizing.least, self._concurrent.running_blocks() if self._concurrent else 0)
        sizing.primary = max(sizing.primary, running)
        most = self._curve.distinct_blocks
        capacities = [most if c is None else c for c in plan.blocks] or _round_capacities(most)
        enough = predictor.capacity_for(plan.target)
        chosen = sizing.spread(max(enough, running))
        rows = [
            {
                "blocks": c,
                "bytes": self._bytes(c),
                **predictor.predict(sizing.spread(self._in_engine_blocks(c))),
            }
            for c in capacities
        ]
        beyond = max(0, enough - sizing.primary)
        return {
            "schema_version": SCHEMA_VERSION,
            "kind": "plan",
            "model": plan.benchmark.model_name,
            "dataset": dataset_summary(self._workload),
            "concurrency": plan.benchmark.concurrency,
            "trace_block_size": self._trace_block,
            "length_scale": self._scale,
            "tokens_per_block": sizing.block_tokens,
            "block_bytes": sizing.block_bytes,
            "hit_curve": [
                {"blocks": c, "hit_blocks": self._curve.hits(c), "total_blocks": self._total}
                for c in capacities
            ],
            "capacities": rows,
            "best_hit_rate": predictor.best_hit_rate(),
            "enough": {
                "target": plan.target,
                "bytes": enough * sizing.block_bytes,
                "primary_bytes": chosen.primary * sizing.block_bytes,
                "host_bytes": beyond * sizing.block_bytes,
                "disk_bytes": sizing.disk_bytes(enough if beyond else 0),
            },
            "longest_request": sizing.longest_request(chosen.primary),
            "current": predictor.predict(sizing.current),
            "recommended": predictor.predict(chosen) | {"settings": sizing.settings_for(chosen)},
            "calibration": rates and asdict(rates),
            "not_applied": self._not_applied,
        }

    def verify(self, row: dict[str, Any]) -> None:
        tiers = TierBlocks(**row["tier_blocks"])
        if tiers.primary < self._sizing.least:
            logger.warning(
                "%d blocks cannot hold the longest request, so are not run", row["blocks"]
            )
            return
        logger.info("Verifying with %d, %d and %d blocks in the three tiers", *tiers)
        how: dict[str, Any] = {"arrivals": "closed", "cache_state": "cold", "warmup": 1}
        benchmark = replace(self._plan.benchmark, config=self._sizing.config_for(tiers), **how)
        with only_warnings(logger):
            report = report_of(benchmark)
        if failures := report["failed_requests"]:
            raise EngineError(f"{failures[0]['place']} failed to run: {failures[0]['error']}")
        row["measured_hit_rate"] = report["request_info"]["cache_hit_rate"]
        row["measured_seconds"] = report["performance"]["total_latency_ms"] / 1000


def run_plan(plan: Plan) -> None:
    b = plan.benchmark
    outputs = {"--report_json": b.report_json, "--report_html": b.report_html}
    check_outputs(outputs | {"--output_yaml": plan.output_yaml}, b.inputs)
    if not b.config.settings.kv_cache_config.enable_block_reuse:
        raise InputError("kv_cache_config.enable_block_reuse is off, so no cache would be hit")
    if plan.verify and plan.dataset.exists() and not plan.dataset.is_file():
        raise InputError(f"--verify reads {plan.dataset} again, so that has to be a plain file")
    planner = _Planner(plan)
    report = planner.report()
    try:
        if plan.verify:
            for row in (*(report["capacities"] if plan.blocks else ()), report["recommended"]):
                planner.verify(row)
    finally:
        contents = (
            (b.report_json, lambda: as_json(report)),
            (plan.output_yaml, lambda: [settings_yaml(report["recommended"]["settings"])]),
            (b.report_html, lambda: plan_page(report, planner.chart())),
        )
        write_each(contents, format_plan(report))
