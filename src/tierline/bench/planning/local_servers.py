"""Starts `tierline serve` and Valkey on this machine, for as long as they are measured."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tierline.bench.planning.plan_report import settings_yaml
from tierline.errors import EngineError, InputError
from tierline.machine import ending_with_parent

_LOOPBACK = "127.0.0.1"
_STOPPING_SECONDS = 90
_KEY_VARIABLES = "TIERLINE_API_KEY", "VLLM_API_KEY"


def _is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection(_LOOPBACK, port, timeout=5)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def _running(name: str, command: Sequence[object], is_ready: Callable[[], bool]) -> Iterator[None]:
    variables = {key: value for key, value in os.environ.items() if key not in _KEY_VARIABLES}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        words = list(map(str, command))
        process = subprocess.Popen(
            words,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=ending_with_parent(),
        )
        try:
            while not is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    errors = [line for line in log if line.startswith("Error")] or ["no error"]
                    raise EngineError(f"{name} did not start: {errors[0].strip()}")
                time.sleep(0.05)
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOPPING_SECONDS)
            process.kill()
            process.wait()


@contextlib.contextmanager
def serving(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yields its URL. The settings may have the server's own options too."""
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "settings.yaml")).write_text(settings_yaml(settings), "utf-8")
        command = sys.executable, "-P", "-m", "tierline", "serve", "--config", file
        address = f"--host={_LOOPBACK}", f"--port={port}"
        with _running("tierline serve", (*command, *address), partial(_is_healthy, port)):
            yield f"http://{_LOOPBACK}:{port}"


@contextlib.contextmanager
def remote_store(size: int) -> Iterator[str]:
    """Yields its URL."""
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        raise InputError("--verify needs valkey-server or redis-server, for the plan's remote tier")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        flags = "--port", 0, "--unixsocket", path, "--save", "", "--dir", folder
        limit = "--maxmemory", size, "--maxmemory-policy", "allkeys-lru"
        with _running(program, (program, *flags, *limit), Path(path).exists):
            yield f"unix://{path}"
