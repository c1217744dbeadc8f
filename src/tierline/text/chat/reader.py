"""Turns a reply into events as it arrives: reasoning, text and tool calls.

The events do not depend on how the reply is cut up, and the time is linear in its length. What
only looks like the start of a call stays text.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tierline.text.chat.conversation import CallPiece, Event, Reasoning, Text
from tierline.text.chat.formats import CallFormat, ReasoningFormat, items_of, parts_of
from tierline.text.chat.scanner import MismatchError, Parse, Scanner
from tierline.text.chat.values import decoded, json_text, read_pairs
from tierline.textfile import nests_too_deeply

_CALL_KEYS = {"type", "name", "arguments", "parameters"}
_NAME = re.compile(r"[\w.-]*")


@dataclass(frozen=True)
class ReplyFormat:
    """What one reply may hold."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    calls: tuple[CallFormat, ...] = ()
    # The functions that may be called, each with the schema of its parameters.
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    single: bool = False  # the reply ends with its first call
    forced: bool = False  # a grammar allows only calls, so their pieces can be passed on at once


class _Trimmed:
    """Passes text on, but holds white space back until more text follows it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit, self._spaces = emit, list[str]()
        self.is_empty, self._drops_spaces = True, False

    def add(self, text: str) -> None:
        text = text.lstrip() if self._drops_spaces else text
        if words := text.rstrip():
            self._emit("".join([*self._spaces, words]))
            self._spaces, self._drops_spaces, self.is_empty = [], False, False
        self._spaces.append(text[len(words) :])

    def trim(self) -> None:
        """Drops the white space on both sides of this place, but keeps texts apart."""
        self._spaces, self._drops_spaces = [] if self.is_empty else ["\n"], True

    def flush(self) -> None:
        if not self._drops_spaces and (spaces := "".join(self._spaces)):
            self._emit(spaces)
            self._spaces = []


class ReplyReader:
    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._scanner = form, Scanner()
        self._events: list[Event] = []
        self._text = _Trimmed(lambda text: self._events.append(Text(text)))
        self._has_called = self._has_reasoned = False
        self._read_to = 0  # the end of the last call, or of the markers after it
        self._parse = self._reply()

    def read(self, text: str, last: bool) -> list[Event]:
        """Takes the next piece of the reply."""
        if not (self._form.reasoning or self._form.calls):
            return [Text(text)] if text else []
        self._scanner.feed(text, last)
        next(self._parse, None)
        events, self._events = self._events, []
        return events

    def ends_with(self, text: str) -> bool:
        """Takes the next piece, and says whether the reply's single call is complete."""
        self.read(text, last=False)
        return self._is_over

    @property
    def _is_over(self) -> bool:
        return self._form.single and self._has_called

    @property
    def _dropped(self) -> tuple[str, ...]:
        """A format's markers can be ordinary text in a reply that has no reasoning."""
        form = self._form.reasoning
        if form is None or not (form.answer or self._has_reasoned):
            return ()
        return tuple(filter(None, (form.after, form.answer, *form.dropped)))

    def _reply(self) -> Parse[None]:
        scanner, reasoning = self._scanner, self._form.reasoning
        opening = (reasoning.opening,) if reasoning else ()
        triggers = tuple(form.trigger for form in self._form.calls)
        anywhere = tuple(form.trigger for form in self._form.calls if not form.is_bare)
        anywhere += opening if reasoning and reasoning.recurs else ()
        if self._form.starts_in_reasoning:
            yield from self._reasoning()
        while not self._is_over:
            marker = ""
            if self._text.is_empty and not self._has_called:
                self._text.add((yield from scanner.skip_spaces()))
                marker = yield from scanner.take(*opening, *triggers, *self._dropped)
            marker = marker or (yield from scanner.until(anywhere + self._dropped, self._add_text))
            if not marker:
                self._text.flush()
                return
            if marker in opening:
                yield from self._reasoning()
            elif marker in triggers:
                yield from self._calls(marker)
            elif self._text.is_empty:
                self._text.trim()

    def _add_text(self, text: str) -> None:
        self._text.add(text)
        if not self._form.calls:
            self._text.flush()

    def _reasoning(self) -> Parse[None]:
        form = self._form.reasoning
        assert form
        thought = _Trimmed(lambda text: self._events.append(Reasoning(text)))
        thought.trim()
        markers = (form.closing, *((form.opening, *self._dropped) if form.recurs else ()))
        while (yield from self._scanner.until(markers, thought.add)) not in (form.closing, ""):
            pass
        self._has_reasoned = True
        self._text.trim()

    def _calls(self, trigger: str) -> Parse[None]:
        """Reading goes on from as far as any variant got, so nothing is tried again and again."""
        scanner = self._scanner
        start = self._read_to = scanner.position - len(trigger)
        furthest = scanner.position
        for form in self._form.calls:
            if form.trigger == trigger and self._read_to == start:
                scanner.seek(start)
                with contextlib.suppress(MismatchError):
                    yield from self._section(form)
                furthest = max(furthest, scanner.position)
        scanner.seek(furthest)
        if not (self._form.forced or self._is_over):
            self._text.add(scanner.since(self._read_to))

    def _section(self, form: CallFormat) -> Parse[None]:
        scanner = self._scanner
        yield from scanner.expect(form.before)
        while True:
            yield from self._call(form)
            self._text.trim()
            self._has_called, self._read_to = True, scanner.position
            if self._is_over or not (form.before or form.is_bare):
                return
            if form.after:
                with contextlib.suppress(MismatchError):
                    yield from scanner.expect(form.after, may_end=True)
                    self._read_to = scanner.position
                    return
                scanner.seek(self._read_to)
            yield from scanner.expect(form.between)

    def _call(self, form: CallFormat) -> Parse[None]:
        scanner, name = self._scanner, ""
        streams = self._form.forced and not form.pairs
        items = list(form.spelling() if streams else items_of(form.call))
        arguments: Any = None
        while items:
            item = items.pop(0)
            if item.startswith("$"):
                yield from scanner.skip_spaces()
            if item == "$name":
                name = self._known((yield from scanner.run(_NAME)))
            elif item == "$id":
                yield from scanner.run(_NAME)
            elif item == "$skip":
                yield from scanner.text_before(items.pop(0))
            elif item == "$object":
                name, arguments = self._unpacked(decoded((yield from json_text(scanner))), form)
            elif item != "$arguments":
                yield from scanner.expect(item, may_end=arguments is not None)
            elif form.pairs:
                closing, *rest = parts_of(items.pop(0))
                parameters = self._form.functions[name]
                arguments = yield from read_pairs(scanner, form.pairs, parameters, closing)
                items[:0] = rest
            elif streams:
                arguments = yield from self._stream_arguments(name)
            else:
                arguments = decoded((yield from json_text(scanner)))
        if not streams:
            if not isinstance(arguments, dict) or nests_too_deeply(arguments):
                raise MismatchError
            self._events.append(CallPiece(name, json.dumps(arguments, ensure_ascii=False)))

    def _stream_arguments(self, name: str) -> Parse[str]:
        scanner, start = self._scanner, self._scanner.position
        sent, unsent_name = start, [name]

        def send() -> None:
            nonlocal sent
            if (text := scanner.since(sent)) or unsent_name:
                self._events.append(CallPiece(unsent_name.pop() if unsent_name else None, text))
            sent = scanner.position

        try:
            for _ in json_text(scanner):
                send()
                yield
        finally:
            send()
        return scanner.since(start)

    def _known(self, name: object) -> str:
        if not (isinstance(name, str) and name in self._form.functions):
            raise MismatchError
        return name

    def _unpacked(self, call: Any, form: CallFormat) -> tuple[str, Any]:
        # With no marker before it, an object that has other keys is more likely an answer.
        if not isinstance(call, dict) or (form.is_bare and call.keys() - _CALL_KEYS):
            raise MismatchError
        arguments = call.get("arguments", call.get("parameters", {}))
        name = self._known(call.get("name"))
        return name, decoded(arguments) if isinstance(arguments, str) else arguments
