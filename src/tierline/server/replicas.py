"""Runs several servers on this host, each on its own cores or GPUs, behind vllm-router."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tierline import machine
from tierline.cluster import environment
from tierline.cluster.placement import place
from tierline.cluster.signals import ending
from tierline.config.resolve import Configuration
from tierline.errors import EngineError, InputError, shown
from tierline.runtime import ModelInfo, would_use_gpu
from tierline.server.options import ServerOptions
from tierline.server.recording import KEY_VARIABLE, trace_key

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_FLUSH_SECONDS = 60  # for the stores' writes, once a replica's requests have ended
_NO_ORIGIN = "http://none.invalid"  # the router's default lets every page in
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Share(NamedTuple):
    """Of the host, for one replica."""

    cpus: tuple[int, ...]  # none if there are too few to divide
    threads: int | None  # for each of its ranks
    variables: Mapping[str, str]


def shares_of(
    processors: machine.Processors, gpus: Sequence[str] | None, config: Configuration, count: int
) -> list[Share]:
    ranks = config.settings.world_size
    if gpus is not None and len(gpus) < count * ranks:
        raise InputError(f"{count} replicas need {count * ranks} GPUs, but there are {len(gpus)}")
    placements, shares = place([processors] * (count * ranks), config.settings.num_threads), []
    for start in range(0, count * ranks, ranks):
        own, variables = placements[start : start + ranks], {}
        if all(placement.cpus for placement in own):
            lists = (",".join(map(str, placement.cpus)) for placement in own)
            variables[machine.BIND_VARIABLE] = "|".join(lists)
        if gpus is not None:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[start : start + ranks])
        cpus = tuple(cpu for placement in own for cpu in placement.cpus)
        shares.append(Share(cpus, None if gpus else min(p.threads for p in own), variables))
    return shares


def _gpus(config: Configuration) -> list[str] | None:
    if not would_use_gpu(config.settings):
        return None
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",") if named else list(map(str, range(machine.visible_gpus())))


def _check(options: ServerOptions) -> None:
    if importlib.util.find_spec("vllm_router") is None:
        raise InputError("--data-parallel-size needs the router; install tierline[router]")
    if environment.launched_ranks():
        raise InputError("--data-parallel-size starts its own replicas; drop `tierline launch`")
    for name in "api_key", "ssl_certfile", "root_path":
        if getattr(options, name):
            raise InputError(
                f"the router of --data-parallel-size cannot apply --{name} to all of its routes;"
                " leave that to a proxy in front of it"
            )


def _free_ports(options: ServerOptions, count: int) -> tuple[str, list[int]]:
    """The address to listen on with its port, and then this many ports on loopback."""
    with contextlib.ExitStack() as stack:
        try:
            family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
            held = [stack.enter_context(socket.create_server(address, family=family))]
        except (OSError, UnicodeError) as error:
            where = f"{shown(options.host)}, port {options.port}"
            raise InputError(
                f"cannot listen on {where}: {error}; change --host or --port"
            ) from None
        held += (stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count))
        return held[0].getsockname()[0], [one.getsockname()[1] for one in held]


def _answers(url: str) -> bool:
    with contextlib.suppress(OSError), _DIRECT.open(f"{url}/health", timeout=5):
        return True
    return False


class _Children:
    def __init__(self) -> None:
        self._named: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, arguments: Sequence[object], share: Share | None = None) -> None:
        with machine.bound_to(share.cpus if share else ()):
            self._named[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", *map(str, arguments)],
                env={**os.environ, **(share.variables if share else {})},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr if share else subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches each once, through us
                preexec_fn=machine.ending_with_parent(),
            )

    def watch(self, urls: Sequence[str] | None) -> None:
        """Until these answer, or for ever. One that ends takes the others with it."""
        while urls is None or not all(map(_answers, urls)):
            for name, child in self._named.items():
                if (code := child.poll()) is not None:
                    raise (InputError if code == 2 else EngineError)(f"{name} {ending(code)}")
            time.sleep(0.1)

    def stop(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        try:
            for child in self._named.values():
                child.terminate()
            for child in self._named.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._named.values():
                child.kill()
                child.wait()


def serve_replicas(config: Configuration, options: ServerOptions, arguments: Sequence[str]) -> None:
    """`arguments` are those of `tierline serve`. Returns after a signal, once all have drained."""
    _check(options)
    count, children = options.data_parallel_size, _Children()
    shares = shares_of(machine.processors(), _gpus(config), config, count)
    if options.record_trace is not None:
        os.environ[KEY_VARIABLE] = trace_key()  # so that all replicas give a prefix the same ids
    ModelInfo(config.settings)  # so that a wrong name is said once
    host, (port, metrics_port, *ports) = _free_ports(options, count + 1)
    urls, named = (
        [f"http://{_LOOPBACK}:{own}" for own in ports],
        f"[{host}]" if ":" in host else host,
    )
    router = ["vllm_router.launch_router", "--host", named, "--port", port, "--log-level=error"]
    router += "--prometheus-host", _LOOPBACK, "--prometheus-port", metrics_port
    router += "--max-payload-size", options.max_body_size, "--worker-startup-check-interval=1"
    router += ["--policy", options.router_policy] if options.router_policy else []
    if "*" not in options.allowed_origins:
        router += "--cors-allowed-origins", *(options.allowed_origins or [_NO_ORIGIN])
    try:
        for number, (share, own) in enumerate(zip(shares, ports, strict=True)):
            flags = ["--data-parallel-size=1", f"--host={_LOOPBACK}", f"--port={own}"]
            flags += [f"--num-threads={share.threads}"] if share.threads else []
            children.start(f"replica {number}", ["tierline", "serve", *arguments, *flags], share)
        children.watch(urls)
        children.start("the router", [*router, "--worker-urls", *urls])
        children.watch([f"http://{named}:{port}"])
        if not ipaddress.ip_address(host).is_loopback:
            logger.warning("Anyone who reaches this port can use the model, and add a replica")
        logger.info("Routing to %d replicas on http://%s:%d", count, named, port)
        with contextlib.suppress(KeyboardInterrupt):
            children.watch(None)
    finally:
        children.stop(options.shutdown_timeout + _FLUSH_SECONDS)
