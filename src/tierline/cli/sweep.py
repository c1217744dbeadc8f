"""`tierline bench sweep`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click

from tierline.bench.studies.sweep import Point, Sweep, run_sweep
from tierline.bench.targets.endpoint.address import Address
from tierline.cli.bench_options import BenchmarkFlags, load_options, report_options
from tierline.cli.common_flags import CommonFlags
from tierline.cli.options import FILE, SETTING_FLAGS, Command
from tierline.config.resolve import Assignment, from_mapping
from tierline.config.yaml_input import parse_yaml
from tierline.errors import InputError, shown, without_passwords

_MOST_POINTS = 1000
_LOAD_FLAGS = {"concurrency", "request_rate", "burstiness", "time_scale", "duration", "arrivals"}
_LOAD_FLAGS |= {"dataset", "num_requests", "length_scale", "output_len", "endpoint", "users"}


class _Choice(NamedTuple):
    """One value of one thing that is varied."""

    name: str
    label: str
    settings: list[Assignment]
    fields: dict[str, Any]


def _split(text: str) -> list[str]:
    """At commas, but for those within a YAML list or mapping."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def _choice(context: click.Context, name: str, text: str) -> _Choice:
    if name in _LOAD_FLAGS:
        flag = next(param for param in context.command.params if param.name == name)
        label = Address.of(text, None).label if name == "endpoint" else text
        return _Choice(name, label, [], {name: flag.type_cast_value(context, text)})
    if f"--{name}" not in SETTING_FLAGS and any(
        param.name == name for param in context.command.params
    ):
        raise InputError(
            f"--{name} cannot be varied; any setting can, and {', '.join(sorted(_LOAD_FLAGS))}"
        )
    setting = {SETTING_FLAGS.get(f"--{name}", name): parse_yaml(text, f"--vary {name}").value}
    fields = {"model_name": text, "model_path": None} if name == "model" else {}
    return _Choice(name, without_passwords(text), from_mapping(setting, "--vary"), fields)


def _dimension(context: click.Context, given: str) -> list[_Choice]:
    name, _, text = given.partition("=")
    name, values = name.strip().lstrip("-").replace("-", "_"), _split(text)
    if not (name and all(values)):
        raise InputError(f"--vary takes NAME=VALUE,VALUE, but {shown(name)} lacks a value")
    choices = [_choice(context, name, value) for value in values]
    if len({choice.label for choice in choices}) < len(choices):
        raise InputError(f"--vary {name} has a value twice; use --repeats")
    return choices


def _points(flags: BenchmarkFlags, dimensions: Sequence[Sequence[_Choice]]) -> list[Point]:
    if (count := math.prod(map(len, dimensions))) > _MOST_POINTS:
        raise InputError(f"--vary makes {count} points, which is over the limit of {_MOST_POINTS}")
    names = [
        n for first, *_ in dimensions for n in [a.name for a in first.settings] or [first.name]
    ]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"--vary gives {twice} twice; list all its values at once")
    return [
        Point(
            {choice.name: choice.label for choice in choices},
            flags.benchmark(
                [setting for choice in choices for setting in choice.settings],
                **{name: value for choice in choices for name, value in choice.fields.items()},
            ),
        )
        for choices in product(*dimensions)
    ]


@click.command(cls=Command)
@click.option(
    "--vary",
    metavar="NAME=A,B",
    multiple=True,
    help="A setting or a flag of the load, and its values. Several make a grid.",
)
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, help="Runs of each point.")
@click.option(
    "--cache_state",
    type=click.Choice(["cold", "warm"], case_sensitive=False),
    default="cold",
    help="Each run starts with empty tiers, or with the disk tier that one pass leaves.",
)
@click.option("--output_dir", type=FILE, default="sweep", help="For results, and for resuming.")
@report_options
@click.option("--report_csv", type=FILE, help="Write a row for each point here.")
@click.option("--streaming/--no_streaming", default=True, help="Time first and later tokens.")
@load_options(concurrency=-1)
@click.pass_context
def sweep(
    context: click.Context, /, vary: Sequence[str], repeats: int, output_dir: Path, **options: Any
) -> None:
    """Run `throughput` several times for each value of some settings or loads.

    The same command resumes an interrupted sweep, or adds repeats.
    """
    common: CommonFlags = context.obj
    files = [options.pop(f"report_{kind}") for kind in ("json", "csv", "html")]
    state = options["cache_state"]
    options["cache_state"] = "primed" if state == "warm" else state
    dimensions = [_dimension(context, given) for given in vary]
    models = [first.label for first, *_ in dimensions if first.name == "model"]
    if models and not (common.model or common.model_path):
        common = replace(common, model=models[0])
    points = _points(BenchmarkFlags("throughput", common, options), dimensions)
    run_sweep(Sweep(points, repeats, state, output_dir, *files))
