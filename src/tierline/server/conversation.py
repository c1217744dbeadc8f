"""Turns messages and tools into a prompt."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tierline.server.errors import ApiError
from tierline.server.options import MAX_NESTING
from tierline.server.parsing import is_too_deep
from tierline.server.schemas import ChatRequest, Message, TokenizeRequest
from tierline.server.tool_calls import CLOSE_TAG, OPEN_TAG
from tierline.text.chat import ChatTemplate, with_plain_content

_OWN_VALUES = {"messages", "tools", "add_generation_prompt"}
_TOOLS_INTRO = "These functions are available, one on each line:"
_TOOLS_USE = (
    f'To call one, write {OPEN_TAG}{{"name": NAME, "arguments": ARGUMENTS}}{CLOSE_TAG}, with the'
    " arguments as a JSON object. Its result comes back between <tool_response> tags."
)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(message: Message, source: str) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(message)
    if message.role == "developer" and "developer" not in source:
        fields["role"] = "system"
    if message.role == "assistant":
        fields.setdefault("content", "")
    if not message.tool_calls:
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", ()):
        # Templates expect an object, and would quote the text a second time.
        if isinstance(arguments := call["function"]["arguments"], str):
            if is_too_deep(arguments.encode()):
                raise ApiError(f"arguments are nested more than {MAX_NESTING} deep", "messages")
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                call["function"]["arguments"] = msgspec.json.decode(arguments or "{}")
    return dict(with_plain_content(fields))


def _spelt_out(message: dict[str, Any]) -> dict[str, Any]:
    """A call or its result as ordinary text."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = [
        f"{OPEN_TAG}{_dumps(call['function'])}{CLOSE_TAG}" for call in message.pop("tool_calls", ())
    ]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _introduced(tools: Sequence[Any], messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    lines = [_TOOLS_INTRO, *(_dumps(tool["function"]) for tool in tools), _TOOLS_USE]
    if messages[0]["role"] == "system":
        lines, messages = [messages[0]["content"], "", *lines], messages[1:]
    return [{"role": "system", "content": "\n".join(lines)}, *messages]


def _knows_tools(source: str) -> bool:
    return bool(re.search(r"{[{%][^}]*\btools\b", source))


class Conversations:
    """A template that knows nothing of tools gets them as text, in the <tool_call> convention."""

    def __init__(self, template: ChatTemplate, replacement: str | None) -> None:
        self._template, self._replacement = template, replacement

    def asks_for_tagged_calls(self) -> bool:
        source = self._source(with_tools=True)
        # Some templates put XML between the same tags.
        return not _knows_tools(source) or (OPEN_TAG in source and "<function=" not in source)

    def render(self, request: ChatRequest | TokenizeRequest) -> str:
        source, extra = self._source(bool(request.tools)), request.chat_template_kwargs or {}
        if taken := _OWN_VALUES.intersection(extra):
            raise ApiError(f"give {min(taken)} as a field of the request", "chat_template_kwargs")
        messages = [_plain(message, source) for message in request.messages or ()]
        tools = msgspec.to_builtins(request.tools) or None
        if not _knows_tools(source):
            messages = list(map(_spelt_out, messages))
            messages = _introduced(tools, messages) if tools else messages
        values = {**extra, "tools": tools, "add_generation_prompt": request.add_generation_prompt}
        return self._template.render(messages, source, values)

    def _source(self, with_tools: bool) -> str:
        if source := self._replacement or self._template.source(with_tools):
            return source
        raise ApiError(
            "the model has no chat template; use /v1/completions, or start the server with"
            " --chat-template"
        )
