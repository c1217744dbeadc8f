"""`tierline bench prepare-dataset`."""

import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tierline.bench.reports.files import check_outputs, write_whole
from tierline.bench.workloads.real_dataset import RealDataset, real_rows
from tierline.bench.workloads.sample import Sample, Vocabulary
from tierline.bench.workloads.synthetic import (
    DEFAULT_SEED,
    Agents,
    Normal,
    SharedPrefixes,
    Uniform,
    agent_samples,
    dataset_lines,
    dataset_row,
    random_samples,
    shared_prefix_samples,
)
from tierline.cli.common_flags import CommonFlags
from tierline.cli.options import FILE, F, Group, Number, with_options
from tierline.config.foreign import NO_IMAGES, NO_LORA
from tierline.errors import InputError
from tierline.logs import show_logs
from tierline.runtime import ModelFiles, open_model_files
from tierline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DEFAULT_OUTPUT = Path("preprocessed_dataset.json")
_MAX_LENGTH = 1 << 20  # keeps a row within what the dataset reader takes


@dataclass(frozen=True)
class _Destination:
    common: CommonFlags
    output: Path | None  # None for standard output
    seed: int

    def write_random(self, count: int, inputs: Normal | Uniform, outputs: Normal | Uniform) -> None:
        self.write(lambda words: random_samples(words, count, inputs, outputs, self.seed))

    def write(self, samples: Callable[[Vocabulary], Iterable[Sample]]) -> None:
        self.write_rows(lambda model: map(dataset_row, samples(Vocabulary.of(model))), None)

    def write_rows(
        self, rows: Callable[[ModelFiles], Iterable[dict[str, Any]]], source: Path | None
    ) -> None:
        for name, reason in self.common.make_workspace().items():
            logger.warning("%s is not applied: %s", name, reason)
        check_outputs({"--output": self.output}, {"--dataset-name": source})
        numbers = itertools.count()
        made = rows(open_model_files(self.common.checkpoint(), self.common.revision))
        lines = dataset_lines(row for row, _ in zip(made, numbers, strict=False))
        if self.output is None:
            sys.stdout.writelines(lines)
        else:
            write_whole(self.output, lines)
            logger.info("Wrote %d requests to %s", next(numbers), self.output)


@click.group("prepare-dataset", cls=Group)
@click.option("--output", type=FILE, help=f"The file to write.  [default: {_DEFAULT_OUTPUT}]")
@click.option("--stdout", is_flag=True, help="Print the dataset instead.")
@click.option("--random-seed", type=click.IntRange(min=0), default=DEFAULT_SEED)
@click.option("--log-level", type=click.Choice(["info", "debug"]))
@click.option("--task-id", default=-1, hidden=True)
@click.option("--rand-task-id", type=int, nargs=2, hidden=True)
@click.option("--lora-dir", hidden=True)
@click.option("--trust-remote-code", is_flag=True, hidden=True)
@click.pass_context
def prepare_dataset(context: click.Context, /, **options: Any) -> None:
    """Make a dataset of random tokens, or of real texts."""
    show_logs(options["log_level"])
    if options["task_id"] != -1 or options["rand_task_id"] or options["lora_dir"]:
        raise InputError(f"{NO_LORA}; remove --task-id, --rand-task-id and --lora-dir")
    if options["stdout"] and options["output"]:
        raise InputError("--stdout and --output are both given; keep one")
    if options["trust_remote_code"]:
        logger.warning("--trust-remote-code is not applied: a checkpoint's own code is never run")
    output = None if options["stdout"] else options["output"] or _DEFAULT_OUTPUT
    context.obj = _Destination(context.obj, output, options["random_seed"])


def _length_options(**lowest: int) -> Callable[[F], F]:
    options: list[Callable[[F], F]] = [
        click.option("--num-requests", type=click.IntRange(min=1), required=True),
        *(
            click.option(f"--{side}-{name}", type=click.IntRange(low, _MAX_LENGTH), required=True)
            for side in ("input", "output")
            for name, low in lowest.items()
        ),
    ]
    return with_options(options)


@prepare_dataset.command("token-norm-dist")
@_length_options(mean=1, stdev=0)
@click.pass_obj
def token_norm_dist(destination: _Destination, /, num_requests: int, **given: int) -> None:
    """Lengths from normal distributions."""
    inputs = Normal(given["input_mean"], given["input_stdev"])
    destination.write_random(
        num_requests, inputs, Normal(given["output_mean"], given["output_stdev"])
    )


@prepare_dataset.command("token-unif-dist")
@_length_options(min=1, max=1)
@click.pass_obj
def token_unif_dist(destination: _Destination, /, num_requests: int, **given: int) -> None:
    """Lengths from uniform distributions, both ends included."""
    for side in ("input", "output"):
        if given[f"{side}_min"] > given[f"{side}_max"]:
            raise InputError(f"--{side}-min is above --{side}-max; swap them")
    inputs = Uniform(given["input_min"], given["input_max"])
    destination.write_random(
        num_requests, inputs, Uniform(given["output_min"], given["output_max"])
    )


@prepare_dataset.command("shared-prefix")
@click.option("--num-requests", type=click.IntRange(min=1), required=True)
@click.option("--num-prefixes", "prefixes", type=click.IntRange(min=1), required=True)
@click.option("--prefix-len", "prefix_tokens", type=click.IntRange(1, _MAX_LENGTH), required=True)
@click.option("--suffix-len", "suffix_tokens", type=click.IntRange(0, _MAX_LENGTH), required=True)
@click.option("--output-len", "output_tokens", type=click.IntRange(1, _MAX_LENGTH), required=True)
@click.pass_obj
def shared_prefix(destination: _Destination, /, num_requests: int, **given: int) -> None:
    """A few prefixes in rotation, each time with a new suffix."""
    shape, seed = SharedPrefixes(**given), destination.seed
    if shape.prefixes > num_requests:
        raise InputError("--num-prefixes is above --num-requests, so some would never be used")
    destination.write(lambda words: shared_prefix_samples(words, shape, num_requests, seed))


@prepare_dataset.command()
@click.option("--num-sessions", "sessions", type=click.IntRange(min=1), required=True)
@click.option("--num-turns", "turns", type=click.IntRange(min=1), default=8)
@click.option("--system-len", "system_tokens", type=click.IntRange(0, _MAX_LENGTH), default=1024)
@click.option("--input-mean", "input_tokens", type=click.IntRange(1, _MAX_LENGTH), default=128)
@click.option("--output-mean", "output_tokens", type=click.IntRange(1, _MAX_LENGTH), default=64)
@click.option(
    "--pause-mean", "pause_ms", type=Number(0, 1e7), default=1000, help="In milliseconds."
)
@click.pass_obj
def agent(destination: _Destination, /, **given: Any) -> None:
    """Sessions with one system prompt, growing histories and pauses."""
    destination.write(lambda words: agent_samples(words, Agents(**given), destination.seed))


def _lengths(text: str) -> Normal:
    if not (match := re.fullmatch(r" *([1-9][0-9]{0,5}) *, *([0-9]{1,6}) *", text)):
        raise ValueError("give a mean and a deviation, as in 128,16")
    return Normal(int(match[1]), int(match[2]))


@prepare_dataset.command("real-dataset")
@click.option(
    "--dataset-name", "name", required=True, help="On the hub, or a local file or folder."
)
@click.option("--dataset-split", "split", help="[default: train]")
@click.option("--dataset-config-name", "config_name")
@click.option("--dataset-input-key", "input_key", help="The text's column. A list makes turns.")
@click.option("--dataset-output-key", "output_key", help="The column as long as the output.")
@click.option("--dataset-prompt-key", "prompt_key", help="A column to put before the text.")
@click.option("--dataset-prompt", "prompt", help="Or the same words before each.")
@click.option("--dataset-image-key", "image_key", hidden=True)
@click.option("--num-requests", type=click.IntRange(min=1))
@click.option("--max-input-len", type=click.IntRange(min=1), help="Skip longer rows.")
@click.option("--output-len-dist", "output_lengths", type=_lengths, metavar="MEAN,STDEV")
@click.pass_obj
def real_dataset(destination: _Destination, /, image_key: str | None, **given: Any) -> None:
    """The texts of a data set."""
    if image_key:
        raise InputError(f"--dataset-image-key: {NO_IMAGES}; remove the flag")
    (source := RealDataset(**given)).check()
    destination.write_rows(
        lambda model: real_rows(source, Tokenizer(model), destination.seed), Path(source.name)
    )
