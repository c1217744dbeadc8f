"""The flags that `tierline bench`'s commands share, and the Benchmark that they define."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from tierline.bench.definition import DEFAULT_TIMEOUT, Benchmark
from tierline.bench.reports.slo import parse_slo
from tierline.bench.workloads.dataset import DEFAULT_OUTPUT
from tierline.bench.workloads.traces.rows import DEFAULT_TRACE_BLOCK
from tierline.cli.common_flags import CommonFlags
from tierline.cli.options import (
    FILE,
    F,
    Number,
    from_flags,
    setting_options,
    take_assignments,
    with_options,
)
from tierline.config.foreign import NO_HOOKS, NO_IMAGES, NO_SPECULATION
from tierline.config.resolve import Assignment, from_mapping, resolve
from tierline.errors import InputError

_REFUSED_FLAGS = {
    "engine_dir": "TensorRT engines are not read (give --model a Hugging Face checkpoint)",
    "modality": NO_IMAGES,
    "custom_module_dirs": NO_HOOKS,
    "medusa_choices": NO_SPECULATION,
}
_NO_HEURISTIC = "it feeds a heuristic for batch sizes, which Tierline does not use"
_FLAGS_NOT_APPLIED = {
    "target_input_len": _NO_HEURISTIC,
    "target_output_len": _NO_HEURISTIC,
    "image_data_format": "it tunes image input",
    "data_device": "it tunes image input",
}
_COUNT = click.IntRange(0, 1 << 30)
_SECONDS = Number(0, 1e9, min_open=True)


def dataset_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option("--num_requests", type=_COUNT, default=0, help="The first N rows; 0 for all."),
        click.option(
            "--trace_block_size",
            type=click.IntRange(1, 1 << 24),
            help="The tokens that a trace's hash id stands for."
            f"  [default: {DEFAULT_TRACE_BLOCK}, or 16 in Bailian's and our own traces]",
        ),
        click.option(
            "--length_scale",
            type=Number(0, 64, min_open=True),
            help="Multiplies a trace's lengths.",
        ),
        click.option(
            "--output_len",
            type=click.IntRange(1, 1 << 24),
            help=f"Of built-in requests, and of rows that give none (turns: {DEFAULT_OUTPUT}).",
        ),
    ]
    return with_options(options)(command)


def arrival_options(concurrency: int) -> Callable[[F], F]:
    """When requests are sent, and how soon they should be answered."""
    options: list[Callable[[F], F]] = [
        click.option("--concurrency", default=concurrency, help="Open requests; -1 for no limit."),
        click.option(
            "--users",
            type=click.IntRange(1, 1 << 30),
            help="Each holds one session after another, and pauses between its turns.",
        ),
        click.option("--duration", type=_SECONDS, help="Start no request after this many seconds."),
        click.option(
            "--arrivals",
            type=click.Choice(["closed", "trace"], case_sensitive=False),
            help="closed sends as places free up. throughput follows a trace's times by default.",
        ),
        click.option(
            "--time_scale", type=Number(0, 1e6), help="Multiplies arrival times and delays."
        ),
        click.option(
            "--request_rate", type=Number(1e-6), help="Random arrivals, this many a second."
        ),
        click.option(
            "--burstiness",
            type=Number(1e-3),
            help="Of those: 1, the default, is Poisson, less is burstier, and inf is even.",
        ),
        click.option(
            "--slo",
            multiple=True,
            metavar="LIMITS",
            help="Objectives, as in ttft_p95=1s,tpot_p99=100ms. For goodput: ttft=500ms,tpot=50ms.",
        ),
    ]
    return with_options(options)


def load_options(concurrency: int) -> Callable[[F], F]:
    options: list[Callable[[F], F]] = [
        click.option(
            "--dataset", type=FILE, help="Rows or a trace. Without it, a built-in workload."
        ),
        dataset_options,
        click.option("--warmup", type=_COUNT, default=2, help="Requests before the clock starts."),
        arrival_options(concurrency),
        click.option(
            "--eos_id",
            type=click.IntRange(min=-1),
            default=-1,
            help="A token that ends an output; -1 always generates the full length.",
        ),
        click.option("--sampler_options", type=FILE, help="A YAML file of sampling parameters."),
        click.option("--endpoint", metavar="URL", help="Measure this OpenAI-compatible server."),
        click.option("--api_key", help="For the server. Or set TIERLINE_API_KEY."),
        click.option(
            "--replica",
            metavar="URL",
            multiple=True,
            help="A server behind it, whose /metrics are read.  [default: those that it lists]",
        ),
        click.option("--served_model_name", help="The server's name for the model."),
        click.option(
            "--request_timeout",
            type=_SECONDS,
            help=f"Seconds that the server may be silent.  [default: {DEFAULT_TIMEOUT:g}]",
        ),
        setting_options,
        click.option("--no_skip_tokenizer_init", is_flag=True, hidden=True),
        *(click.option(f"--{name}", hidden=True) for name in _REFUSED_FLAGS | _FLAGS_NOT_APPLIED),
    ]
    return with_options(options)


def report_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option("--report_json", type=FILE, help="Write the report here."),
        click.option("--report_html", type=FILE, help="Write a page with charts here."),
    ]
    return with_options(options)(command)


def model_flags(common: CommonFlags) -> list[Assignment]:
    flag = "--model_path" if common.model_path else "--model"
    return from_flags(
        [(flag, "model", common.checkpoint()), ("--revision", "revision", common.revision)]
    )


class BenchmarkFlags:
    """A command's options, from which it can make several benchmarks."""

    def __init__(self, command: str, common: CommonFlags, options: dict[str, Any]) -> None:
        for name, reason in _REFUSED_FLAGS.items():
            if options.pop(name, None) is not None:
                raise InputError(f"--{name}: {reason}; remove the flag")
        not_applied = {
            f"--{name}": reason
            for name, reason in _FLAGS_NOT_APPLIED.items()
            if options.pop(name, None) is not None
        }
        skip_tokenizer = False if options.pop("no_skip_tokenizer_init", None) else None
        given, config_file = take_assignments(options)
        defaults = {"max_batch_size": 1} if command == "latency" else {}
        self._assignments = [
            *from_mapping(defaults, f"default for {command}"),
            *given,
            *model_flags(common),
            *from_flags([("--no_skip_tokenizer_init", "skip_tokenizer_init", skip_tokenizer)]),
        ]
        self._fields: dict[str, Any] = options | {
            "command": command,
            "model_name": str(common.model or common.model_path),
            "model_path": common.model_path,
            "config_file": config_file,
            "slo": parse_slo(options.get("slo", ())),
            "flags_not_applied": not_applied | common.make_workspace(),
        }

    def benchmark(self, settings: Iterable[Assignment] = (), **fields: Any) -> Benchmark:
        return Benchmark(config=resolve([*self._assignments, *settings]), **self._fields | fields)
