"""`tierline deploy`."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import click

from tierline.cli.deploy_plan import read_plan
from tierline.cli.deploy_server import find_server, replica_command
from tierline.cli.options import FILE, F, Group, was_given, with_options
from tierline.cluster import environment
from tierline.cluster.kubernetes.manifest import PodOptions, lws_manifest
from tierline.cluster.kubernetes.stack import Stack, StackOptions
from tierline.cluster.launch.deployment import Deployment, Volume, slurm_script
from tierline.config.deploy import ROUTER_POLICIES
from tierline.config.names import DISK_PATH
from tierline.config.remote_url import PASSWORD_VARIABLE, SECRET_VARIABLE
from tierline.config.sizes import parse_size
from tierline.errors import InputError, shown
from tierline.logs import show_logs

logger = logging.getLogger(__name__)

_COMMAND_FOLLOWS = {"allow_interspersed_args": False}
_SECONDS = click.IntRange(1, 1_000_000)
_REPLICAS = click.IntRange(1, 100_000)
_HOUR = 3600


def _matching(pattern: str, meaning: str) -> Callable[[str], str]:
    def text(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII | re.DOTALL):
            raise click.BadParameter(f"{shown(value)} should be {meaning}")
        return value

    return text


# A pod's name and labels add to the group's name, and may have 63 characters.
_NAME = _matching(
    "[a-z]([-a-z0-9]{0,38}[a-z0-9])?", "up to 40 small letters, digits and hyphens, from a letter"
)
_OBJECT = "[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_OBJECT_NAME = _matching(_OBJECT, "small letters, digits, dots and hyphens")
_WORD = _matching(r"[\w.,:+-]+", "letters, digits and . , : + - _ alone")
_IMAGE = _matching("[!-~]+", "an image's name, without spaces")
_VARIABLE = _matching(r"[A-Za-z_]\w*=.*", "NAME=VALUE")


def _common_options() -> Callable[[F], F]:
    count = click.IntRange(1, 1024)
    options: list[Callable[[F], F]] = [
        click.option("--name", type=_NAME, default="tierline"),
        click.option("--nodes", type=count, default=1),
        click.option("--ranks-per-node", type=count, default=1),
        click.option("--cpus-per-rank", type=count, default=4),
        click.option(
            "--gpus/--no-gpus",
            default=None,
            help="Ask for a GPU for each rank.  [default: if the command has --backend pytorch]",
        ),
        click.option("--memory", default="32GiB", help="For each node."),
        click.option("--env", type=_VARIABLE, metavar="NAME=VALUE", multiple=True),
        click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
    ]
    return with_options(options)


def _pod_options() -> Callable[[F], F]:
    options: list[Callable[[F], F]] = [
        click.option(
            "--image",
            type=_IMAGE,
            help="Built from the Dockerfile.  [default: tierline:latest, or tierline:cuda]",
        ),
        click.option("--namespace", type=_OBJECT_NAME),
        click.option(
            "--secret", type=_OBJECT_NAME, help="Has the pods' secrets.  [default: NAME-token]"
        ),
        click.option(
            "--volume",
            type=_matching(f"{_OBJECT}:/[^:]+(:ro)?", "CLAIM:/PATH or CLAIM:/PATH:ro"),
            metavar="CLAIM:PATH[:ro]",
            multiple=True,
            help="A PersistentVolumeClaim that every pod mounts, for models and reports.",
        ),
        click.option(
            "--join-timeout",
            type=_SECONDS,
            default=_HOUR,
            help="Seconds that pods wait for one that is being scheduled, or pulling its image.",
        ),
        click.option(
            "--load-timeout",
            type=_SECONDS,
            help=f"Seconds more for a server to fetch and load its model.  [default: {_HOUR}]",
        ),
    ]
    return with_options(options)


def _warn_of_world(command: Sequence[str], ranks: int) -> None:
    words = " ".join(command)
    sizes = dict(re.findall(r" --(tp|pp|cp)(?:[-_]size)?[ =]([0-9]{1,4})\b", words))
    elsewhere = re.search(" --(config|set|extra|\\w+.parallel.size)", words)
    if sizes and not elsewhere and (needed := math.prod(map(int, sizes.values()))) != ranks:
        logger.warning("The command needs tp x pp x cp = %d ranks, but gets %d", needed, ranks)


def _bytes(flag: str, given: str) -> int:
    try:
        size = parse_size(re.sub("(?<=[KMGT]i)$", "B", given))
    except ValueError as error:
        raise InputError(f"{flag} cannot be {shown(given)}: {error}") from None
    if size < 1 << 26:
        raise InputError(f"{flag} is only {size} bytes; give a unit, as in 32GiB")
    return size


def _refuse_secrets(words: Sequence[str], variables: Mapping[str, str]) -> None:
    """What is written down gets passed around."""
    if names := variables.keys() & {environment.TOKEN, PASSWORD_VARIABLE, SECRET_VARIABLE}:
        raise InputError(f"{min(names)} comes from the Secret; leave it out of --env")
    if any(re.search(r"(rediss?|valkeys?|unix)://(\S*:\S*@|\S*password=)", w, re.I) for w in words):
        raise InputError(f"the remote tier's URL has a password; set {PASSWORD_VARIABLE} instead")


def _deployment(memory: str, env: Sequence[str], gpus: bool | None, **given: Any) -> Deployment:
    show_logs()
    size = _bytes("--memory", memory)
    variables = {name: value for name, _, value in (item.partition("=") for item in env)}
    _refuse_secrets([*given["command"], *env], variables)
    for text in (*given["command"], *env):
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"{shown(text)} is not UTF-8, so it cannot be written down")
    if gpus is None:
        gpus = bool(re.search(r"[ =](--)?backend[ =]pytorch\b", " ".join(given["command"]), re.I))
    job = Deployment(memory=size, gpus=gpus, variables=variables, **given)
    _warn_of_world(job.command, job.nodes * job.ranks_per_node)
    return job


def _remote_tier(job: Deployment, size: int | None = None) -> Literal["ours", "theirs"] | None:
    """A file of settings may name a store too."""
    may_have = re.search("remote.cache.url|--config|--extra.llm", " ".join(job.command))
    return "ours" if size else "theirs" if may_have else None


def _volumes(given: Sequence[str]) -> list[Volume]:
    volumes = [
        Volume(source, path, bool(rest)) for source, path, *rest in (v.split(":") for v in given)
    ]
    if len({"/dev/shm", *(volume.path.rstrip("/") for volume in volumes)}) <= len(volumes):
        raise InputError("--volume gives one path twice, or /dev/shm")
    return volumes


@click.group(cls=Group)
def deploy() -> None:
    """Print what starts a command on several nodes. Put -- before the command."""


@deploy.command(context_settings=_COMMAND_FOLLOWS)
@_pod_options()
@click.option(
    "--expose",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Open this port of the leader as the Service NAME-api, for `tierline serve`.",
)
@click.option(
    "--probe",
    type=click.Choice(["http", "https", "tcp", "none"]),
    help="How Kubernetes checks a server.  [default: as the command's flags show]",
)
@_common_options()
def lws(
    image: str | None,
    namespace: str | None,
    secret: str | None,
    volume: Sequence[str],
    expose: int | None,
    join_timeout: int,
    load_timeout: int | None,
    probe: str | None,
    **common: Any,
) -> None:
    """A Kubernetes LeaderWorkerSet with its NetworkPolicy."""
    job = _deployment(**common)
    image = image or f"tierline:{'cuda' if job.gpus else 'latest'}"
    secret = secret or f"{job.name}-token"
    server = find_server(job.command, expose, probe, load_timeout or _HOUR)
    if probe not in (None, "none") and not server:
        raise InputError("--probe needs a server: `tierline serve`, or a command with --expose")
    if load_timeout and (not server or server.probe == "none"):
        raise InputError("--load-timeout sets a server's start-up probe, and this group has none")
    options = PodOptions(image, secret, _volumes(volume), join_timeout, server, _remote_tier(job))
    click.echo(lws_manifest(job, options, namespace, expose), nl=False, color=True)


@deploy.command(context_settings=_COMMAND_FOLLOWS)
@click.option("--plan", type=FILE, help="From `bench plan-capacity`. Other flags beat it.")
@click.option("--replicas", type=_REPLICAS, default=2, help="With an autoscaler, the fewest.")
@click.option("--max-replicas", type=_REPLICAS, help="Add an autoscaler, which goes up to this.")
@click.option(
    "--queue-target", type=_REPLICAS, default=4, help="Waiting requests for each replica."
)
@click.option(
    "--policy",
    type=click.Choice(ROUTER_POLICIES),
    default="cache_aware",
    help="How the router picks a replica.",
)
@click.option("--cache-size", metavar="SIZE", help="Add a Valkey as the remote tier.")
@click.option("--cache-image", type=_IMAGE, default="valkey/valkey:9")
@click.option(
    "--monitoring-namespace",
    type=_OBJECT_NAME,
    default="monitoring",
    help="Its pods may reach the replicas, to read their metrics.",
)
@_pod_options()
@_common_options()
def stack(
    plan: Path | None,
    image: str | None,
    secret: str | None,
    volume: Sequence[str],
    join_timeout: int,
    load_timeout: int | None,
    **given: Any,
) -> None:
    """Kubernetes replicas of `tierline serve`, behind a router."""
    planned, settings = read_plan(plan) if plan else ({}, {})
    given |= {name: value for name, value in planned.items() if not was_given(name)}
    if (folder := settings.get(DISK_PATH)) and not any(
        PurePosixPath(folder).is_relative_to(mount.path) for mount in _volumes(volume)
    ):
        logger.warning("The plan's disk tier in %s is on no --volume", shown(folder, 200))
    own = {field.name: given.pop(field.name) for field in dataclasses.fields(StackOptions)}
    if (own["max_replicas"] or own["replicas"]) < own["replicas"]:
        raise InputError("--max-replicas is under --replicas")
    needs = {
        "queue_target": (own["max_replicas"], "--max-replicas"),
        "cache_image": (own["cache_size"], "--cache-size"),
        "join_timeout": (given["nodes"] > 1, "several --nodes"),
    }
    for name, (is_met, needed) in needs.items():
        if was_given(name) and not is_met:
            raise InputError(f"--{name.replace('_', '-')} needs {needed}")
    if any(re.match("(TIERLINE|VLLM)_API_KEY=", item) for item in given["env"]):
        raise InputError("an API key would be written into the manifest; check keys in a gateway")
    own["cache_size"] = own["cache_size"] and _bytes("--cache-size", own["cache_size"])
    given["command"], port = replica_command(given["command"], bool(own["cache_size"]), settings)
    job = _deployment(**given)
    server = find_server(job.command, port, "http", load_timeout or _HOUR)
    assert server
    image = image or f"tierline:{'cuda' if job.gpus else 'latest'}"
    secret, tier = secret or f"{job.name}-token", _remote_tier(job, own["cache_size"])
    pods = PodOptions(image, secret, _volumes(volume), join_timeout, server, tier)
    click.echo(Stack(job, pods, server, StackOptions(**own)).manifest(), nl=False, color=True)


@deploy.command(context_settings=_COMMAND_FOLLOWS)
@click.option("--time", type=_WORD, help="The time limit.")
@click.option("--partition", type=_WORD)
@click.option("--account", type=_WORD)
@click.option("--mpi", type=_WORD, default="pmi2", help="pmi2 for MPICH, pmix for Open MPI.")
@click.option("--workdir", help="A folder that all nodes share; by default, where it is submitted.")
@click.option("--image", type=_IMAGE, help="Run in this container, through Pyxis.")
@click.option(
    "--volume",
    type=_matching("/[^:,]*:/[^:,]+(:ro)?", "/FOLDER:/PATH or /FOLDER:/PATH:ro"),
    metavar="FOLDER:PATH[:ro]",
    multiple=True,
    help="A shared folder to mount in the container.",
)
@click.option("--join-timeout", type=_SECONDS, help="Seconds that ranks wait for each other.")
@_common_options()
def slurm(
    mpi: str,
    workdir: str | None,
    image: str | None,
    volume: Sequence[str],
    join_timeout: int | None,
    **given: Any,
) -> None:
    """A script for sbatch."""
    if volume and not image:
        raise InputError(
            "--volume needs --image; without a container, ranks see the node's folders"
        )
    directives = {name: given.pop(name) for name in ("time", "partition", "account")}
    job, volumes = _deployment(**given), _volumes(volume)
    script = slurm_script(job, directives, mpi, workdir, image, volumes, join_timeout)
    click.echo(script, nl=False, color=True)  # `color` keeps escape characters in
