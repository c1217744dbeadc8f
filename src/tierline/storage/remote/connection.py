"""A connection to Valkey or Redis, which fails at once while it is down and recovers by itself."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import valkey
from valkey.backoff import NoBackoff
from valkey.cluster import ClusterNode
from valkey.connection import Encoder, PythonRespSerializer  # type: ignore[attr-defined]
from valkey.retry import Retry

from tierline.config.remote_url import without_secrets
from tierline.errors import InputError

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 2.0
_FIRST_RETRY_SECONDS, _CHECK_SECONDS = 0.05, 2.0
_READ_BYTES = 256 << 10
# The compiled parser reads blocks twice as fast, but the compiled writer would copy each.
_WRITER = PythonRespSerializer(6000, Encoder("utf-8", "strict", False).encode)
_REFUSALS = valkey.AuthenticationError, valkey.exceptions.NoPermissionError


class Usage(NamedTuple):
    """Of the whole store, in bytes but for the evictions."""

    capacity: int = 0
    used: int = 0
    evictions: int = 0
    evicts: bool = True


def _usage(info: dict[str, Any]) -> Usage:
    """A cluster answers for each node."""
    nodes = [info] if "used_memory" in info else list(info.values())
    return Usage(
        sum(node.get("maxmemory") or node.get("total_system_memory", 0) for node in nodes),
        sum(node["used_memory"] for node in nodes),
        sum(node.get("evicted_keys", 0) for node in nodes),
        all(node.get("maxmemory_policy") != "noeviction" for node in nodes),
    )


def _is_cluster(client: Any) -> bool:
    try:
        return bool(client.info("cluster").get("cluster_enabled"))
    except valkey.ResponseError:
        return False


class Connection:
    """Any thread may use it."""

    def __init__(
        self, url: str, password: str | None, on_fault: Callable[[str, Exception], None]
    ) -> None:
        """Raises InputError if the store refuses us. One that is absent is only a fault."""
        self._url, self._password, self._on_fault = url, password, on_fault
        self.label, self.usage = without_secrets(url), Usage()
        self._client: Any = None
        self._nodes: list[tuple[str, int]] = []  # of a cluster
        self._woken, self._closed = threading.Event(), False
        try:
            self._connect()
        except _REFUSALS as error:
            raise InputError(f"{self.label} refuses the user or the password ({error})") from None
        except (TypeError, ValueError):  # their texts could quote the URL
            raise InputError(f"{self.label} has an option that the client does not know") from None
        except Exception as error:
            on_fault(f"reach {self.label}", error)
        if not self.usage.evicts:
            logger.warning(
                "%s never evicts, so once it is full it takes no new blocks; give it a maxmemory,"
                " and the maxmemory-policy allkeys-lru",
                self.label,
            )
        threading.Thread(target=self._keep, name="tierline-remote", daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self._client is not None

    def run(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """In one round trip. A refused command gives its error, and a lost one None."""
        if not commands or (client := self._client) is None:
            return [None] * len(commands)
        try:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=False))
        except Exception as error:  # the client raises many kinds on a broken stream
            self._lose(client, error)
            return [None] * len(commands)

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _connect(self) -> None:
        options: dict[str, Any] = {"socket_read_size": _READ_BYTES, "password": self._password}
        options |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
        if self._url.lower().startswith(("rediss", "valkeys")):
            options["ssl_check_hostname"] = True
        single = {"retry": Retry(NoBackoff(), 0), "command_packer": _WRITER}
        client: Any = None
        if not self._nodes:
            client = valkey.Valkey.from_url(self._url, **single, **options)
            client.ping()
        if client is None or _is_cluster(client):
            options |= {"cluster_error_retry_attempts": 1, "require_full_coverage": False}
            known = [ClusterNode(*node) for node in self._nodes]  # the URL's may have failed
            client = valkey.ValkeyCluster.from_url(self._url, startup_nodes=known, **options)
            self._nodes = [(node.host, node.port) for node in client.get_nodes()]
        self._measure(client)
        self._client = client

    def _measure(self, client: Any) -> None:
        try:
            info = client.info(**{"target_nodes": "primaries"} if self._nodes else {})
        except valkey.ResponseError:  # not every user may ask
            client.ping()
        except Exception:
            if not self._nodes:  # a cluster's other nodes may still serve
                raise
        else:
            self.usage = _usage(info)

    def _lose(self, client: Any, error: Exception) -> None:
        if self._client is client and not self._closed:
            self._client = None
            self._on_fault(f"reach {self.label}", error)
            self._woken.set()

    def _keep(self) -> None:
        pause = _CHECK_SECONDS if self._client else _FIRST_RETRY_SECONDS
        while not self._closed:
            if self._woken.wait(pause) and not self._closed:
                self._woken.clear()
                pause = _FIRST_RETRY_SECONDS
            elif not self._closed:
                pause = _CHECK_SECONDS if self._check() else min(2 * pause, _CHECK_SECONDS)
        client, self._client = self._client, None
        if client:
            client.close()

    def _check(self) -> bool:
        client = self._client
        try:
            if client:
                self._measure(client)
            else:
                self._connect()
                logger.info("The remote tier has reached %s", self.label)
        except Exception as error:
            if client:
                self._lose(client, error)
            elif isinstance(error, _REFUSALS):
                self._on_fault(f"log in to {self.label}", error)
        return self.is_up
