"""Rewrites a JSON schema into one that llguidance enforces exactly.

A rewrite may narrow a schema, since every output then still fits the original. It never widens one,
and what it cannot express is left for llguidance to refuse.
"""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tierline.errors import InputError

Schema = dict[str, Any]

_EXACT = 1 << 53  # llguidance holds numbers as doubles
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_LITERALS, _DATA = {"const", "enum"}, {"default", "examples"}
NOTES = {"title", "description", "$comment", "default", "examples"}
# Any other format is an annotation, as the specification says.
_FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
)  # fmt: skip
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
# What zod's emails and pydantic's decimals start with, and a plain pattern that asks the same.
_LOOKAHEADS = {
    r"(?!\.)": r"^[^.]",
    r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$",
    r"(?!^[-+.]*$)": r"[^-+.]",
}


def _check_exact(value: Any) -> None:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_exact(inner)
    elif isinstance(value, int) and abs(value) > _EXACT:
        raise InputError("a schema's number is over 2^53, and would be rounded; make it a string")


def _asks_nothing(key: str, value: Any) -> bool:
    if key == "format":
        return value not in _FORMATS
    # llguidance takes the last two for constraints, which it cannot apply to a recursive schema.
    return (key, value) == ("uniqueItems", False) or key in ("discriminator", "deprecated")


def _list_at(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _values_of(schema: Schema) -> list[Any]:
    """The values that it lists, if it does."""
    return [schema["const"]] if "const" in schema else _list_at(schema, "enum")


def _without_lookaheads(schema: Schema) -> Schema:
    pattern, others = schema.get("pattern"), []
    if not isinstance(pattern, str) or "|" in pattern or "allOf" in schema:
        return schema
    for lookahead, plain in _LOOKAHEADS.items():
        if pattern.startswith(f"^{lookahead}"):
            pattern = pattern.replace(lookahead, "", 1)
            others.append({"pattern": plain})
    return {**schema, "pattern": pattern, "allOf": others} if others else schema


def _pattern_for(names: Schema) -> str | None:
    if names == {"format": "uuid"}:
        return _UUID
    if names.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return str(names["pattern"]) if names.keys() == {"pattern"} else None


def target_of(reference: Any, root: Mapping[str, Any]) -> Any:
    """What a reference within the document points to, or None."""
    found: Any = root if str(reference).startswith("#/") else None
    for part in unquote(str(reference)).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


class _Rewriter:
    def __init__(self, root: Schema, tags_unions: bool) -> None:
        self._tags_unions, self._has_required_a_tag, self._has_untagged_union = (
            tags_unions,
            False,
            False,
        )
        self.definitions: Schema = {}  # new ones, for the root's $defs
        self._names: dict[tuple[str, tuple[str, ...]], str] = {}  # of those
        # An inner $id changes what the references below it point to.
        self._root = root if json.dumps(root).count('"$id"') == ("$id" in root) else {}

    def rewritten(self, schema: Any, tags: tuple[str, ...] = ()) -> Any:
        """`tags` are properties that become required, to tell a union's alternatives apart."""
        if isinstance(schema, list):
            return [self.rewritten(inner, tags) for inner in schema]
        if not isinstance(schema, dict):
            return schema
        schema = _without_lookaheads(self._without_property_names(self._without_not(schema)))
        may_tag = self._tags_unions and "oneOf" in schema and "anyOf" not in schema
        if may_tag and (tag := self._tag_of(schema)):
            schema = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
            tags = (*tags, tag)
        self._has_untagged_union |= sum(map(self._may_nest, _list_at(schema, "oneOf"))) > 1
        carrier = next((key for key in ("$ref", "anyOf", "oneOf") if key in schema), None)
        if tags and not carrier:
            required = dict.fromkeys([*map(str, _list_at(schema, "required")), *tags])
            self._has_required_a_tag |= any(t not in _list_at(schema, "required") for t in tags)
            schema = {**schema, "required": list(required)}
        return {
            key: self._keyword(key, value, tags if key == carrier else ())
            for key, value in schema.items()
            if not _asks_nothing(key, value)
        }

    @property
    def may_hide_an_overlap(self) -> bool:
        """An alternative of a oneOf that is narrowed can seem to share no value with another."""
        return self._has_required_a_tag and self._has_untagged_union

    def _may_nest(self, schema: Any) -> bool:
        kind = (self._essence(schema) or {}).get("type")
        return kind not in ("null", "boolean", "integer", "number", "string")

    def _keyword(self, key: str, value: Any, tags: tuple[str, ...]) -> Any:
        if key == "$ref" and tags:
            return self._tagged_copy(value, tags)
        if key in _BY_NAME and isinstance(value, dict):
            return {name: self.rewritten(inner) for name, inner in value.items()}
        if key in _BOUNDS and isinstance(value, int | float) and value * _BOUNDS[key] > _EXACT:
            return _EXACT * _BOUNDS[key]
        if key in _LITERALS or key in _BOUNDS:
            _check_exact(value)
        return value if key in _LITERALS or key in _DATA else self.rewritten(value, tags)

    def _essence(self, schema: Any) -> Schema | None:
        """The keywords that ask for something, past one reference. None if they are not known."""
        if isinstance(schema, dict) and schema.keys() - NOTES == {"$ref"}:
            schema = target_of(schema["$ref"], self._root)
        if not isinstance(schema, dict):
            return {} if schema is True else None
        return {k: v for k, v in schema.items() if not (k in NOTES or _asks_nothing(k, v))}

    def _without_not(self, schema: Schema) -> Schema:
        """zod writes "no value" as `not` anything, or as `not` a list of six types."""
        banned = self._essence(schema.get("not"))
        if banned is None or (banned and len(_list_at(banned, "type")) < 6):
            return schema
        return {key: value for key, value in schema.items() if key != "not"} | {"enum": []}

    def _without_property_names(self, schema: Schema) -> Schema:
        names = self._essence(schema.get("propertyNames"))
        if names is None or names.pop("type", "string") != "string":
            return schema
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        if not names:
            return rest
        known, other = rest.get("properties", {}), rest.get("additionalProperties", True)
        if "patternProperties" in rest or not isinstance(known, dict):
            return schema
        rest["additionalProperties"] = False
        if len(names) == 1 and (listed := _values_of(names)):
            properties = {name: known.get(name, other) for name in listed if isinstance(name, str)}
            return rest | {"properties": properties}
        if not known and (pattern := _pattern_for(names)):
            return rest | {"patternProperties": {pattern: other}}
        return schema

    def _tag_of(self, union: Schema) -> str | None:
        """A property whose value decides which alternative of a oneOf an object can be."""
        each = [self._tags(alternative) for alternative in _list_at(union, "oneOf")]
        for tag in each[0] if each else ():
            values = [tags.get(tag, set()) for tags in each]
            if all(values) and len(set().union(*values)) == sum(map(len, values)):
                return tag
        return None

    def _tags(self, schema: Any, depth: int = 8) -> dict[str, set[str | float]]:
        """The properties of an object that can have only listed values, with those."""
        if not (depth and (schema := self._essence(schema))) or "$ref" in schema:
            return {}
        if "anyOf" in schema or "oneOf" in schema:
            alternatives = _list_at(schema, "anyOf" if "anyOf" in schema else "oneOf")
            first, *others = [self._tags(inner, depth - 1) for inner in alternatives] or [{}]
            shared = (tag for tag in first if all(tag in tags for tags in others))
            return {tag: first[tag].union(*(tags[tag] for tags in others)) for tag in shared}
        properties = schema.get("properties")
        if schema.get("type") != "object" or not isinstance(properties, dict):
            return {}
        listed = {name: _values_of(self._essence(part) or {}) for name, part in properties.items()}
        return {
            name: set(values)
            for name, values in listed.items()
            if values and all(isinstance(value, str | int | float) for value in values)
        }

    def _tagged_copy(self, reference: str, tags: tuple[str, ...]) -> str:
        """A definition may have other uses or be recursive, so it is not changed or inlined."""
        if (reference, tags) not in self._names:
            name = self._names[reference, tags] = f"tierline-tagged-{len(self._names)}"
            self.definitions[name] = self.rewritten(target_of(reference, self._root), tags)
        return f"#/$defs/{self._names[reference, tags]}"


def enforceable(schema: Schema) -> Schema:
    rewriter = _Rewriter(schema, tags_unions=True)
    result: Schema = rewriter.rewritten(schema)
    if rewriter.may_hide_an_overlap:
        rewriter = _Rewriter(schema, tags_unions=False)
        result = rewriter.rewritten(schema)
    if rewriter.definitions and isinstance(known := result.get("$defs", {}), dict):
        result["$defs"] = known | rewriter.definitions
    return result
