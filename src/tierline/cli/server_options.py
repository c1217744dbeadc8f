"""The flags that say how requests are read, which `serve` and `run-batch` share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tierline.cli.options import F, with_options
from tierline.cli.serve_flags import SERVER_DEFAULTS
from tierline.config.sizes import parse_size
from tierline.config.yaml_input import parse_yaml
from tierline.errors import InputError, shown
from tierline.text.chat.template import check_syntax
from tierline.textfile import read_text


def server_option(name: str, meaning: str, *spellings: str, **details: Any) -> Callable[[F], F]:
    if not details.get("multiple"):
        details.setdefault("default", SERVER_DEFAULTS[name])
    return click.option(f"--{name}", *spellings, name, help=meaning, **details)


def size(text: str) -> int:
    if (bytes := parse_size(text)) < 1024:
        raise ValueError("it is under 1KiB; give a unit, as in 4MiB")
    return bytes


def template_options(command: F) -> F:
    values = 'Values for the template, such as {"enable_thinking": false}.'
    options: list[Callable[[F], F]] = [
        server_option("chat_template", "A Jinja file, or its text, in place of the model's."),
        server_option("default_chat_template_kwargs", values, metavar="JSON"),
    ]
    return with_options(options)(command)


def request_options(command: F) -> F:
    name = "The name in the API, if not MODEL. May be repeated."
    options: list[Callable[[F], F]] = [
        server_option("served_model_name", name, multiple=True),
        template_options,
        server_option("strict_requests", "Refuse unknown fields.", is_flag=True),
        server_option("max_body_size", "Of a request.", type=size, default="4MiB", metavar="SIZE"),
        server_option("max_logprobs", "The most listed for a token.", type=click.IntRange(0)),
    ]
    return with_options(options)(command)


def _template(given: str | None) -> str | None:
    if given is None:
        return None
    inline = "{{" in given or "{%" in given
    source = given if inline else read_text(Path(given).expanduser(), 1 << 20)
    origin = "--chat_template" if inline else given
    if "messages" not in source:
        raise InputError(f"{origin} is not a chat template: it never reads `messages`")
    check_syntax(source, origin)
    return source


def _template_values(given: str | None) -> dict[str, Any] | None:
    flag = "--default_chat_template_kwargs"
    if given is None:
        return None
    if not isinstance(values := parse_yaml(given, flag).value, dict):
        raise InputError(f"{flag} should be a JSON object, not {shown(given)}")
    if taken := values.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise InputError(f"{flag} cannot have {min(taken)}, which each request gives")
    return {str(key): value for key, value in values.items()}


def read_template_options(options: dict[str, Any]) -> None:
    """Replaces the flags' texts with what they stand for."""
    options["chat_template"] = _template(options["chat_template"])
    values = _template_values(options["default_chat_template_kwargs"])
    options["default_chat_template_kwargs"] = values


def origins(given: tuple[str, ...]) -> tuple[str, ...]:
    """vLLM takes them as one JSON list."""
    flag, found = "--allowed_origins", []
    for text in given:
        listed = parse_yaml(text, flag).value if text.startswith("[") else [text]
        found += [str(origin).rstrip("/").lower() for origin in listed]
    for origin in found:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise InputError(f"{flag} has {shown(origin)}; give * or one like https://example.com")
    return tuple(found)


def root_path(given: str) -> str:
    if not re.fullmatch(r"[\w./~-]*", given, re.ASCII):
        raise InputError(f"--root_path is {shown(given)}; give a path such as /llm")
    return f"/{given.strip('/')}".rstrip("/")
