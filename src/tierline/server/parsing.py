"""Reads a request's body, and refuses what the server cannot honour."""

import asyncio
import codecs
import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from tierline.config.fields import did_you_mean, meant_name
from tierline.config.foreign import NO_BEAMS, NO_IMAGES
from tierline.errors import shown
from tierline.server.errors import ApiError
from tierline.server.openai.schemas import Request
from tierline.server.options import MAX_CONTAINERS, MAX_NESTING, ServerOptions

R = TypeVar("R", bound=Request)

_OLD_TOOLS = "use tools and tool_choice"
_USE_FORMAT = "use response_format"
# Fields of features that we lack: the reason, and the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "best_of": ("choices are not ranked; use n", 1),
    "use_beam_search": (NO_BEAMS, False),
    "length_penalty": (NO_BEAMS, 1),
    "early_stopping": (NO_BEAMS, False),
    "suffix": ("text is not filled in between two parts", ""),
    "echo": ("only /v1/completions echoes", False),
    "prompt_logprobs": ("use echo and logprobs on /v1/completions",),
    "service_tier": ("there is one tier of service", "auto", "default"),
    "store": ("nothing is stored", False),
    "modalities": ("the output is text", ["text"]),
    "audio": ("the output is text",),
    "reasoning_effort": ("pass the template's own switch in chat_template_kwargs",),
    "functions": (_OLD_TOOLS, []),
    "function_call": (_OLD_TOOLS, "none"),
    "guided_json": (_USE_FORMAT,),
    "guided_regex": (f"{_USE_FORMAT}, whose schema may have a pattern",),
    "guided_choice": (f"{_USE_FORMAT}, whose schema may have an enum",),
    "guided_grammar": (_USE_FORMAT,),
    "structured_outputs": (_USE_FORMAT,),
    "chat_template": ("a request cannot bring a template; start the server with --chat-template",),
    "continue_final_message": ("use /v1/completions to continue a text", False),
}
# The caller's own labels, which ask nothing of the reply.
_LABELS = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key", "request_id"})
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


def _wanted(name: str, value: Any, kind: type[Request]) -> bool:
    if name in kind.__struct_fields__:
        return value is not None or name == "max_tokens"
    if value is None or name in _LABELS:
        return False
    if name not in _LACKING:
        effects = dict.fromkeys(_LACKING, False) | dict.fromkeys(kind.__struct_fields__, True)
        hint = did_you_mean(meant_name(name[:100], effects))
        raise ApiError(f"unknown field {shown(name)}{hint}", name[:100])
    reason, *off_values = _LACKING[name]
    if value not in off_values:
        raise ApiError(f"{name} is not supported: {reason}", name)
    return False


def _complaint(error: msgspec.ValidationError) -> ApiError:
    text, _, path = str(error).partition(" - at `$.")
    path = path.removesuffix("`")
    if re.fullmatch(r"messages\[\d+\]\.content\[\d+\]\.type", path):
        text = f"only text parts are read; {NO_IMAGES}"
    if not path and (missing := re.search("`(\\w+)`", text)) and "missing" in text:
        return ApiError(f"{missing[1]} is missing", missing[1])
    return ApiError(f"{path or 'the body'}: {text[:300]}", path or None)


def parse(body: bytes, kind: type[R]) -> R:
    """Null stands for a field's default."""
    if excess := excess_of(body):
        raise ApiError(f"the body is {excess}")
    try:
        given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the body should be a JSON object")
    try:
        return msgspec.convert({k: v for k, v in given.items() if _wanted(k, v, kind)}, kind)
    except msgspec.ValidationError as error:
        raise _complaint(error) from None
