"""Reads YAML within fixed limits, and remembers the line of each key."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tierline.errors import InputError, shown
from tierline.textfile import MAX_NESTING, read_text

MAX_CHARACTERS = 128 << 10
MAX_VALUES = 20_000  # with aliases expanded

_PLAIN_TAGS = {"null", "bool", "int", "float", "str", "timestamp", "seq", "map"}

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Document:
    name: str
    value: Any
    lines: dict[Keys, int]

    def place(self, keys: Keys) -> str:
        """The file and line of a key, or of the nearest key above it that has a line."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.name}:{self.lines[keys]}" if keys else self.name


def _too_deep(name: str, line: int) -> InputError:
    return InputError(f"{name}:{line}: nested more than {MAX_NESTING} levels deep")


def _check_depth(text: str, name: str) -> None:
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, events.CollectionStartEvent)
        depth -= isinstance(event, events.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise _too_deep(name, event.start_mark.line + 1)


def _walk(node: nodes.Node, keys: Keys, line: int, name: str) -> Iterator[tuple[Keys, int]]:
    if len(keys) > MAX_NESTING:  # reached through aliases
        raise _too_deep(name, line)
    if str(node.tag).removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
        raise InputError(f"{name}:{line}: the tag {shown(node.tag)} is not read; use a plain value")
    yield keys, line
    if isinstance(node, nodes.MappingNode):
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, nodes.ScalarNode):
                raise InputError(f"{name}:{line}: a key must be a plain name")
            yield from _walk(value, (*keys, key.value), line, name)
    elif isinstance(node, nodes.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk(item, (*keys, str(index)), item.start_mark.line + 1, name)


def _parse(text: str, name: str) -> Document:
    _check_depth(text, name)
    yaml = YAML(typ="safe", pure=True)
    # A closing `---` leaves an empty document behind.
    roots = [root for root in yaml.compose_all(text) if not root.tag.endswith(":null")]
    if len(roots) > 1:
        raise InputError(f"{name}:{roots[1].start_mark.line + 1}: a second document; keep only one")
    if not roots:
        return Document(name, None, {})
    lines = {}
    for count, (keys, line) in enumerate(_walk(roots[0], (), 1, name)):
        if count == MAX_VALUES:
            raise InputError(f"{name}:{line}: over the limit of {MAX_VALUES:,} values")
        lines[keys] = line
    return Document(name, yaml.constructor.construct_document(roots[0]), lines)


def parse_yaml(text: str, name: str) -> Document:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parse(text, name)
    except InputError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem or error.context)[:200]
        if "'\\t'" in problem:
            problem = "a tab; YAML is indented with spaces"
        raise InputError(f"{name}:{mark.line + 1}: not valid YAML: {problem}") from None
    # The parser lets Python's own errors through for tagged values, dates and versions.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        problem = str(error).partition("\n")[0][:200]
        raise InputError(f"{name}: not valid YAML: {problem}") from None


def read_yaml_mapping(path: Path) -> Document:
    """An empty file counts as an empty mapping."""
    # Text pasted from a web page is often indented with no-break spaces.
    document = parse_yaml(read_text(path, MAX_CHARACTERS).replace("\xa0", " "), str(path))
    if document.value is None:
        return Document(document.name, {}, {})
    if not isinstance(document.value, dict):
        raise InputError(f"{path}:1: the top level must be a mapping of `name: value` lines")
    return document
