"""`tierline bench`, with trtllm-bench's flags."""

import logging
from collections.abc import Callable
from typing import Any

import click

from tierline.bench.benchmark import run_benchmark
from tierline.bench.studies.accuracy import DEFAULT_WINDOW, SHORTEST_WINDOW, Accuracy, run_accuracy
from tierline.cli.bench_options import BenchmarkFlags, load_options, model_flags, report_options
from tierline.cli.common_flags import CommonFlags
from tierline.cli.compare import compare
from tierline.cli.find_rate import find_rate
from tierline.cli.options import FILE, F, Group, setting_options, take_configuration, with_options
from tierline.cli.plan_cache import plan_cache
from tierline.cli.plan_capacity import calibrate, plan_capacity
from tierline.cli.prepare_dataset import prepare_dataset
from tierline.cli.sweep import sweep
from tierline.logs import LEVELS, show_logs

logger = logging.getLogger(__name__)


@click.group(
    cls=Group,
    commands=[calibrate, compare, find_rate, plan_cache, plan_capacity, prepare_dataset, sweep],
)
@click.option("--model", "-m", help="A Hugging Face model name, or a local folder. Required.")
@click.option("--model_path", help="A local checkpoint to load in its place.")
@click.option("--revision", help="The model's branch, tag or commit on the hub.")
@click.option("--workspace", "-w", type=FILE, hidden=True)
@click.option("--log_level", type=click.Choice(list(LEVELS), case_sensitive=False))
@click.pass_context
def bench(context: click.Context, /, log_level: str | None, **common: Any) -> None:
    """Measure a model or a server, compare settings, and plan capacity."""
    show_logs(log_level)
    context.obj = CommonFlags(**common)


def _run_options(concurrency: int) -> Callable[[F], F]:
    options: list[Callable[[F], F]] = [
        load_options(concurrency),
        click.option(
            "--cache_state",
            type=click.Choice(["warm", "cold"], case_sensitive=False),
            help="warm, the default, uses the disk tier as it is; cold uses an empty scratch one.",
        ),
        report_options,
        click.option("--output_json", type=FILE, help="Write each request's text here."),
        click.option("--request_json", type=FILE, help="Write each request's times here."),
        click.option("--iteration_log", type=FILE, help="Write a JSON line for each step here."),
        click.option("--profile", is_flag=True, help="Show where the time goes, by operation."),
    ]
    return with_options(options)


@bench.command()
@click.option("--streaming", is_flag=True, help="Also time the first and the later tokens.")
@_run_options(concurrency=-1)
@click.pass_obj
def throughput(common: CommonFlags, /, **options: Any) -> None:
    """Send many requests at once."""
    run_benchmark(BenchmarkFlags("throughput", common, options).benchmark())


@bench.command()
@_run_options(concurrency=1)
@click.pass_obj
def latency(common: CommonFlags, /, **options: Any) -> None:
    """Stream one request at a time."""
    run_benchmark(BenchmarkFlags("latency", common, options).benchmark(streaming=True))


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
def accuracy(common: CommonFlags, /, **options: Any) -> None:
    """Compare the chosen settings with the unquantised model."""
    config, config_file = take_configuration(options, model_flags(common))
    for name, reason in common.make_workspace().items():
        logger.warning("%s is not applied: %s", name, reason)
    name = str(common.model or common.model_path)
    run_accuracy(Accuracy(config, name, config_file=config_file, **options))
