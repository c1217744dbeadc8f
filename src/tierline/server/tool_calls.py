"""Finds tool calls in an output as it arrives. The result does not depend on how it is cut up."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import msgspec

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
_STRING_OR_CLOSE = re.compile(rf'"(?:\\.|[^"\\\n])*+("?)|{CLOSE_TAG}')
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

    def __init__(self, names: Collection[str], single: bool = False) -> None:
        """If `single`, the output ends with its first call."""
        self._names, self._single, self._ended = names, single, False
        self._held = ""
        self._after_call = False

    def read(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        rest, content, calls = self._held + text, "", []
        while not self._ended:
            rest = rest.lstrip() if self._after_call else rest
            before, opened, inside = rest.partition(OPEN_TAG)
            body, closed, after = _split_at_close(inside, last)
            if not (opened and (closed or last)):
                break
            call = self._call(body)
            self._after_call = call is not None
            if call:
                calls.append(call)
            content += before.rstrip() if call else before + opened + body + closed
            rest, self._ended = after, self._single and bool(calls)
        else:
            return content, calls
        # Whitespace next to a call is not content.
        ready = rest if last else (before if opened else _without_partial_tag(rest)).rstrip()
        self._held = rest[len(ready) :]
        self._after_call &= not ready
        return content + ready, calls

    def ends_with(self, text: str) -> bool:
        self.read(text, last=False)
        return self._ended

    def _call(self, body: str) -> CallPiece | None:
        call = _decoded(body)
        if not (isinstance(call, dict) and isinstance(name := call.get("name"), str)):
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
        if name not in self._names or not isinstance(arguments, dict):
            return None
        return CallPiece(name, json.dumps(arguments, ensure_ascii=False))


def _split_at_close(text: str, last: bool) -> tuple[str, str, str]:
    """As `partition`, but a tag within a JSON string is part of that."""
    start = 0
    while found := _STRING_OR_CLOSE.search(text, start):
        if found[0] == CLOSE_TAG:
            return text[: found.start()], CLOSE_TAG, text[found.end() :]
        if not (found[1] or last or "\n" in text[found.end() :]):
            break  # the string may yet be closed
        start = found.end() if found[1] else found.start() + 1
    return text, "", ""


def _without_partial_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and OPEN_TAG.startswith(text[start:]) else text
