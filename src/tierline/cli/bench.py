"""`tierline bench`, with trtllm-bench's flags."""

import logging
from collections.abc import Callable
from typing import Any

import click

from tierline.bench.accuracy import DEFAULT_WINDOW, SHORTEST_WINDOW, Accuracy, run_accuracy
from tierline.bench.benchmark import Benchmark, run_benchmark
from tierline.cli.options import (
    FILE,
    F,
    Group,
    from_flags,
    setting_options,
    take_configuration,
    with_options,
)
from tierline.cli.prepare_dataset import prepare_dataset
from tierline.cli.target import Target
from tierline.config.foreign import NO_HOOKS, NO_IMAGES, NO_SPECULATION
from tierline.config.resolve import Assignment, from_mapping
from tierline.errors import InputError
from tierline.logs import LEVELS, show_logs

logger = logging.getLogger(__name__)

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


@click.group(cls=Group, commands=[prepare_dataset])
@click.option("--model", "-m", help="A Hugging Face model name, or a local folder. Required.")
@click.option("--model_path", help="A local checkpoint to load in its place.")
@click.option("--revision", help="The model's branch, tag or commit on the hub.")
@click.option("--workspace", "-w", type=FILE, hidden=True)
@click.option("--log_level", type=click.Choice(list(LEVELS), case_sensitive=False))
@click.pass_context
def bench(context: click.Context, /, log_level: str | None, **target: Any) -> None:
    """Measure a model's throughput, latency or accuracy."""
    show_logs(log_level)
    context.obj = Target(**target)


def _run_options(concurrency: int) -> Callable[[F], F]:
    count = click.IntRange(min=0, max=1 << 30)
    options: list[Callable[[F], F]] = [
        click.option("--dataset", type=FILE, help="JSON Lines. Without it, a built-in workload."),
        click.option("--num_requests", type=count, default=0, help="The first N rows; 0 for all."),
        click.option("--warmup", type=count, default=2, help="Requests before the clock starts."),
        click.option("--concurrency", default=concurrency, help="Open requests; -1 for no limit."),
        click.option(
            "--duration",
            type=click.FloatRange(min=0, min_open=True),
            help="Start no request after this many seconds.",
        ),
        click.option(
            "--eos_id",
            type=click.IntRange(min=-1),
            default=-1,
            help="A token that ends an output; -1 always generates the full length.",
        ),
        click.option("--sampler_options", type=FILE, help="A YAML file of sampling parameters."),
        click.option(
            "--cache_state",
            type=click.Choice(["warm", "cold"], case_sensitive=False),
            help="warm, the default, uses the disk tier as it is; cold uses an empty scratch one.",
        ),
        click.option("--report_json", type=FILE, help="Write the report here."),
        click.option("--output_json", type=FILE, help="Write each request's text here."),
        click.option("--request_json", type=FILE, help="Write each request's times here."),
        click.option("--iteration_log", type=FILE, help="Write a JSON line for each step here."),
        click.option("--profile", is_flag=True, help="Show where the time goes, by operation."),
        setting_options,
        click.option("--no_skip_tokenizer_init", is_flag=True, hidden=True),
        *(click.option(f"--{name}", hidden=True) for name in _REFUSED_FLAGS | _FLAGS_NOT_APPLIED),
    ]
    return with_options(options)


def _model_flags(target: Target) -> list[Assignment]:
    flag = "--model_path" if target.model_path else "--model"
    return from_flags(
        [(flag, "model", target.checkpoint()), ("--revision", "revision", target.revision)]
    )


def _run(command: str, target: Target, options: dict[str, Any], **defaults: Any) -> None:
    for name, reason in _REFUSED_FLAGS.items():
        if options.pop(name) is not None:
            raise InputError(f"--{name}: {reason}; remove the flag")
    not_applied = {
        f"--{name}": reason
        for name, reason in _FLAGS_NOT_APPLIED.items()
        if options.pop(name) is not None
    }
    skip_tokenizer = False if options.pop("no_skip_tokenizer_init") else None
    flags = from_flags([("--no_skip_tokenizer_init", "skip_tokenizer_init", skip_tokenizer)])
    config, config_file = take_configuration(
        options, _model_flags(target) + flags, from_mapping(defaults, f"default for {command}")
    )
    not_applied |= target.make_workspace()
    names = str(target.model or target.model_path), target.model_path
    run_benchmark(
        Benchmark(command, config, *names, config_file, flags_not_applied=not_applied, **options)
    )


@bench.command()
@click.option("--streaming", is_flag=True, help="Also time the first and the later tokens.")
@_run_options(concurrency=-1)
@click.pass_obj
def throughput(target: Target, /, **options: Any) -> None:
    """Send many requests at once."""
    _run("throughput", target, options)


@bench.command()
@_run_options(concurrency=1)
@click.pass_obj
def latency(target: Target, /, **options: Any) -> None:
    """Stream one request at a time."""
    _run("latency", target, {**options, "streaming": True}, max_batch_size=1)


@bench.command()
@click.option("--text", type=FILE, required=True, help="A plain text file to score.")
@click.option(
    "--window",
    type=click.IntRange(min=SHORTEST_WINDOW),
    help=f"Tokens at a time, of which the second half is scored. Defaults to {DEFAULT_WINDOW}.",
)
@click.option(
    "--num_windows", type=click.IntRange(min=0), default=0, help="The first N; 0 for all."
)
@click.option("--report_json", type=FILE, help="Write the report here.")
@setting_options
@click.pass_obj
def accuracy(target: Target, /, **options: Any) -> None:
    """Compare the chosen settings with the unquantised model."""
    config, config_file = take_configuration(options, _model_flags(target))
    for name, reason in target.make_workspace().items():
        logger.warning("%s is not applied: %s", name, reason)
    name = str(target.model or target.model_path)
    run_accuracy(Accuracy(config, name, config_file=config_file, **options))
