"""The flags of `vllm serve` and `trtllm-serve`, which have one for each top-level setting."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import click

from tierline.cli.options import SETTING_FLAGS, F, from_flags, help_for, with_options
from tierline.config.fields import types_of
from tierline.config.names import ALIASES, FIELDS
from tierline.config.resolve import Assignment
from tierline.config.yaml_input import parse_yaml
from tierline.errors import InputError, shown
from tierline.server.options import ServerOptions

SERVER_DEFAULTS = {field.name: field.default for field in dataclasses.fields(ServerOptions)}
_TAKEN = {*SERVER_DEFAULTS, *(flag[2:] for flag in SETTING_FLAGS), "enable_chunked_context"}
_SETTINGS = {
    flag: name
    for flag, name in ({name: name for name in FIELDS} | ALIASES).items()
    if "." not in flag and flag not in _TAKEN
}
_SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "compilation_config": "-O",
}
_IN_HELP = {
    "revision",
    "tokenizer",
    "max_model_len",
    "max_num_seqs",
    "tensor_parallel_size",
    "seed",
    "block_size",
    "enable_prefix_caching",
    "generation_config",
    "override_generation_config",
    "tool_call_parser",
    "reasoning_parser",
    "kernel_target",
    "scheduling_policy",
    "long_prefill_token_threshold",
}


def _option(flag: str, name: str) -> Callable[[F], F]:
    spelling, details = f"--{flag}", help_for(name)
    details["hidden"] = flag not in _IN_HELP
    if set(types_of(FIELDS[name])) <= {bool, type(None)}:
        # The opposite of this one is the server's --disable_log_requests.
        spelling += "" if flag == "enable_log_requests" else f"/--no_{flag}"
        details["is_flag"] = True
    short = [_SHORT[flag]] if flag in _SHORT else []
    return click.option(spelling, *short, flag, default=None, **details)


def foreign_options(command: F) -> F:
    return with_options(_option(flag, name) for flag, name in _SETTINGS.items())(command)


def setting_value(flag: str, given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if flag in ("max_model_len", "max_num_batched_tokens"):
        if size := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM])", given):
            unit = {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}[size[2]]
            return int(float(size[1]) * unit)
        if flag == "max_model_len" and given in ("auto", "-1"):
            return None
    return parse_yaml(given, f"--{flag}").value if given.startswith(("{", "[")) else given


def take_foreign_flags(options: dict[str, Any], model: str | None) -> list[Assignment]:
    """Removes the values of `foreign_options` from a command's options. `model` is its argument."""
    if model and options["model"] not in (None, model):
        raise InputError(f"there are two models, {shown(model)} and --model; give one")
    assignments = from_flags(
        (f"--{flag}", name, setting_value(flag, options.pop(flag)))
        for flag, name in _SETTINGS.items()
    )
    others = from_flags((flag, name, options[flag[2:]]) for flag, name in SETTING_FLAGS.items())
    first: dict[str, Assignment] = {}
    for new in (*others, *assignments):
        if str((old := first.setdefault(new.name, new)).value) != str(new.value):
            raise InputError(f"{old.origin} and {new.origin} both set {new.name}; keep one")
    return assignments + from_flags([("MODEL", "model", model)])
