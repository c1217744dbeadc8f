"""Writes a grammar in llguidance's Lark syntax. Each method returns an expression to build on."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.text.grammar.matcher import Source

NOTHING = '""'
_TEXT = "/(?s:.*)/"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Rules:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """No string in a grammar matches a special token, so those are named by their ids."""
        self._special = special_tokens
        self._at_special = re.compile(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._schemas: dict[str, Any] = {}
        self._grammars: dict[str, str] = {}

    def add(self, expression: str, attribute: str = "") -> str:
        return self._names.setdefault((attribute, expression), f"rule_{len(self._names)}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._at_special.split(text))
        each = (f"<[{self._special[p]}]>" if p in self._special else _quoted(p) for p in parts)
        return " ".join(each) or NOTHING

    def text(self) -> str:
        return _TEXT

    def until(self, marker: str) -> str:
        """Any text, and then the marker."""
        if self._at_special.match(marker):
            return f"{_TEXT} {self.literal(marker)}"
        return self.add(f"{_TEXT} {_quoted(marker)}", "[lazy]")

    def eager(self, marker: str) -> str:
        """A marker that wins over free text which starts in the same way."""
        if self._at_special.search(marker):
            return self.literal(marker)
        return self.add(_quoted(marker), "[lazy]")

    def json(self, schema: Mapping[str, Any]) -> str:
        self._schemas[name := f"json_{len(self._schemas)}"] = schema
        return name

    def answer(self, wanted: StructuredOutputsParams) -> str:
        if wanted.grammar is not None:
            self._grammars[name := f"given_{len(self._grammars)}"] = wanted.grammar
            return f"@{name}"
        if wanted.regex is not None:
            return f"/{regex_to_lark(wanted.regex, '')}/" if wanted.regex else NOTHING
        if wanted.choice is not None:
            return f"({' | '.join(map(_quoted, wanted.choice))})"
        return self.json(wanted.json if isinstance(wanted.json, dict) else {"type": "object"})

    def source(self, start: str, any_spelling: bool = False) -> Source:
        """Without `any_spelling`, text that has to come next is forced in its usual tokens."""
        options = ['%llguidance {"no_forcing": true}'] if any_spelling else []
        named = (f"{name}{attribute}: {body}" for (attribute, body), name in self._names.items())
        return Source([*options, f"start: {start}", *named], self._schemas, self._grammars)


def answer_grammar(wanted: StructuredOutputsParams) -> Source:
    rules = Rules({})
    return rules.source(rules.answer(wanted))
