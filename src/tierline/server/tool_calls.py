"""Finds tool calls in an output as it arrives. The result does not depend on how it is cut up."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import msgspec

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments": ')


class CallPiece(NamedTuple):
    name: str | None  # None continues the previous call
    arguments: str


class CallReader(Protocol):
    def read(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """Takes the next piece of the output. Returns content and calls."""


def _decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


class CallLines:
    """For an output that a grammar holds to one call on each line."""

    def __init__(self) -> None:
        self._line = ""
        self._given = 0  # of the line

    def read(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        *whole, rest = (self._line + text).split("\n")
        pieces = []
        for line in whole:
            pieces += self._new(line[:-1])
            self._given = 0
        self._line = rest
        # The last brace may close the call, and not belong to its arguments.
        cut_short = last and _decoded(rest) is None
        return "", pieces + self._new(rest if cut_short else rest.removesuffix("}"))

    def _new(self, line: str) -> list[CallPiece]:
        given = self._given
        if not (head := _HEAD.match(line)) or len(line) <= given:
            return []
        self._given = len(line)
        return [CallPiece(None if given else head[1], line[given or head.end() :])]


class TaggedCalls:
    """For free text with calls between tags. Tags around anything else stay text."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._after_call = False

    def read(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        rest, content, calls = self._held + text, "", []
        while True:
            rest = rest.lstrip() if self._after_call else rest
            before, opened, inside = rest.partition(OPEN_TAG)
            body, closed, after = inside.partition(CLOSE_TAG)
            if not (opened and (closed or last)):
                break
            call = self._call(body)
            self._after_call = call is not None
            if call:
                calls.append(call)
            content += before.rstrip() if call else before + opened + body + closed
            rest = after
        # Whitespace next to a call is not content.
        ready = rest if last else (before if opened else _without_partial_tag(rest)).rstrip()
        self._held = rest[len(ready) :]
        self._after_call &= not ready
        return content + ready, calls

    def _call(self, body: str) -> CallPiece | None:
        call = _decoded(body)
        if not (isinstance(call, dict) and isinstance(name := call.get("name"), str)):
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
        if name not in self._names or not isinstance(arguments, dict):
            return None
        return CallPiece(name, json.dumps(arguments, ensure_ascii=False))


def _without_partial_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and OPEN_TAG.startswith(text[start:]) else text
