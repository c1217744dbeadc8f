"""Errors, in OpenAI's shape and in Anthropic's."""

import logging
import re
import traceback
from typing import Any

import msgspec
from starlette.responses import Response

from tierline.errors import EngineError, InputError

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
# Whatever a message repeats of a request follows a colon, or is in quotes.
_BEFORE_QUOTED = re.compile(r"""(?:(?!: |(?<!\w)['"]).)*""")


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError | EngineError):
            return cls(str(error), status=400 if isinstance(error, InputError) else 503)
        # The error's own text could quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
        return cls("the server failed on this request; see its log", status=500)

    @property
    def loggable(self) -> str:
        """The start of the message, which holds nothing of a prompt or a key."""
        found = _BEFORE_QUOTED.match(str(self))
        return (found[0].strip()[:200] if found else "") + (f" ({self.code})" if self.code else "")

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": _TYPES.get(self.status, kind)}
        return {"error": {**fields, "param": self.param, "code": self.code}}

    def response(self, path: str = "") -> Response:
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        return json_response(body, self.status, _HEADERS.get(self.status))


def client_left() -> ApiError:
    return ApiError("the client has left", status=499)  # nginx's status, which only the log sees


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
