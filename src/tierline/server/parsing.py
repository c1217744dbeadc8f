"""Reads a request's body, and refuses what the server cannot honour."""

import asyncio
import codecs
import logging
import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from tierline.config.fields import did_you_mean, meant_name
from tierline.errors import shown
from tierline.server.errors import ApiError
from tierline.server.options import MAX_CONTAINERS, MAX_NESTING, ServerOptions
from tierline.server.schemas import Fields, Request

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Request)

_MOST_LOGGED_NAMES = 256
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,39}")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


async def read_body(request: HttpRequest, options: ServerOptions) -> bytes:
    limit, body = options.max_body_size, bytearray()
    too_large = f"the body is over {limit} bytes; shorten it, or raise --max-body-size"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(too_large, status=413)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError("the body is compressed; send it as it is", status=415)
    try:
        async with asyncio.timeout(options.client_timeout):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise ApiError(too_large, status=413)
    except (TimeoutError, ClientDisconnect):
        raise ApiError("the body did not arrive in time", status=408) from None
    return bytes(body)


def excess_of(text: bytes) -> str | None:
    """Why JSON is too costly to decode, if it is."""
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return None
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    changes = _DEPTH_CHANGE[codes[~np.logical_xor.accumulate(codes == ord('"'))]]
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        return f"nested more than {MAX_NESTING} deep"
    if np.count_nonzero(changes > 0) > MAX_CONTAINERS:
        return f"made of more than {MAX_CONTAINERS} arrays and objects"
    return None


def _complaint(error: msgspec.ValidationError) -> ApiError:
    text, _, path = str(error).partition(" - at `$.")
    path = path.removesuffix("`")
    if not path and (missing := re.search("`(\\w+)`", text)) and "missing" in text:
        return ApiError(f"{missing[1]} is missing", missing[1])
    # No colon, since msgspec quotes what it repeats, and so the log may have the rest.
    return ApiError(f"{path or 'the body'} is wrong; {text[:300]}", path or None)


def _hint(name: str, kind: type[Fields]) -> str:
    effects = dict.fromkeys(kind.lacking, False) | dict.fromkeys(kind.__struct_fields__, True)
    return did_you_mean(meant_name(name[:100], effects))


class Parser:
    """An unknown field is ignored, and named in the log once. With `strict`, it is refused."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._logged = strict, set[str]()

    def parse(self, body: bytes, kind: type[R]) -> R:
        """Null stands for a field's default."""
        if excess := excess_of(body):
            raise ApiError(f"the body is {excess}")
        try:
            given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ApiError(f"the body is not JSON in UTF-8: {error}") from None
        if not isinstance(given, dict):
            raise ApiError("the body should be a JSON object")
        given = {k: v for k, v in given.items() if v is not None or k == "max_tokens"}
        self._check_others(given, kind, "")
        try:
            request = msgspec.convert(given, kind)
        except msgspec.ValidationError as error:
            raise _complaint(error) from None
        self._check_within(given, request, "")
        return request

    def _check_within(self, given: dict[str, Any], read: Fields, path: str) -> None:
        for name in given.keys() & read.__struct_fields__:
            inner, raw = getattr(read, name), given[name]
            if isinstance(inner, Fields):
                inner, raw = [inner], [raw]
            if isinstance(inner, list) and inner and isinstance(inner[0], Fields):
                for one, fields in zip(inner, raw, strict=True):
                    if one.hints is not None:
                        self._check_others(fields, type(one), f"{path}{name}.")
                        self._check_within(fields, one, f"{path}{name}.")

    def _check_others(self, given: dict[str, Any], kind: type[Fields], path: str) -> None:
        for name, value in given.items():
            if value is None or name in kind.__struct_fields__ or name in (kind.hints or ()):
                continue
            if name in kind.lacking:
                reason, *off_values = kind.lacking[name]
                if value not in off_values:
                    raise ApiError(f"{path}{name} is not supported: {reason}", path + name)
            elif self._strict:
                message = f"unknown field {shown(path + name)}{_hint(name, kind)}"
                raise ApiError(message, (path + name)[:100])
            elif len(self._logged) < _MOST_LOGGED_NAMES:
                self._log(name, kind, path)

    def _log(self, name: str, kind: type[Fields], path: str) -> None:
        name = name if _PLAIN_NAME.fullmatch(name) else "*"  # anything else may be a prompt
        if path + name not in self._logged:
            self._logged.add(path + name)
            logger.warning("The unknown field %s%s is ignored%s", path, name, _hint(name, kind))


def without_line_separators(json: bytes) -> bytes:
    """Escapes Unicode's own, at which some readers split lines too."""
    if not json.isascii():
        for mark in "\x85\u2028\u2029":
            json = json.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return json
