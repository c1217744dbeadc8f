"""The flags that set settings, shared by every command that takes a configuration."""

import difflib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from tierline.config.fields import Support, support_of
from tierline.config.resolve import (
    FIELDS,
    Assignment,
    Configuration,
    from_file,
    from_mapping,
    from_text,
    nearest_setting,
    resolve,
)
from tierline.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(path_type=Path, readable=False)

SETTING_FLAGS = {
    "--backend": "backend",
    "--dtype": "dtype",
    "--quantization": "quantization",
    "--load_format": "load_format",
    "--num_threads": "num_threads",
    "--max_batch_size": "max_batch_size",
    "--max_num_tokens": "max_num_tokens",
    "--max_seq_len": "max_seq_len",
    "--scheduler_policy": "scheduler_config.capacity_scheduler_policy",
    "--kv_cache_free_gpu_mem_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "--max_input_len": "max_input_len",
    "--beam_width": "max_beam_width",
    "--custom_tokenizer": "custom_tokenizer",
    "--tp": "tensor_parallel_size",
    "--pp": "pipeline_parallel_size",
    "--cp": "context_parallel_size",
    "--gpus_per_node": "gpus_per_node",
    "--ep": "moe_expert_parallel_size",
    "--cluster_size": "moe_cluster_parallel_size",
}
_CHUNKING = "--enable_chunked_context/--disable_chunked_context"


class Number(click.FloatRange):
    """Refuses NaN, which passes any range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = [argument.partition("=")[0] for argument in args]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            wanted = error.option_name.replace("_", "-")
            flag = next((word for word in typed if word.replace("_", "-") == wanted), wanted)
            raise click.UsageError(f"no such option {flag}{self._hint(ctx, flag)}", ctx) from None

    def _hint(self, context: click.Context, flag: str) -> str:
        name = flag.lstrip("-").replace("-", "_")
        if context.parent and any(p.name == name for p in context.parent.command.params):
            return f" here; put it before `{context.info_name}`"
        flags = [option for parameter in self.params for option in parameter.opts]
        typed = flag[:2] + flag[2:].replace("-", "_")
        takes_settings = "--set" in flags and flag.startswith("--")
        if close := difflib.get_close_matches(typed, flags, 1, 0.85 if takes_settings else 0.6):
            return f"; did you mean {close[0]}?"
        return f"; did you mean --set {nearest_setting(name)}=VALUE?" if takes_settings else ""


class Group(click.Group):
    command_class = Command
    group_class = type


def with_options(options: Iterable[Callable[[F], F]]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(list(options)):
            command = option(command)
        return command

    return decorate


def _flag_option(flag: str, name: str) -> Callable[[F], F]:
    field = FIELDS[name]
    hidden = support_of(field) is not Support.APPLIED
    return click.option(flag, metavar="VALUE", help=field.description, hidden=hidden)


def setting_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option(
            "--config",
            "--extra_llm_api_options",
            "config_files",
            type=FILE,
            multiple=True,
            help="A YAML file of settings.",
        ),
        click.option(
            "--set",
            "assignments",
            metavar="NAME=VALUE",
            multiple=True,
            help="Any setting, such as kv_cache_config.max_tokens=4096. Beats --config.",
        ),
        *(_flag_option(flag, name) for flag, name in SETTING_FLAGS.items()),
        click.option(
            _CHUNKING, "chunking", default=None, help=FIELDS["enable_chunked_prefill"].description
        ),
    ]
    return with_options(options)(command)


def from_flags(flags: Iterable[tuple[str, str, Any]]) -> list[Assignment]:
    """From each flag's spelling, setting and value, where it has one."""
    return [
        assignment
        for flag, name, value in flags
        if value is not None
        for assignment in from_mapping({name: value}, flag)
    ]


def take_config_file(options: dict[str, Any]) -> Path | None:
    files: tuple[Path, ...] = options.pop("config_files", ())
    if len(files) > 1:
        raise InputError("--config is given twice; give one file, and use --set for the rest")
    return files[0] if files else None


def take_configuration(
    options: dict[str, Any], flags: Iterable[Assignment] = (), defaults: Iterable[Assignment] = ()
) -> tuple[Configuration, Path | None]:
    """Removes the values of `setting_options` from a command's options, and resolves them."""
    assignments, file = take_assignments(options)
    return resolve([*defaults, *assignments, *flags]), file


def take_assignments(options: dict[str, Any]) -> tuple[list[Assignment], Path | None]:
    file = take_config_file(options)
    own = [(flag, name, options.pop(flag[2:])) for flag, name in SETTING_FLAGS.items()]
    chunking = options.pop("chunking")
    own.append((_CHUNKING.split("/")[0 if chunking else 1], "enable_chunked_prefill", chunking))
    assignments = [
        *(from_file(file) if file else ()),
        *(assignment for text in options.pop("assignments") for assignment in from_text(text)),
        *from_flags(own),
    ]
    return assignments, file
