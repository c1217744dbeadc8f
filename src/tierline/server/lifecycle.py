"""Starts the server, and ends it on a signal or with its engine."""

import asyncio
import contextlib
import errno
import gc
import ipaddress
import logging
import signal
import socket
import ssl
import time
from collections.abc import Iterator
from functools import partial
from types import FrameType

import uvicorn
import uvloop

from tierline import machine
from tierline.cluster.signals import EchoFilter
from tierline.config.resolve import Configuration
from tierline.errors import EngineError, InputError, shown
from tierline.runtime import Model, Runtime
from tierline.server.app import build_app
from tierline.server.http.connection import BoundedHttp
from tierline.server.options import ServerOptions
from tierline.server.recording import TraceRecorder
from tierline.server.service import Service

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 1  # for the last errors to reach their clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection


def _cannot_listen(options: ServerOptions, error: Exception) -> InputError:
    return InputError(
        f"cannot listen on {shown(options.host)}, port {options.port}:"
        f" {getattr(error, 'strerror', None) or error}; change --host or --port"
    )


def _bind(options: ServerOptions, stack: contextlib.ExitStack) -> list[socket.socket]:
    """A socket for each of the host's addresses that this machine has. None listens yet."""
    bound, port = list[socket.socket](), options.port
    try:
        found = socket.getaddrinfo(options.host, port, type=socket.SOCK_STREAM)
        for family, kind, protocol, _, address in dict.fromkeys(found):
            try:
                listener = stack.enter_context(socket.socket(family, kind, protocol))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind((address[0], port, *address[2:]))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise
                failure = error
                continue
            # Connections inherit this: the kernel drops one whose client reads nothing for so long.
            milliseconds = max(1, round(options.client_timeout * 1000))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            bound.append(listener)
            port = listener.getsockname()[1]
        if not bound:
            raise failure
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(options, error) from None
    return bound


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
        except OSError as error:
            raise InputError(f"--ssl-certfile and --ssl-keyfile cannot be used: {error}") from None
    elif options.ssl_keyfile:
        raise InputError("--ssl-keyfile needs --ssl-certfile")


class _Server(uvicorn.Server):
    """Goes on answering while it drains, so that /health tells a balancer to look elsewhere."""

    def __init__(self, service: Service) -> None:
        options = service.options
        config = uvicorn.Config(
            build_app(service),
            http=partial(BoundedHttp, client_timeout=options.client_timeout),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FAREWELL_SECONDS,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
        )
        super().__init__(config)
        self._service, self._echoes = service, EchoFilter()
        self._deadline: float | None = None
        self._trouble: str | None = None
        service.runtime.on_stop_signal(self._drain)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`_run` has done so, for longer than this lasts."""
        yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the wait."""
        if not self._echoes.is_new(sig):
            return
        if self._deadline:
            self._deadline = time.monotonic()
        self._drain()

    def _drain(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self._service.options.shutdown_timeout

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        if self._deadline and not service.draining:
            service.draining = True
            logger.info("Shutting down, with %d choices still open", service.slots_taken)
        elif (trouble := service.trouble()) and not (self._trouble or service.draining):
            logger.error("Not healthy: %s", trouble)
        self._trouble = service.trouble()
        drained = self._deadline and (not service.slots_taken or time.monotonic() > self._deadline)
        if drained or service.runtime.failure:
            await asyncio.to_thread(service.runtime.stop)  # ends every running request
            service.compiler.close()
            return True
        return await super().on_tick(counter)


async def _run(
    runtime: Runtime,
    options: ServerOptions,
    sockets: list[socket.socket],
    recorder: TraceRecorder | None,
) -> None:
    server = _Server(Service(runtime, options, recorder))
    for number in (signal.SIGTERM, signal.SIGINT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, server.handle_exit)
    try:
        for listener in sockets:
            listener.listen(server.config.backlog)
    except OSError as error:
        raise _cannot_listen(options, error) from None
    host, port = sockets[0].getsockname()[:2]
    if not (options.api_key or ipaddress.ip_address(host).is_loopback):
        logger.warning("Anyone who reaches this port can use the model; set --api-key")
    gc.freeze()  # or a full collection would walk every module, in the middle of a step
    logger.info(
        "Serving %s on %s://%s:%d",
        options.served_model_name[0],
        "https" if options.ssl_certfile else "http",
        *(f"[{host}]" if ":" in host else host, port),
    )
    await server.serve(sockets)


def serve(config: Configuration, options: ServerOptions) -> None:
    """Returns after a signal, once the disk tier is flushed. Call it on the main thread."""
    _check_certificate(options)
    machine.allow_many_connections()
    # Its warnings are about clients' mistakes, and could quote them.
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
    with contextlib.ExitStack() as stack:
        sockets, recorder = _bind(options, stack), None
        if options.record_trace is not None:
            recorder = stack.enter_context(contextlib.closing(TraceRecorder(options.record_trace)))
        runtime = stack.enter_context(Runtime(config, Model(config.settings)))
        uvloop.run(_run(runtime, options, sockets, recorder))
    if runtime.failure:
        raise EngineError(runtime.failure)
