"""`calibrate`: times a replica's steps, its tiers and its server on this machine."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from tierline import machine
from tierline.bench.definition import DEFAULT_TIMEOUT
from tierline.bench.load import Load, Results
from tierline.bench.planning.capacity.calibration import (
    TIMED_SETTINGS,
    Calibration,
    Machine,
    shape_of,
)
from tierline.bench.planning.local_servers import serving
from tierline.bench.planning.probes import GREEDY, probing_tiers, rounds
from tierline.bench.planning.simulated import check_supported
from tierline.bench.planning.step_timing import time_steps, timing_engine
from tierline.bench.planning.tiers import Sizing
from tierline.bench.reports.files import as_json, check_outputs, write_each
from tierline.bench.reports.text_layout import brief, labelled, section
from tierline.bench.targets.endpoint.address import Address
from tierline.bench.workloads.sample import Sample, TracePrompt, Vocabulary, conversations_of
from tierline.config.resolve import Configuration
from tierline.config.sizes import GIB, format_size
from tierline.errors import EngineError
from tierline.logs import only_warnings
from tierline.runtime import Loaded, Model, first_write_seconds
from tierline.simulation.costs import Costs, Work

logger = logging.getLogger(__name__)

_TIER_PROBE, _TIER_OUTPUT, _WRITING_SECONDS = 256, 4, 5
_STREAMS, _STREAMED_TOKENS, _PASSERS, _SERVER_SECONDS = 8, 17, 5, 12
_FRESH_BYTES = GIB // 4
_PROCESS_BYTES = GIB  # of a rank beside its weights, its steps and its cache, with some to spare


def _machine(loaded: Loaded, memory: int) -> Machine:
    needs, tier = [worker.needs for worker in loaded.workers], loaded.primary_tier
    base = sum(n.scratch_bytes + _PROCESS_BYTES + (0 if n.gpu else n.weight_bytes) for n in needs)
    gpu = (found.name, tier.blocks * tier.block_bytes) if (found := needs[0].gpu) else (None, 0)
    return Machine(machine.processor_name(), loaded.settings.num_threads or 1, memory, base, *gpu)


def _fresh_block_cost(loaded: Loaded) -> float:
    if loaded.workers[0].needs.gpu:  # its cache is all there from the start
        return 0
    return first_write_seconds(_FRESH_BYTES) * loaded.primary_tier.block_bytes / _FRESH_BYTES


def _server_costs(url: str, name: str, model: Model) -> dict[str, float]:
    """Those fields of `Costs`, from differences between adjacent runs."""
    from tierline.bench.targets.endpoint.client import EndpointLoad, Server  # slow to import

    server = Server(Address.of(url, None), name, DEFAULT_TIMEOUT)
    prompt = TracePrompt.unshared(0, 1, Vocabulary.within(model))

    def seconds(outputs: Sequence[int], streaming: bool, at_once: int | None = None) -> float:
        load, results = Load(GREEDY, at_once, streaming=streaming), Results()
        samples = [Sample(prompt, tokens, "a probe") for tokens in outputs]
        EndpointLoad(server, model, load, results, None).run(
            conversations_of(samples), lambda done: None
        )
        if results.failures:
            raise EngineError(f"calibration failed: {min(results.failures.values()).message}")
        return (results.wall_time or 0) / 1e9

    requests, hold_ups, streams = [], [], {1: list[float](), _STREAMS: list[float]()}
    for _ in rounds(_SERVER_SECONDS):
        for count, extras in streams.items():
            batch = [_STREAMED_TOKENS] * count
            extras.append((seconds(batch, True) - seconds(batch, False)) / _STREAMED_TOKENS)
        step = (seconds([_STREAMED_TOKENS], False) - seconds([1], False)) / (_STREAMED_TOKENS - 1)
        requests.append(seconds([1], True) - step)
        # Beside one stream, the same number of tokens goes to several requests or to one.
        several = seconds([_STREAMED_TOKENS, *[1] * _PASSERS], True, at_once=2)
        hold_ups.append((several - seconds([_STREAMED_TOKENS, _PASSERS], True)) / (_PASSERS - 1))
    one, many = (max(0, median(extras)) for extras in streams.values())
    token = max(0, many - one) / (_STREAMS - 1)
    request = max(0, median(requests))
    return {
        "request": request,
        "request_share": min(max(0, median(hold_ups)), request) / (request or 1),
        "streamed_step": max(0, one - token),
        "streamed_token": token,
    }


def calibrate(config: Configuration, name: str) -> Calibration:
    check_supported(config)
    model, memory = Model(config.settings), machine.available_memory().available
    logger.info("Calibrating, which takes about a minute")
    with only_warnings(logger):
        with timing_engine(config, model) as runtime:
            step, loaded = time_steps(runtime), runtime.loaded
            fresh = _fresh_block_cost(loaded)  # before any memory is freed, which would be quicker
        del runtime
        gc.collect()  # frees the weights, which are loaded again
        size = config.settings.kv_cache_config.tokens_per_block
        longest = min(max(_TIER_PROBE, 2 * size) + _TIER_OUTPUT, loaded.max_seq_len)
        sizing = Sizing(loaded.config, model, longest, 0, None)
        with probing_tiers(sizing, model, longest) as prober:
            host, disk = prober.load_costs(longest - _TIER_OUTPUT, size)
            write = prober.write_cost(longest - _TIER_OUTPUT, _TIER_OUTPUT, size, _WRITING_SECONDS)
        del prober
        gc.collect()
        with serving(loaded.config.given() | {"served_model_name": "probe"}) as url:
            server = _server_costs(url, "probe", model)
    tables = len(sizing.groups.tables)  # the probes count a block in each of them as one
    costs = Costs(
        step,
        **server,
        host_block=host / tables,
        disk_block=disk / tables,
        store_write=write / tables,
        fresh_block=fresh,
    )
    settings = {setting: config.value(setting) for setting in TIMED_SETTINGS}
    settings["backend"] = loaded.settings.backend
    settings["num_threads"] = loaded.settings.num_threads
    return Calibration(name, shape_of(model), settings, _machine(loaded, memory), costs)


def format_calibration(calibration: Calibration) -> str:
    found, costs = calibration.machine, calibration.costs
    chunk, batch = costs.step.tokens[-1][0], costs.step.samples[-1][0]
    prefill = costs.step.seconds(Work(chunk, 1, 0, 0, chunk * chunk / 2))
    facts = {
        "Model": calibration.model,
        "Machine": f"{found.gpu or found.processor}, {found.threads} threads a rank",
        "Memory For The Cache": format_size(max(0, found.memory_bytes - found.base_bytes)),
        f"Prefill Of {chunk} (tokens/sec)": brief(chunk / prefill),
        **{
            f"Decode Of {n} (tokens/sec)": brief(n / costs.step.seconds(Work(n, n, 0, 0, 0)))
            for n in (1, batch)
        },
        "Server, For A Request (ms)": brief(costs.request * 1000),
    }
    return "\n".join(section("CALIBRATION", labelled(facts)))


def run_calibration(
    config: Configuration, name: str, output: Path, config_file: Path | None
) -> None:
    check_outputs({"--output": output}, {"--config": config_file})
    calibration = calibrate(config, name)
    write_each([(output, lambda: as_json(calibration.as_json()))], format_calibration(calibration))
