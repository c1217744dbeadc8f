"""A real Valkey or Redis, on loopback or a Unix socket."""

import os
import shutil
import socket
import subprocess
import time

import pytest
import valkey


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def server_program():
    if (path := shutil.which("valkey-server") or shutil.which("redis-server")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs valkey-server or redis-server"
        )
    return path


class Store:
    def __init__(self, folder, *flags, password=None, host="127.0.0.1", launcher=()):
        folder.mkdir(exist_ok=True)
        self.port, self.socket = free_port(), folder / "socket"
        self.url = f"redis://{f':{password}@' if password else ''}{host}:{self.port}"
        own = "--bind", host, "--port", self.port, "--unixsocket", self.socket, "--save", ""
        own += "--dir", folder, "--requirepass", password or "", "--protected-mode", "no"
        self._command = [*launcher, server_program(), *map(str, (*own, *flags))]
        self.client = valkey.Valkey(unix_socket_path=str(self.socket), password=password)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while True:
            try:
                return self.client.ping()
            except valkey.ConnectionError:
                assert self.process.poll() is None
                time.sleep(0.01)

    def stop(self):
        self.process.kill()
        self.process.wait()
