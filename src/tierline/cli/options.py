"""The flags that set settings, shared by every command that takes a configuration."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from tierline.config.fields import did_you_mean, has_effect, meant_name, types_of
from tierline.config.names import (
    ALIASES,
    DISK_BYTES,
    DISK_PATH,
    FIELDS,
    HOST_BYTES,
    REMOTE_URL,
    SHORTHANDS,
    field_of,
    meant_setting,
)
from tierline.config.resolve import (
    Assignment,
    Configuration,
    from_file,
    from_mapping,
    from_text,
    resolve,
)
from tierline.config.yaml_input import parse_yaml
from tierline.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(path_type=Path, readable=False)

SETTING_FLAGS = {
    "--backend": "backend",
    "--dtype": "dtype",
    "--quantization": "quantization",
    "--compute_precision": "compute_precision",
    "--load_format": "load_format",
    "--num_threads": "num_threads",
    "--max_batch_size": "max_batch_size",
    "--max_num_tokens": "max_num_tokens",
    "--max_seq_len": "max_seq_len",
    "--max_step_time": "max_step_time",
    "--scheduler_policy": "scheduler_config.capacity_scheduler_policy",
    "--kv_cache_dtype": "kv_cache_config.dtype",
    "--kv_cache_memory_bytes": "kv_cache_memory_bytes",
    "--kv_cache_free_gpu_mem_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "--gpu_memory_utilization": "gpu_memory_utilization",
    "--host_cache_size": HOST_BYTES,
    "--disk_cache_path": DISK_PATH,
    "--disk_cache_size": DISK_BYTES,
    "--remote_cache_url": REMOTE_URL,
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
# Where a setting's description needs the rest of the reference beside it.
_HELP = {
    "kv_cache_memory_bytes": "The size of the KV cache's first tier, on the CPU or on each GPU.",
    HOST_BYTES: "The size of the host tier: memory for blocks that the first tier evicts.",
    DISK_PATH: "The folder of the disk tier, whose blocks outlive the process.",
    DISK_BYTES: "The size of the disk tier, such as 10GiB. It goes with --disk_cache_path.",
}
_CHUNKING = "--enable_chunked_context/--disable_chunked_context"
_SPECULATION = "--speculative_config"


class Number(click.FloatRange):
    """Refuses NaN, which passes any range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class Command(click.Command):
    def __init__(self, *arguments: Any, **details: Any) -> None:
        super().__init__(*arguments, **details)
        # A command's own flag, which is declared first, takes the place of a shared one.
        first: dict[str | None, click.Parameter] = {}
        self.params = [one for one in self.params if first.setdefault(one.name, one) is one]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = [argument.partition("=")[0] for argument in args]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            wanted = error.option_name.replace("_", "-")
            flag = next((word for word in typed if word.replace("_", "-") == wanted), wanted)
            raise click.UsageError(f"no such option {flag}{self._hint(ctx, flag)}", ctx) from None

    def _hint(self, context: click.Context, flag: str) -> str:
        name, effects = _name_of(flag), _effects(self)
        if context.parent and name in _effects(context.parent.command):
            return f" here; put it before `{context.info_name}`"
        if any(name in _effects(inner) for inner in getattr(self, "commands", {}).values()):
            return " here; put it after the subcommand"
        if not flag.startswith("--"):
            return ""
        takes_settings = "set" in effects
        is_setting = takes_settings and any(name in names for names in (FIELDS, ALIASES))
        if not is_setting and (meant := meant_name(name, effects)):
            spellings = {_name_of(spelling): spelling for spelling, _ in _flags(self)}
            return did_you_mean(spellings[meant])
        if not (takes_settings and (setting := meant_setting(name))):
            return ""
        flags = {setting: flag for flag, setting in SETTING_FLAGS.items()}
        return did_you_mean(flags.get(setting, f"--set {setting}=VALUE"))


class Group(Command, click.Group):
    command_class = Command
    group_class = type


def _name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _flags(command: click.Command) -> Iterator[tuple[str, click.Option]]:
    for option in command.params:
        if isinstance(option, click.Option):
            spellings = *option.opts, *option.secondary_opts
            yield from ((flag, option) for flag in spellings if flag.startswith("--"))


def _effects(command: click.Command) -> dict[str, bool]:
    """Whether each flag has an effect. Of those left out of the help, only some settings do."""

    def acts(name: str) -> bool:
        is_setting = any(name in names for names in (FIELDS, ALIASES, SHORTHANDS))
        return is_setting and has_effect(field_of(name))

    return {
        _name_of(flag): not option.hidden or acts(str(option.name))
        for flag, option in _flags(command)
    }


def was_given(name: str) -> bool:
    """Whether the running command got this flag, as against its default."""
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.COMMANDLINE


def with_options(options: Iterable[Callable[[F], F]]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(list(options)):
            command = option(command)
        return command

    return decorate


def help_for(name: str) -> dict[str, Any]:
    """How the flag for a setting appears in the help."""
    field = field_of(name)
    if choices := [choice for choice in types_of(field) if isinstance(choice, str)]:
        metavar = f"[{'|'.join(choices)}]"
    elif name.endswith(("_bytes", "_cache_size")):
        metavar = "SIZE"
    else:
        metavar = {DISK_PATH: "PATH", REMOTE_URL: "URL"}.get(name, "VALUE")
    return {"metavar": metavar, "help": _HELP.get(name, field.description)}


def _flag_option(flag: str, name: str) -> Callable[[F], F]:
    return click.option(flag, hidden=not has_effect(field_of(name)), **help_for(name))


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
            _SPECULATION,
            metavar="JSON",
            help='Speculative decoding, such as {"decoding_type": "NGram"}.',
        ),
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
    given = [(flag, name, options.pop(flag[2:], None)) for flag, name in SETTING_FLAGS.items()]
    chunking = options.pop("chunking")
    given.append((_CHUNKING.split("/")[0 if chunking else 1], "enable_chunked_prefill", chunking))
    if text := options.pop(_SPECULATION[2:]):
        given.append((_SPECULATION, _SPECULATION[2:], parse_yaml(text, _SPECULATION).value))
    assignments = [
        *(from_file(file) if file else ()),
        *(assignment for text in options.pop("assignments") for assignment in from_text(text)),
        *from_flags(given),
    ]
    return assignments, file


def filter_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option("--top_k", type=int, help="Keep this many tokens."),
        click.option(
            "--top_p", type=float, help="Keep the likeliest tokens up to this probability."
        ),
        click.option("--min_p", type=float, help="Drop tokens under this share of the likeliest."),
    ]
    return with_options(options)(command)
