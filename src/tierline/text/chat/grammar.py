"""The grammar of a reply, in llguidance's Lark syntax: free reasoning, then calls or an answer."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.errors import InputError, shown
from tierline.text.chat.formats import CallFormat, Pairs, ReasoningFormat, parts_of
from tierline.text.chat.parameters import Parameter, parameter_of, resolved
from tierline.text.chat.reader import ReplyFormat
from tierline.text.chat.values import key_pattern
from tierline.text.grammar.json_schema import target_of
from tierline.text.grammar.matcher import Source
from tierline.text.grammar.rules import NOTHING, Rules

_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
# The keywords that still hold if only the listed properties are written.
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_OBJECT_KEYWORDS |= {"$defs", "definitions", "$schema"}


class _Calls:
    def __init__(self, rules: Rules, form: ReplyFormat, strict: Collection[str]) -> None:
        self._rules, self._form = rules, form.calls[0]
        self._several = self._form.several and not form.single
        self._arguments = {
            name: self._for_arguments(name, (schema or _NO_ARGUMENTS) if name in strict else None)
            for name, schema in form.functions.items()
        }

    def alone(self) -> str:
        return self._section(self._rules.literal(self._form.before), self._call())

    def among_text(self) -> str:
        """Text is free until the trigger, which leads into a call."""
        rules, form = self._rules, self._form
        if form.before:
            rest = self._section(
                rules.literal(form.before.removeprefix(form.trigger)), self._call()
            )
        else:
            rest = self._call(without=form.trigger)
        return f"({rules.until(form.trigger)} {rest})* {rules.text()}"

    def _section(self, before: str, call: str) -> str:
        literal, form = self._rules.literal, self._form
        more = f"({literal(form.between)} {call})*" if self._several else ""
        return f"{before} {call} {more} {literal(form.after)}"

    def _call(self, without: str = "") -> str:
        rules, each = self._rules, []
        for name, arguments in self._arguments.items():
            slots = {"$arguments": arguments, "$id": "/[a-zA-Z0-9]{9}/"}
            spelt = "".join(self._form.spelling()).replace("$name", name).removeprefix(without)
            items = re.split(r"(\$arguments|\$id)", spelt)
            each.append(" ".join(slots.get(item) or rules.literal(item) for item in items))
        return rules.add(" | ".join(each))

    def _for_arguments(self, name: str, schema: Mapping[str, Any] | None) -> str:
        if self._form.pairs:
            return _OneByOne(self._rules, self._form.pairs).arguments(name, schema)
        return self._rules.json({"type": "object", **(schema or {})})


class _OneByOne:
    """A string is written in the family's own way where that can be enforced. The rest is JSON."""

    def __init__(self, rules: Rules, pairs: Pairs) -> None:
        self._rules, self._pairs = rules, pairs
        self._between = rules.literal(pairs.between)

    def arguments(self, function: str, parameters: Mapping[str, Any] | None) -> str:
        schema = resolved(parameters, parameters) if parameters else {}
        if unknown := schema.keys() - _OBJECT_KEYWORDS:
            raise InputError(
                f"this model writes arguments one by one, so the parameters of {function} cannot"
                f" have {shown(min(unknown))} at their top level; move it into a property"
            )
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise InputError(f"{function} needs an object as properties, and a list as required")
        if not (properties or required) and schema.get("additionalProperties", True) is True:
            return self._any_arguments()
        unlisted = dict.fromkeys(map(str, required), schema.get("additionalProperties", True))
        pairs = []
        for key, own in (properties | unlisted | properties).items():
            own = {"allOf": [own]} if not isinstance(own, dict) else own
            held = _on_its_own(own, parameters or {})
            value = self._value(parameter_of(own, parameters or {}), held)
            pairs.append((self._pair(key, value), key in required))
        return self._in_order(pairs)

    def _any_arguments(self) -> str:
        rules, pairs = self._rules, self._pairs
        key = f"{rules.literal(pairs.before_key)} /[\\w.-]+/ {rules.literal(pairs.after_key)}"
        value = self._value(Parameter(frozenset(), is_text=True), {})
        if pairs.strings == "fenced":
            value += f" | {rules.json({})}"
        pair = rules.add(f"{key} ({value})")
        return rules.add(f"({pair} ({self._between} {pair})*)?")

    def _in_order(self, pairs: Sequence[tuple[str, bool]]) -> str:
        """From the last to the first: the rest with no pair before it, and the rest after one."""
        first = later = NOTHING
        for pair, is_required in reversed(pairs):
            first = self._rules.add(f"{pair} {later}" + ("" if is_required else f" | {first}"))
            later = self._rules.add(f"({self._between} {pair}){'' if is_required else '?'} {later}")
        return first

    def _pair(self, key: str, value: str) -> str:
        pairs = self._pairs
        if not (key_pattern(pairs).fullmatch(key) and key and key == key.strip()):
            raise InputError(f"this model's format cannot hold a parameter named {shown(key)}")
        return self._rules.add(
            f"{self._rules.literal(pairs.before_key + key + pairs.after_key)} ({value})"
        )

    def _value(self, parameter: Parameter, schema: Mapping[str, Any]) -> str:
        rules, pairs, fence = self._rules, self._pairs, self._pairs.fence
        if not parameter.is_text or pairs.strings == "python":
            return f"{rules.json(schema)} {rules.literal(pairs.after_value)}"
        words = [f"{fence}{value}{fence}" for value in parameter.listed]
        words += ["null"] if "null" in parameter.types else []
        options = [rules.literal(word + pairs.after_value) for word in words]
        if parameter.listed:
            return " | ".join(options)
        if fence:
            return " | ".join([*options, f"{rules.literal(fence)} {rules.until(fence)}"])
        [closing] = parts_of(pairs.after_value)
        return f"{rules.until(closing)} {rules.literal(pairs.after_value.partition(closing)[2])}"


def _on_its_own(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part of a document, with the other parts that it refers to as its definitions."""
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}

    def renamed(found: re.Match[str]) -> str:
        return f'"$ref": "#/$defs/{names.setdefault(json.loads(found[1]), str(len(names)))}"'

    def moved(part: Any) -> Any:
        return json.loads(_REFERENCE.sub(renamed, json.dumps(part)))

    own: dict[str, Any] = moved(schema)
    while missing := [(path, name) for path, name in names.items() if name not in definitions]:
        for path, name in missing:
            if (target := root if path == "#" else target_of(path, root)) is None:
                raise InputError(f"a schema has no {shown(path)}")
            definitions[name] = moved(target)
    return own | {"$defs": definitions} if definitions else own


def _after_reasoning(rules: Rules, form: ReasoningFormat, is_open: bool, body: str) -> str:
    thought = f"{rules.until(form.closing)} {rules.literal(form.after)}"
    thought += "" if form.after else r" /[ \n]{1,2}/?"
    return f"{thought} {body}" if is_open else f"({rules.eager(form.opening)} {thought})? {body}"


def _has_markers_alike(form: CallFormat) -> bool:
    """llguidance would force their common start in pieces, where the model knows whole markers."""
    return form.call[:2] == form.after[:2] and not form.between


def reply_grammar(
    form: ReplyFormat,
    strict: Collection[str],
    answer: StructuredOutputsParams | None,
    may_reason: bool,
    special_tokens: Mapping[str, int],
) -> Source:
    """`strict` are the functions whose arguments have to fit their schemas."""
    rules, reasoning = Rules(special_tokens), form.reasoning
    calls = _Calls(rules, form, strict) if form.calls else None
    lead = rules.literal(reasoning.answer if reasoning and may_reason else "")
    if answer or calls is None:
        body = f"{lead} {rules.answer(answer) if answer else rules.text()}"
        body += f" | {calls.alone()}" if calls else ""
    elif form.forced:
        body = calls.alone()
    elif reasoning and reasoning.answer:
        body = f"{lead} {rules.text()} | {calls.alone()}"
    elif form.calls[0].is_bare:
        body = rf"/[^\s\{form.calls[0].trigger}](?s:.*)/ | {calls.alone()}"
    else:
        body = calls.among_text()
    if reasoning and may_reason:
        body = _after_reasoning(rules, reasoning, form.starts_in_reasoning, f"({body})")
    return rules.source(body, any_spelling=any(map(_has_markers_alike, form.calls)))
