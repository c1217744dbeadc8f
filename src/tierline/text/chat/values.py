"""Reads a call's arguments as they arrive: as JSON, or one by one in a family's own syntax."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tierline.text.chat.formats import Pairs, parts_of
from tierline.text.chat.parameters import TYPE_NAMES, Parameter, parameter_named
from tierline.text.chat.scanner import MismatchError, Parse, Scanner
from tierline.textfile import MAX_NESTING

_BETWEEN_BRACKETS = re.compile(r"[\s\w,:.+-]*")
_IN_JSON_STRING = re.compile(r'[^"\\\n]*')
_IN_PYTHON_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPE_OR_QUOTE = re.compile(r'\\(x[0-9a-fA-F]{2}|.)|"', re.DOTALL)
_WORD = re.compile(r"""[^\s:=,(){}<>\[\]"']*""")
_BARE_KEY = re.compile(r"[^<>\n]*")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_CLOSING = {"[": "]", "(": ")", "{": "}"}


def key_pattern(pairs: Pairs) -> re.Pattern[str]:
    return _BARE_KEY if pairs.strings == "bare" else _WORD


def decoded(text: str) -> Any:
    try:
        return _PYTHON_WORDS[text] if text in _PYTHON_WORDS else msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise MismatchError from None


def _string(scanner: Scanner, quote: str, inside: re.Pattern[str]) -> Parse[str]:
    """From after the opening quote. Returns what is between the quotes."""
    start = scanner.position
    while True:
        yield from scanner.run(inside)
        if not (mark := (yield from scanner.take(quote, "\\"))):
            raise MismatchError
        if mark == quote:
            return scanner.since(start)[:-1]
        yield from scanner.take_character()


def json_text(scanner: Scanner) -> Parse[str]:
    """An object, array or string. It only finds the end, and leaves the rest to a decoder."""
    start, depth = scanner.position, 0
    while mark := (yield from scanner.take(*('"{[]}' if depth else '"{['))):
        if mark == '"':
            yield from _string(scanner, mark, _IN_JSON_STRING)
        else:
            depth += 1 if mark in "{[" else -1
        if not depth:
            return scanner.since(start)
        yield from scanner.run(_BETWEEN_BRACKETS)
    raise MismatchError


def _as_json_escape(found: re.Match[str]) -> str:
    if (escaped := found[1]) is None:
        return r"\""
    if len(escaped) > 1:
        return rf"\u00{escaped[1:]}"
    return "'" if escaped == "'" else found[0] if escaped in '"\\/bfnrtu' else f"\\{found[0]}"


def _unescaped(inside: str) -> str:
    """Python's escapes or JSON's, and line breaks as they are."""
    try:
        text: str = json.loads(f'"{_ESCAPE_OR_QUOTE.sub(_as_json_escape, inside)}"', strict=False)
        return text.encode().decode()  # refuses half of a surrogate pair
    except ValueError:
        raise MismatchError from None


def _literal(scanner: Scanner, fence: str, levels: int, is_key: bool = False) -> Parse[Any]:
    """A value as Python, JSON or Gemma writes it."""
    yield from scanner.skip_spaces()
    mark = yield from scanner.take(fence, '"', "'", *(() if is_key or not levels else _CLOSING))
    if not mark:
        word = yield from scanner.run(_WORD)
        return word if is_key else decoded(word)
    if mark == fence:
        return (yield from scanner.text_before(fence))
    if mark not in _CLOSING:
        return _unescaped((yield from _string(scanner, mark, _IN_PYTHON_STRING[mark])))
    keys, values = list[str](), list[Any]()
    while (yield from _has_more(scanner, _CLOSING[mark], "," if values else "")):
        if mark == "{":
            keys.append((yield from _literal(scanner, fence, 0, is_key=True)))
            yield from scanner.expect(":")
        values.append((yield from _literal(scanner, fence, levels - 1)))
    return dict(zip(keys, values, strict=True)) if mark == "{" else values


def _has_more(scanner: Scanner, closing: str, separator: str) -> Parse[bool]:
    """Takes the closing, or else the separator. The closing may follow a last separator."""
    for literal in separator, "":
        yield from scanner.skip_spaces()
        if (yield from scanner.take(closing)):
            return False
        yield from scanner.expect(literal)
    return True


def _typed(text: str, parameter: Parameter) -> Any:
    """A bare value is a string, unless its schema and its spelling both say otherwise."""
    try:
        value = decoded(text.strip())
    except MismatchError:
        return text
    fits = TYPE_NAMES[type(value)] in parameter.types or "string" not in parameter.types
    return value if fits and not (parameter.is_text and value is not None) else text


def _bare(scanner: Scanner, pairs: Pairs, parameter: Parameter) -> Parse[Any]:
    [closing], start = parts_of(pairs.after_value), scanner.position
    if not parameter.is_text:
        with contextlib.suppress(MismatchError):  # a string within JSON may hold the closing
            yield from scanner.skip_spaces()
            value = decoded((yield from json_text(scanner)))
            yield from scanner.expect(closing)
            if isinstance(value, str) or "string" not in parameter.types:
                return value
        scanner.seek(start)
    text = yield from scanner.text_before(closing)
    if pairs.after_key.endswith("\n"):
        text = text.removeprefix("\n").removesuffix("\n")
    return _typed(text, parameter)


def read_pairs(
    scanner: Scanner, pairs: Pairs, parameters: Mapping[str, Any], closing: str
) -> Parse[dict[str, Any]]:
    """Takes the closing too."""
    arguments: dict[str, Any] = {}
    while (yield from _has_more(scanner, closing, pairs.between if arguments else "")):
        yield from scanner.expect(pairs.before_key)
        if not (key := (yield from scanner.run(key_pattern(pairs))).strip()):
            raise MismatchError
        yield from scanner.expect(pairs.after_key)
        if pairs.strings == "bare":
            arguments[key] = yield from _bare(scanner, pairs, parameter_named(key, parameters))
        else:
            arguments[key] = yield from _literal(scanner, pairs.fence, MAX_NESTING)
    return arguments
