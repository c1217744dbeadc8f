"""One benchmark from start to end: check, load, warm up, measure, report."""

import gc
import logging
import os
import random
import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from tierline.bench.definition import DEFAULT_TIMEOUT, Benchmark
from tierline.bench.load import Failure, Load
from tierline.bench.reports import json_report as reports
from tierline.bench.reports.files import as_json, check_outputs, write_each
from tierline.bench.reports.json_report import Run
from tierline.bench.reports.pages.run import run_page
from tierline.bench.reports.text_report import format_dataset, format_report
from tierline.bench.sampler_options import read_sampling
from tierline.bench.targets.endpoint.address import Address
from tierline.bench.targets.engine.iterations import IterationLog, TierHistory
from tierline.bench.targets.engine.target import EngineTarget
from tierline.bench.targets.interface import Target
from tierline.bench.workloads.sample import conversations_of
from tierline.bench.workloads.synthetic import DEFAULT_SEED
from tierline.config.names import REMOTE_URL
from tierline.config.resolve import DISK_BYTES
from tierline.errors import EngineError, InputError
from tierline.progress import progress_bar
from tierline.runtime import Model, ModelInfo, Runtime, preflight, scratch_tier

if TYPE_CHECKING:
    from tierline.bench.targets.endpoint.target import EndpointTarget

logger = logging.getLogger(__name__)

_OUTPUTS = "report_json", "report_html", "output_json", "request_json", "iteration_log"
_LONG_TRACE_SECONDS = 600


def run_benchmark(benchmark: Benchmark) -> None:
    """Prints and writes the reports, and then raises whatever kept the run from being whole."""
    b = benchmark
    check_outputs({f"--{name}": getattr(b, name) for name in _OUTPUTS}, b.inputs)
    with _started(b) as run:
        log = history = None
        if isinstance(engine := run.target, EngineTarget):
            log = IterationLog(engine.runtime) if b.iteration_log else None
            history = TierHistory(engine.runtime) if b.report_html else None
            engine.observers += (recorder.observe for recorder in (log, history) if recorder)

        def publish() -> None:
            report = reports.build_report(run)
            contents = (
                (b.report_json, lambda: as_json(report)),
                (b.output_json, lambda: as_json(reports.build_outputs(run))),
                (b.request_json, lambda: as_json(reports.build_requests(run))),
                (b.iteration_log, lambda: log.lines() if log else ()),
                (b.report_html, lambda: run_page(report, run.results.measurements, history)),
            )
            write_each(contents, format_report(report))

        _finish(run, publish)
    if failures := run.results.failures:
        samples, (index, failure) = run.workload.samples, min(failures.items())
        raise EngineError(
            f"{len(failures)} of {len(samples)} requests failed; the first is"
            f" {samples[index].place}: {failure.message}"
        )


def report_of(benchmark: Benchmark) -> dict[str, Any]:
    """Runs it without a word of output. Requests may have failed."""
    gc.collect()  # frees any earlier engine, since this one sizes its cache by the free memory
    with _started(benchmark) as run:
        _finish(run, lambda: None)
        return reports.build_report(run)


@contextmanager
def _started(benchmark: Benchmark) -> Iterator[Run]:
    """With the cache in the state that was asked for."""
    b, state = benchmark, benchmark.cache_state
    b.check()
    with ExitStack() as stack:
        salt, apart = None, state in ("cold", "primed")
        if apart and (b.endpoint or b.config.value(REMOTE_URL)):
            salt = secrets.token_hex(16)
        if scratch := apart and not b.endpoint and bool(b.config.value(DISK_BYTES)):
            b = replace(b, config=stack.enter_context(scratch_tier(b.config)))
        if state == "primed" and (salt or scratch):
            _finish(_start(replace(b, warmup=0, cache_state=None), salt, scratch), lambda: None)
        yield _start(b, salt, scratch)


def _start(benchmark: Benchmark, salt: str | None, scratch: bool) -> Run:
    """Checks all that can be checked before it loads the weights."""
    b, settings = benchmark, benchmark.config.settings
    greedy = b.endpoint is not None or not settings.has_sampling_defaults
    params, not_applied = read_sampling(b.sampler_options, b.eos_id, settings.seed, greedy)
    target: Target
    if b.endpoint:
        target = server = _endpoint(b, b.endpoint, model_info := ModelInfo(settings), salt)
        workload = b.workload(model_info, server.context)
    else:
        config = preflight(b.config)
        if b.profile and config.settings.backend != "native":
            raise InputError(
                "--profile times the native backend's operations; add --backend native, or profile"
                " the pytorch backend with Nsight Systems"
            )
        model = Model(settings)
        if b.output_json:
            model.require_tokenizer("--output_json")
        params = model.complete(params)
        workload = b.workload(model, model.context)
    load = b.load(params, workload)
    if load.arrivals == "trace" and not load.duration and workload.seconds > _LONG_TRACE_SECONDS:
        logger.warning(
            "The trace's arrivals take %.0f minutes; --time_scale, --num_requests, --duration or"
            " --arrivals closed would shorten that",
            workload.seconds / 60,
        )
    if b.users and b.users > (sessions := len(conversations_of(workload.samples))):
        logger.warning("The workload has only %d sessions, so other users stay idle", sessions)
    parsers = b.config.given().keys() & {"tool_call_parser", "reasoning_parser"}
    not_applied |= dict.fromkeys(sorted(parsers), "a benchmark does not read the model's replies")
    not_applied |= b.flags_not_applied | workload.flags_not_applied(b.shaping)
    is_untimed = workload.is_timed and load.arrivals != "trace" and not workload.has_delays
    if b.time_scale is not None and is_untimed:
        not_applied["--time_scale"] = "the requests do not arrive at the trace's times"
    is_kept = b.endpoint or b.config.value(DISK_BYTES) or b.config.value(REMOTE_URL)
    if b.cache_state in ("warm", "primed") and not is_kept:
        not_applied["--cache_state"] = "there is no disk tier, and the others always start empty"
    if b.endpoint and salt and b.cache_state and server.ignores_salts(load):
        salt = None
        not_applied["--cache_state"] = "the server ignores cache_salt; restart it instead"
    for name, reason in not_applied.items():
        logger.warning("%s is not applied: %s", name, reason)
    logger.info("Workload:\n%s", format_dataset(reports.dataset_details(workload)))

    if b.endpoint:
        state = "unknown" if not salt else "primed" if b.cache_state == "primed" else "salted"
    else:
        runtime = Runtime(config, model, max(sample.length for sample in workload.samples))
        target = EngineTarget(runtime, b.command, b.profile, scratch, salt)
        is_shared = runtime.loaded.remote_url and b.cache_state != "cold"
        state = "warm" if runtime.loaded.disk_tier.blocks_at_start or is_shared else "cold"
    names, not_applied = (b.command, b.model_name, b.model_path), not_applied | target.not_applied
    return Run(*names, workload, load, b.warmup, b.slo, state, target, not_applied)


def _endpoint(b: Benchmark, url: str, model_info: ModelInfo, salt: str | None) -> "EndpointTarget":
    from tierline.bench.targets.endpoint.target import EndpointTarget  # aiohttp is slow to import

    key = b.api_key or os.environ.get("TIERLINE_API_KEY") or os.environ.get("OPENAI_API_KEY")
    timeout = b.request_timeout or DEFAULT_TIMEOUT
    return EndpointTarget(
        b.config, model_info, Address.of(url, key), b.served_model_name, timeout, salt, b.replica
    )


def _finish(run: Run, publish: Callable[[], None]) -> None:
    try:
        _measure(run)
        run.target.close(hurry=False)
    except KeyboardInterrupt:
        run.partial = True
        raise
    finally:
        with signals_ignored():
            run.partial |= run.target.failure is not None
            run.target.close(hurry=True)
            publish()
    if failure := run.target.failure:
        raise EngineError(failure)


def _measure(run: Run) -> None:
    target, results, runnable = run.target, run.results, []
    for turns in conversations_of(run.workload.samples):
        fitting = list(takewhile(lambda turn: not target.refusal(turn.sample), turns))
        if rest := turns[len(fitting) :]:
            results.fail(rest, Failure("refused", str(target.refusal(rest[0].sample))))
        if fitting:
            runnable.append(fitting)
    if results.failures:
        logger.warning("%d requests are refused; the report says why", len(results.failures))

    if run.warmup and runnable:
        chosen = random.Random(DEFAULT_SEED).choices(runnable, k=run.warmup)
        load = Load(run.load.params, run.load.concurrency, run.load.streaming)
        with progress_bar("Warming up", len(chosen)) as show:
            target.warm_up([turns[0].sample for turns in chosen], load, show)
    with progress_bar("Benchmarking", len(run.workload.samples)) as show:
        target.measure(runnable, run.load, results, show)


@contextmanager
def signals_ignored() -> Iterator[None]:
    """Keeps a second Ctrl-C from costing the report."""
    handlers = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
