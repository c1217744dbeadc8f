"""What every request passes: the key, a slot in the queue, and a line in the log."""

import hmac
import logging
import re
import secrets
from collections.abc import Awaitable, Mapping, Sequence

from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierline.server.errors import ApiError
from tierline.server.request_log import RequestLog, masked
from tierline.server.service import QueueSlots, Service

logger = logging.getLogger(__name__)

HEALTH_PATH = "/health"
METRICS_PATHS = "/metrics", "/prometheus/metrics"
REQUEST_ID = "x-request-id"


def error_response(scope: Scope, error: ApiError) -> Response:
    scope["state"]["log"].error = error
    return error.response(scope["path"])


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service, routes: Sequence[Route]) -> None:
        self._app, self._service = app, service
        self._paths = {route.path for route in routes if not route.param_convertors}
        self._patterns = [route for route in routes if route.param_convertors]
        self._keys = [key.encode() for key in service.options.api_key]
        self._public = {HEALTH_PATH, *(METRICS_PATHS if service.options.public_metrics else ())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, slots = dict(scope["headers"]), QueueSlots(self._service)
        given = headers.get(REQUEST_ID.encode(), b"")
        log = RequestLog(given.decode() if re.fullmatch(b"[!-~]{1,256}", given) else _new_id())
        scope["state"] = state = {"slots": slots, "log": log}
        route = self._route(scope)

        # Not a coroutine itself, since every token goes through it.
        def sending(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                log.status = message["status"]
                message["headers"] = [*message["headers"], (REQUEST_ID.encode(), log.id.encode())]
            return send(message)

        try:
            if scope["path"] not in self._public:
                state["owner"] = self._owner(headers)
            if scope["method"] == "POST":
                self._service.admit(slots)
            await self._app(scope, receive, sending)
        except Exception as error:
            # The application raises again what it has already logged and answered.
            if not log.status:
                await error_response(scope, ApiError.of(error))(scope, receive, sending)
        finally:
            slots.hold(0)
            self._log(scope, route, log)

    def _route(self, scope: Scope) -> str | None:
        """Takes the root path off, if the proxy has not."""
        path, root = scope["path"], self._service.options.root_path
        for own in path, *([path.removeprefix(root)] if root else ()):
            matching = (
                route.path_format for route in self._patterns if route.path_regex.match(own)
            )
            if route := own if own in self._paths else next(matching, None):
                scope["path"] = own
                return route
        return None

    def _owner(self, headers: Mapping[bytes, bytes]) -> int:
        """Which of the keys the request has."""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for given in bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""):
            matches = [hmac.compare_digest(given.strip(), key) for key in self._keys]
            if any(matches) or not matches:
                return [*matches, True].index(True)
        message = "the API key is missing or wrong; send it as a Bearer token, or as x-api-key"
        raise ApiError(message, status=401, code="invalid_api_key")

    def _log(self, scope: Scope, route: str | None, log: RequestLog) -> None:
        service, method = self._service, scope["method"]
        service.metrics.count_response(method, route or "(another path)", log.status)
        is_routine = method in ("GET", "HEAD") and (log.status < 400 or route == HEALTH_PATH)
        if not (service.options.disable_log_requests or is_routine):
            logger.info("%s", log.line(method, route or masked(scope["path"])))


def _new_id() -> str:
    return secrets.token_hex(8)
