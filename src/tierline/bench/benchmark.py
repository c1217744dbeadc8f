"""One benchmark from start to end: check, load, warm up, measure, report."""

import logging
import random
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tierline.backends.choice import choose_backend
from tierline.bench import report as reports
from tierline.bench.cache_state import scratch_tier
from tierline.bench.dataset import Sample, read_dataset
from tierline.bench.files import as_json, check_outputs, write_whole
from tierline.bench.iterations import IterationLog
from tierline.bench.load import ClosedLoop, Load
from tierline.bench.profile import profile_report
from tierline.bench.report import Run
from tierline.bench.sampler_options import read_sampling
from tierline.bench.synthetic import DEFAULT_SEED, Vocabulary, built_in_samples
from tierline.bench.text_report import format_dataset, format_report
from tierline.config.resolve import DISK_BYTES, Configuration
from tierline.errors import EngineError, InputError, TierlineError
from tierline.progress import progress_bar
from tierline.runtime.assembly import Runtime
from tierline.runtime.model import Model
from tierline.runtime.reuse import PRIVATE
from tierline.runtime.world import check_world

logger = logging.getLogger(__name__)

_BUILT_IN_REQUESTS = {"throughput": 16, "latency": 4}


@dataclass(frozen=True)
class Benchmark:
    command: str
    config: Configuration
    model_name: str
    model_path: str | None = None
    config_file: Path | None = None
    dataset: Path | None = None
    sampler_options: Path | None = None
    num_requests: int = 0
    warmup: int = 2
    concurrency: int = -1
    duration: float | None = None
    streaming: bool = False
    profile: bool = False
    eos_id: int = -1
    cache_state: str | None = None
    report_json: Path | None = None
    output_json: Path | None = None
    request_json: Path | None = None
    iteration_log: Path | None = None
    flags_not_applied: dict[str, str] = field(default_factory=dict)


def run_benchmark(benchmark: Benchmark) -> None:
    """Prints and writes the reports, and then raises whatever kept the run from being whole."""
    if benchmark.cache_state == "cold" and benchmark.config.value(DISK_BYTES):
        with scratch_tier(benchmark.config) as config:
            run = _start(replace(benchmark, config=config))
            run.scratch_tier = True
            _finish(benchmark, run)
    else:
        _finish(benchmark, _start(benchmark))


def _finish(benchmark: Benchmark, run: Run) -> None:
    log = IterationLog(run.runtime) if benchmark.iteration_log else None
    try:
        _measure(run, log, benchmark.profile)
        run.runtime.close()
    except KeyboardInterrupt:
        run.partial = True
        raise
    finally:
        with _signals_ignored():
            run.partial |= run.runtime.thread.failure is not None
            run.runtime.close(hurry=True)
            _publish(benchmark, run, log)
    if failure := run.runtime.thread.failure:
        raise EngineError(failure)
    if run.failures:
        index, error = min(run.failures.items())
        raise EngineError(
            f"{len(run.failures)} of {len(run.samples)} requests failed; the first is"
            f" {run.samples[index].place}: {error}"
        )


def _start(benchmark: Benchmark) -> Run:
    """Checks all that can be checked before it loads the weights."""
    b, settings = benchmark, benchmark.config.settings
    check_world(settings)
    if b.duration and b.concurrency <= 0:
        raise InputError("--duration needs --concurrency, or else every request starts at once")
    if b.profile and choose_backend(settings.backend) != "native":
        raise InputError(
            "--profile times the native backend's operations; add --backend native, or profile"
            " the pytorch backend with Nsight Systems"
        )
    check_outputs(
        {
            "--report_json": b.report_json,
            "--output_json": b.output_json,
            "--request_json": b.request_json,
            "--iteration_log": b.iteration_log,
        },
        {"--dataset": b.dataset, "--config": b.config_file, "--sampler_options": b.sampler_options},
    )
    greedy = settings.generation_config != "auto"
    params, not_applied = read_sampling(b.sampler_options, b.eos_id, settings.seed, greedy)
    not_applied |= b.flags_not_applied
    if b.cache_state == "warm" and not b.config.value(DISK_BYTES):
        not_applied["--cache_state"] = "there is no disk tier, and the others always start empty"
    for name, reason in not_applied.items():
        logger.warning("%s is not applied: %s", name, reason)

    model = Model(settings)
    if b.output_json:
        model.require_tokenizer("--output_json")
    concurrency = b.concurrency if b.concurrency > 0 else None
    load = Load(model.complete(params), concurrency, b.streaming, b.duration)
    samples = _samples(b, model)
    logger.info("Workload:\n%s", format_dataset(reports.dataset_details(samples, b.dataset)))
    runtime = Runtime(b.config, model, max(sample.length for sample in samples))
    not_applied |= runtime.not_applied
    names = b.command, b.model_name, b.model_path
    return Run(*names, b.dataset, samples, load, b.warmup, runtime, not_applied)


def _samples(benchmark: Benchmark, model: Model) -> list[Sample]:
    given = benchmark.config.settings.max_seq_len
    longest = given or model.spec.rope.context
    if benchmark.dataset is None:
        count = benchmark.num_requests or _BUILT_IN_REQUESTS[benchmark.command]
        vocabulary = Vocabulary(model.spec.vocab_size, model.end_tokens)
        return built_in_samples(
            vocabulary, count, min(longest, model.spec.sliding_window or longest)
        )
    samples = read_dataset(benchmark.dataset, model, benchmark.num_requests or None)
    if len(samples) < benchmark.num_requests:
        logger.warning("The dataset has only %d rows, and none is repeated", len(samples))
    for sample in samples:
        if sample.length > longest:
            limit, cure = (
                ("max_seq_len", ", or raise that") if given else ("the model's context", "")
            )
            raise InputError(
                f"{sample.place}: {len(sample.tokens)} input and {sample.output_tokens} output"
                f" tokens are over {limit} of {longest}; shorten or remove the row{cure}"
            )
    return samples


def _measure(run: Run, log: IterationLog | None, profile: bool) -> None:
    runtime, runnable = run.runtime, []
    for index, sample in enumerate(run.samples):
        if reason := runtime.refusal(len(sample.tokens), sample.output_tokens):
            run.failures[index] = reason
        else:
            runnable.append((index, sample))
    if run.failures:
        logger.warning("%d requests are refused; the report says why", len(run.failures))

    if run.warmup and runnable:
        chosen = random.Random(DEFAULT_SEED).choices(runnable, k=run.warmup)
        # Private, so that the warm-up neither reads a tier nor leaves anything in one.
        load = replace(run.load, streaming=False, duration=None, reuse=PRIVATE)
        warmup = ClosedLoop(runtime, chosen, load)
        try:
            with progress_bar("Warming up", len(chosen)) as show:
                warmup.run(show)
        except KeyboardInterrupt:
            runtime.thread.stop()
            runtime.engine.reset_counters()
            raise
        runtime.thread.call(runtime.engine.reset_counters)
    if log:
        runtime.thread.call(lambda: runtime.engine.observers.append(log.observe))

    loop = ClosedLoop(runtime, runnable, run.load)
    loop.measurements, loop.failures = run.measurements, run.failures
    with progress_bar("Benchmarking", len(run.samples)) as show:
        if profile:
            runtime.thread.call(runtime.ranks.take_profiles)
        started = time.perf_counter()
        loop.run(show)
        seconds = time.perf_counter() - started
    if profile and not runtime.thread.failure:
        run.profile = profile_report(runtime.thread.call(runtime.ranks.take_profiles), seconds)


def _publish(benchmark: Benchmark, run: Run, log: IterationLog | None) -> None:
    """Files come first, and one that cannot be written does not cost the others."""
    report = reports.build_report(run)
    contents = (
        (benchmark.report_json, lambda: as_json(report)),
        (benchmark.output_json, lambda: as_json(reports.build_outputs(run))),
        (benchmark.request_json, lambda: as_json(reports.build_requests(run))),
        (benchmark.iteration_log, lambda: log.lines() if log else ()),
    )
    problems = []
    for path, make in contents:
        try:
            if path:
                write_whole(path, make())
        except TierlineError as error:
            problems.append(str(error))
    print(format_report(report), flush=True)
    if problems:
        raise TierlineError("; ".join(problems))


@contextmanager
def _signals_ignored() -> Iterator[None]:
    """Keeps a second Ctrl-C from costing the report."""
    handlers = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
