"""`tierline serve`."""

import json
import os
import re
from typing import Any

import click
from click.core import ParameterSource

from tierline.cli.options import (
    Command,
    Number,
    setting_options,
    take_config_file,
    take_configuration,
    was_given,
)
from tierline.cli.serve_flags import (
    SERVER_DEFAULTS,
    foreign_options,
    setting_value,
    take_foreign_flags,
)
from tierline.cli.server_options import (
    origins,
    read_template_options,
    request_options,
    root_path,
    server_option,
    size,
)
from tierline.config.deploy import ROUTER_POLICIES
from tierline.config.resolve import Assignment, from_document
from tierline.config.step_time import SERVER_STEP_TIME
from tierline.config.yaml_input import read_yaml_mapping
from tierline.errors import InputError
from tierline.logs import LEVELS, show_logs
from tierline.server.options import ServerOptions

_KEY_VARIABLES = "TIERLINE_API_KEY", "VLLM_API_KEY"
_LISTS = "--api-key", "--served-model-name", "--allowed-origins"
_SECONDS = Number(0, 1e6, min_open=True)


class _Serve(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """vLLM takes several names or keys after one flag, once it has had the model."""
        options = (param for param in self.params if isinstance(param, click.Option))
        with_value = {_plain(name) for param in options if not param.is_flag for name in param.opts}
        has_model = any(word.partition("=")[0] == "--model" for word in args)
        words, flag, awaits_value = list[str](), "", False
        for word in args:
            if awaits_value:
                awaits_value = False
            elif word.startswith("-"):
                word = re.sub("^-q(?==|$)", "--quantization", word)  # click misreads -q=int8
                flag, equals, _ = _plain(word).partition("=")
                awaits_value = flag in with_value and not equals
            elif has_model and flag in _LISTS:
                words.append(flag)
            else:
                has_model = True
            words.append(word)
        ctx.meta["serve.arguments"] = words[:]
        return super().parse_args(ctx, words)


def _plain(flag: str) -> str:
    return flag.replace("_", "-")


def _take_option(context: click.Context, options: dict[str, Any], name: str, value: Any) -> None:
    """Sets one of the server's own options from a file, unless a flag has set it."""
    parameter = next(one for one in context.command.params if one.name == name)
    keys = value if isinstance(value, list) and value else [value]
    if name == "api_key" and not all(isinstance(key, str) for key in keys):
        raise InputError(f"{name} is empty or not text; put it in quotes")
    if value is None or context.get_parameter_source(name) is not ParameterSource.DEFAULT:
        return
    if name == "default_chat_template_kwargs" and isinstance(value, dict):
        value = json.dumps(value, default=str)
    values = value if parameter.multiple and isinstance(value, list) else [value]
    if any(isinstance(one, dict | list) for one in values):
        raise InputError(f"{name} should be a single value")
    texts = list(map(str, values))
    try:
        options[name] = parameter.type_cast_value(
            context, texts if parameter.multiple else texts[0]
        )
    except click.BadParameter as error:
        raise InputError(f"{name}: {error.message}") from None


def _take_from_file(context: click.Context, options: dict[str, Any]) -> list[Assignment]:
    """The file may hold the server's own options too, as vLLM's does."""
    if (path := take_config_file(options)) is None:
        return []
    document, unusable = read_yaml_mapping(path), []
    for key, value in list(document.value.items()):
        if (name := str(key).replace("-", "_")) in (*SERVER_DEFAULTS, "log_level"):
            try:
                _take_option(context, options, name, document.value.pop(key))
            except InputError as error:
                unusable.append(Assignment(name, None, document.place((key,)), str(error)))
        elif isinstance(value, str) and (value[:1] not in "[{" or name == "speculative_config"):
            document.value[key] = setting_value(name, value)
    return unusable + from_document(document)


def _api_keys(given: tuple[str, ...]) -> tuple[str, ...]:
    origin = "--api_key"
    if not given and (origin := next((v for v in _KEY_VARIABLES if v in os.environ), "")):
        given = (os.environ[origin],)
    keys = tuple(key.strip() for key in given)
    # An empty key is most often a secret that failed to load, and must not open the server.
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise InputError(f"{origin} is empty, or has characters that a header cannot carry")
    return keys


@click.command(cls=_Serve)
@click.argument("name", metavar="[MODEL]", required=False)
@server_option("host", "The address to listen on.")
@server_option("port", "0 takes a free one.", type=click.IntRange(0, 65535))
@request_options
@server_option(
    "data_parallel_size",
    "Run this many replicas behind a router.",
    "-dp",
    type=click.IntRange(1, 1024),
)
@server_option(
    "router_policy",
    "How the router picks a replica.  [default: cache_aware]",
    type=click.Choice(ROUTER_POLICIES),
)
@server_option("api_key", f"Guards all but /health. Or set {_KEY_VARIABLES[0]}.", multiple=True)
@server_option("public_metrics", "Serve /metrics without the key.", is_flag=True)
@server_option(
    "allowed_origins", "Web pages from here may call the server. May be repeated.", multiple=True
)
@server_option("root_path", "The prefix under which a proxy serves the routes.")
@server_option(
    "response_store_size",
    "Memory for stored responses.",
    type=size,
    default="64MiB",
    metavar="SIZE",
)
@server_option("ssl_certfile", "Serve HTTPS with this certificate.")
@server_option("ssl_keyfile", "The certificate's key.")
@server_option(
    "max_queued_requests", "Choices that may wait beyond a full batch.", type=click.IntRange(0)
)
@server_option(
    "client_timeout", "Seconds that a client may take to send, or not read.", type=_SECONDS
)
@server_option("stall_timeout", "Seconds without a step after which /health fails.", type=_SECONDS)
@server_option("shutdown_timeout", "Seconds that open requests get.", type=Number(0, 1e6))
@server_option(
    "disable_log_requests",
    "Log no line for each.",
    "--disable_uvicorn_access_log",
    "--no_enable_log_requests",
    is_flag=True,
)
@server_option(
    "record_trace", "Append each request's time, lengths and hashes here.", metavar="FILE"
)
@click.option("--log_level", type=click.Choice(list(LEVELS), case_sensitive=False))
@setting_options
@foreign_options
@click.pass_context
def serve(context: click.Context, /, name: str | None, **options: Any) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs.

    The KV cache has up to four tiers, which keep prompts that the server has seen so that it need
    not compute them again. --kv_cache_memory_bytes sizes the first, --host_cache_size adds one in
    host memory, and --disk_cache_path with --disk_cache_size adds one that outlives the server.
    --remote_cache_url adds one that replicas share.

    Each top-level setting is a flag too, also by its name in vLLM or trtllm-serve.
    """
    from_file = _take_from_file(context, options)
    show_logs(options.pop("log_level"))
    flags = take_foreign_flags(options, name)
    config, _ = take_configuration(options, flags, from_file)
    if config.settings.max_step_time == "auto":
        config = config.with_values({"max_step_time": SERVER_STEP_TIME}, "default for the server")
    options["api_key"] = _api_keys(options["api_key"])
    read_template_options(options)
    options["allowed_origins"] = origins(options["allowed_origins"])
    options["root_path"] = root_path(options["root_path"])
    options["served_model_name"] = options["served_model_name"] or (str(config.settings.model),)

    server = ServerOptions(**options)
    # A replica gets its parent's flags, and then a --data_parallel_size of 1.
    if (
        server.router_policy
        and server.data_parallel_size == 1
        and not was_given("data_parallel_size")
    ):
        raise InputError("--router_policy needs --data_parallel_size")
    # These are slow to import, and no use to --help.
    if server.data_parallel_size > 1:
        from tierline.server.replicas import serve_replicas

        serve_replicas(config, server, context.meta["serve.arguments"])
    else:
        from tierline.server import lifecycle

        lifecycle.serve(config, server)
