"""Runs a plan's servers on this machine, or as many of them as it has room for."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tierline import machine
from tierline.bench.benchmark import report_of
from tierline.bench.planning.capacity.calibration import Machine
from tierline.bench.planning.capacity.space import Setup
from tierline.bench.planning.capacity.trials import Trials
from tierline.bench.planning.local_servers import remote_store, serving
from tierline.bench.planning.tiers import Sizing
from tierline.bench.studies.figures import at, summary_of
from tierline.config.names import DISK_PATH, REMOTE_URL
from tierline.config.resolve import from_mapping, resolve
from tierline.errors import EngineError, InputError
from tierline.logs import only_warnings
from tierline.runtime import scratch_tier

logger = logging.getLogger(__name__)


def room_for(calibrated: Machine, ranks: int) -> int:
    """How many replicas this machine has the cores or the GPUs for."""
    if calibrated.gpu:
        count, needed = machine.visible_gpus() // ranks, f"{ranks} GPUs"
    else:
        found, cores = machine.processors(), ranks * calibrated.threads
        count, needed = min(len(found.cores), found.quota or 1 << 30) // cores, f"{cores} cores"
    if not count:
        raise InputError(f"--verify needs {needed} for one replica, and this machine has fewer")
    if calibrated.processor != (here := machine.processor_name()):
        logger.warning("The calibration is of %s, but this is %s", calibrated.processor, here)
    return count


def _figures(report: dict[str, Any]) -> dict[str, Any]:
    if failures := report["failed_requests"]:
        raise EngineError(f"{failures[0]['place']} failed to run: {failures[0]['error']}")
    percentiles = summary_of([report])["percentiles_ms"]
    return {
        "objectives": report["objectives"],
        "overloaded": report["arrivals"]["overloaded"],
        "percentiles_ms": {name: value for name, [value] in percentiles.items()},
        "cache_hit_rate": at(report, "request_info.cache_hit_rate"),
        "requests_s": at(report, "performance.request_throughput_req_s"),
        "output_tok_s": at(report, "performance.system_output_throughput_tok_s"),
    }


def verify(trials: Trials, sizing: Sizing, planned: Setup, room: int) -> dict[str, Any]:
    """Fewer replicas get their share of the load and of the remote tier."""
    from tierline.bench.targets.endpoint.target import CLIENT_SETTINGS  # slow to import

    sizes = trials.space.bytes_of(planned)
    each = sizes["memory_bytes"] + sizes["remote_bytes"] // planned.replicas
    count = min(planned.replicas, room, max(1, machine.available_memory().available // each))
    load = trials.demand.times(share := count / planned.replicas)
    # Replicas on one host have one disk tier.
    setup = planned._replace(
        replicas=count, remote=round(planned.remote * share), disk=planned.disk * count
    )
    settings = sizing.settings_for(setup.tiers) | setup.step_limits
    benchmark = trials.demand.benchmark_at(load)
    own = {name: value for name, value in settings.items() if name in CLIENT_SETTINGS}
    logger.info("Verifying with %d of the %d replicas", count, planned.replicas)
    with ExitStack() as stack, only_warnings(logger):
        if setup.disk:
            config = stack.enter_context(scratch_tier(sizing.config_for(setup.tiers)))
            settings[DISK_PATH] = config.value(DISK_PATH)
        if size := trials.space.bytes_of(setup)["remote_bytes"]:
            settings[REMOTE_URL] = stack.enter_context(remote_store(size))
        if count > 1:
            settings |= {"data_parallel_size": count, "router_policy": setup.policy}
        url, client = stack.enter_context(serving(settings)), resolve(from_mapping(own, "--verify"))
        report = report_of(replace(benchmark, config=client, endpoint=url))
    return {
        "replicas": count,
        "load": load,
        "predicted": trials.whole(setup, load, shares_disk=True).prediction,
        "measured": _figures(report),
    }
