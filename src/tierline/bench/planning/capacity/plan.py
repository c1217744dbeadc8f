"""`plan-capacity`: how many replicas, and how much cache, a load needs to meet its objectives."""

import logging
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from tierline.bench.benchmark import signals_ignored
from tierline.bench.definition import Benchmark
from tierline.bench.planning.capacity.calibrate import calibrate
from tierline.bench.planning.capacity.calibration import (
    Calibration,
    read_calibration,
)
from tierline.bench.planning.capacity.demand import Demand
from tierline.bench.planning.capacity.report import format_capacity, verdict_of
from tierline.bench.planning.capacity.search import Search
from tierline.bench.planning.capacity.space import Bounds, Setup, Space
from tierline.bench.planning.capacity.trials import Trial, Trials
from tierline.bench.planning.capacity.verify import room_for, verify
from tierline.bench.planning.plan_report import dataset_summary, settings_yaml
from tierline.bench.planning.simulated import check_chunking, check_supported
from tierline.bench.planning.tiers import Sizing
from tierline.bench.reports.files import as_json, check_outputs, write_each
from tierline.bench.reports.pages.capacity import capacity_page
from tierline.bench.reports.slo import objectives_in
from tierline.config import deploy as deploy_config
from tierline.config.names import DISK_BYTES, REMOTE_URL
from tierline.errors import InputError, TierlineError
from tierline.runtime import Model, model_seq_len

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1
_CURVE = 0.25, 0.5, 0.75  # of the highest load
_MORE_REPLICAS = 1.25, 1.5, 2  # that the frontier shows
_LEAST_REMOTE_BYTES = 64 << 20  # Valkey needs some for itself


@dataclass(frozen=True)
class CapacityPlan:
    benchmark: Benchmark  # the workload, its load, the objectives and the settings
    bounds: Bounds
    calibration: Path | None
    disk_cache_path: str | None
    verify: bool
    output_yaml: Path | None

    def check(self) -> None:
        b = self.benchmark
        b.check()
        check_supported(b.config)
        if not objectives_in(b.slo):
            raise InputError("plan-capacity needs an objective, such as --slo ttft_p95=1s")
        if b.config.value(REMOTE_URL):
            raise InputError(
                f"{b.config.origin(REMOTE_URL)}: a plan has a remote tier of its own; leave the URL"
                " out, and give --remote_cache_size if that is fixed"
            )
        if self.disk_cache_path and not (self.bounds.max_disk_size or b.config.value(DISK_BYTES)):
            raise InputError("--disk_cache_path needs --max_disk_size or --disk_cache_size")
        if self.verify and b.dataset and b.dataset.exists() and not b.dataset.is_file():
            raise InputError(f"--verify reads {b.dataset} again, so that has to be a plain file")
        outputs = {"--report_json": b.report_json, "--report_html": b.report_html}
        inputs = b.inputs | {"--calibration": self.calibration}
        check_outputs(outputs | {"--output_yaml": self.output_yaml}, inputs)


def _in_mebibytes(size: int) -> str:
    return f"{-(-size >> 20)}MiB"


class _Planner:
    def __init__(self, plan: CapacityPlan) -> None:
        self._plan, b = plan, plan.benchmark
        saved = read_calibration(plan.calibration) if plan.calibration else None
        model = Model(b.config.settings)
        if saved:
            saved.check_model(model)
        self._context = model_seq_len(b.config, model.spec, None)
        timed = replace(b, config=saved.applied_to(b.config)) if saved else b
        self._demand = Demand(b, workload := timed.workload(model, model.context))
        self._not_applied = b.flags_not_applied | workload.flags_not_applied(b.shaping)
        for name, reason in self._not_applied.items():
            logger.warning("%s is not applied: %s", name, reason)
        longest = max(sample.length for sample in workload.samples)
        check_chunking(b.config.settings, workload.samples)
        self._calibration: Calibration = saved or calibrate(b.config, b.model_name)
        config, machine = self._calibration.applied_to(b.config), self._calibration.machine
        self._room = room_for(machine, config.settings.world_size) if plan.verify else 0
        self._sizing = sizing = Sizing(
            config, model, longest, 0, plan.disk_cache_path, on_gpu=bool(machine.gpu)
        )
        useful = sum(sizing.blocks_to_hold(sample.length) for sample in workload.samples)
        self._space = Space(config, sizing, self._calibration, plan.bounds, useful, self._context)
        self._trials = Trials(self._space, self._demand, b.slo)

    def _described(self, trial: Trial) -> dict[str, Any]:
        setup, space = trial.setup, self._space
        return {
            "replicas": setup.replicas,
            "policy": setup.policy,
            **setup.step_limits,
            **space.bytes_of(setup),
            "max_seq_len": min(self._context, self._sizing.longest_request(setup.primary)),
            "load": trial.load,
            "passed": trial.passed,
            "cost_per_hour": space.price_of(setup) if space.prices else None,
            "prediction": trial.prediction,
        }

    def _settings(self, setup: Setup) -> dict[str, Any]:
        sizes, machine = self._space.bytes_of(setup), self._calibration.machine
        deploy = {
            "version": deploy_config.VERSION,
            "replicas": setup.replicas,
            "policy": setup.policy,
            "ranks_per_node": self._sizing.footprint.ranks,
            "cpus_per_rank": machine.threads,
            "gpus": bool(machine.gpu),
            "memory": _in_mebibytes(sizes["memory_bytes"]),
        }
        if setup.remote:
            deploy["cache_size"] = _in_mebibytes(max(sizes["remote_bytes"], _LEAST_REMOTE_BYTES))
        return self._sizing.settings_for(setup.tiers) | setup.step_limits | {"deploy": deploy}

    def _cost(self, chosen: Trial) -> dict[str, float] | None:
        if not (self._space.prices and (figures := chosen.prediction)):
            return None
        hourly, outputs = self._space.price_of(chosen.setup), figures["output_tok_s"]
        return {
            "per_hour": hourly,
            "per_million_tokens": hourly * 1e6 / 3600 / (figures["input_tok_s"] + outputs),
            "per_million_output_tokens": hourly * 1e6 / 3600 / outputs,
        }

    def report(self) -> dict[str, Any]:
        trials, demand, space, b = self._trials, self._demand, self._space, self._plan.benchmark
        self._chosen = chosen = (search := Search(trials)).cheapest()
        setup = chosen.setup
        for factor in _MORE_REPLICAS:
            if (more := max(round(setup.replicas * factor), setup.replicas + 1)) in space.replicas:
                trials.of(setup._replace(replicas=more))
        tried = list(trials.tried)
        logger.info("Finding the highest load")
        limit = search.limit_of(chosen)
        for share in _CURVE:
            trials.of(setup, demand.times(share, limit.highest_passing))
        curve = sorted((t for t in trials.tried if t.setup == setup), key=attrgetter("load"))
        chosen = chosen if chosen.prediction else trials.whole(setup, demand.load)
        return {
            "schema_version": SCHEMA_VERSION,
            "kind": "capacity_plan",
            "model": b.model_name,
            "dataset": dataset_summary(demand.workload),
            "load": {"kind": demand.kind, "value": demand.load},
            "plan": self._described(chosen),
            "settings": self._settings(setup) if chosen.passed else None,
            "limit": limit._asdict(),
            "prices": space.prices and space.prices._asdict(),
            "cost": self._cost(chosen),
            "curve": [
                {"load": t.load, "passed": t.passed, "prediction": t.prediction} for t in curve
            ],
            "tried": list(map(self._described, tried)),
            "verification": None,
            "calibration": self._calibration.as_json(),
            "not_applied": self._not_applied,
        }

    def verification(self) -> dict[str, Any]:
        return verify(self._trials, self._sizing, self._chosen.setup, self._room)


def run_capacity_plan(plan: CapacityPlan) -> None:
    plan.check()
    b = plan.benchmark
    planner = _Planner(plan)
    report = planner.report()
    try:
        if plan.verify:
            report["verification"] = planner.verification()
    finally:
        settings = report["settings"]
        contents = (
            (b.report_json, lambda: as_json(report)),
            (plan.output_yaml if settings else None, lambda: [settings_yaml(settings)]),
            (b.report_html, lambda: capacity_page(report)),
        )
        with signals_ignored():
            write_each(contents, format_capacity(report))
    if not settings:
        raise TierlineError(f"no setup meets the objectives. {verdict_of(report)}")
