"""Reads from a deployed command where its server will answer, for Kubernetes' probes."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import click

from tierline.cli.serve import serve
from tierline.cluster.kubernetes.manifest import Server
from tierline.errors import InputError, shown
from tierline.server.options import ServerOptions

logger = logging.getLogger(__name__)

_HEALTH_PATH = "/health"
_SERVE = "tierline", "serve"
_UNREACHABLE = "No client reaches the server without --expose, and its own --host 0.0.0.0"


def _after_serve(command: Sequence[str]) -> int | None:
    """Where the arguments of `tierline serve` start."""
    pairs = enumerate(pairwise(command), 2)
    return next((at for at, (a, b) in pairs if (PurePosixPath(a).name, b) == _SERVE), None)


def _serve_flags(command: Sequence[str]) -> dict[str, Any] | None:
    """Those given to `tierline serve`, or None for another command. No file is opened."""
    if (start := _after_serve(command)) is None:
        return None
    context = serve.make_context(
        "serve",
        list(command[start:]),
        click.get_current_context(),
        resilient_parsing=True,
        ignore_unknown_options=True,
    )
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        and value is not None
    }


def _probe_for(flags: dict[str, Any], is_complete: bool) -> str:
    host = flags.get("host", ServerOptions.host if is_complete else "")
    if re.fullmatch(r"localhost|127\.[0-9.]+|::1", host):
        logger.warning("The server gets no probes, since they cannot reach it on %s", host)
        return "none"
    if flags.get("ssl_certfile"):
        return "https"
    if is_complete:
        return "http"
    logger.warning(
        "The command does not show whether it serves HTTPS, so the probes only connect; give"
        " --probe http or --probe https to have them ask %s",
        _HEALTH_PATH,
    )
    return "tcp"


def find_server(
    command: Sequence[str], exposed_port: int | None, probe: str | None, load_seconds: int
) -> Server | None:
    given = _serve_flags(command)
    if given is None and not exposed_port:
        return None
    flags = given or {}
    # A file of settings or a script is in the image, where it cannot be read from here.
    is_complete = given is not None and "config_files" not in flags
    port = flags.get("port", ServerOptions.port if is_complete else exposed_port)
    if not exposed_port or (is_complete and "host" not in flags):
        logger.warning(_UNREACHABLE)
    elif port != exposed_port:
        logger.warning("--expose opens port %d, but the server's --port is %d", exposed_port, port)
    if not port and probe not in (None, "none"):
        raise InputError("--probe needs the server's port; give --expose, or the command's --port")
    if not (port and (exposed_port or is_complete or "host" in flags)):
        probe = probe or "none"
    drain_seconds = flags.get("shutdown_timeout", ServerOptions.shutdown_timeout)
    probe = probe or _probe_for(flags, is_complete)
    return Server(port or 0, probe, _HEALTH_PATH, load_seconds, drain_seconds)


def replica_command(
    command: Sequence[str], has_cache: bool, planned: Mapping[str, Any]
) -> tuple[list[str], int]:
    """The command of a server that a router can reach, and its port. Its flags beat `planned`."""
    if (flags := _serve_flags(command)) is None:
        raise InputError("a stack runs `tierline serve`; give that command after --")
    unwanted = {
        "ssl_certfile": "the router talks plain HTTP to the replicas",
        "data_parallel_size": "give --replicas",
        "router_policy": "give --policy",
        "api_key": "it would be written into the manifest, so check keys in a gateway",
    }
    if has_cache:
        unwanted["remote_cache_url"] = "--cache-size sets it"
    if names := unwanted.keys() & flags.keys():
        raise InputError(f"leave --{min(names)} out of the command: {unwanted[min(names)]}")
    if flags.get("host", "0.0.0.0") not in ("0.0.0.0", "::") or flags.get("port") == 0:
        raise InputError("the router has to reach the server; leave --host and --port 0 out")
    added = {"host": "0.0.0.0", "port": ServerOptions.port}
    words = [f"--{name}={value}" for name, value in added.items() if name not in flags]
    model, start = flags.get("name", flags.get("model")), _after_serve(command)
    if model and planned.get("model", model) != model:
        logger.warning("The plan was made for %s", shown(planned["model"], 200))
    # The plan's file is not in the image, so its settings become flags.
    kept = (name for name in planned if not (model and name == "model"))
    settings = [f"--set={name}={json.dumps(planned[name])}" for name in kept]
    return [*command[:start], *settings, *command[start:], *words], flags.get(
        "port", ServerOptions.port
    )
