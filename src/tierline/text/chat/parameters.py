"""What a function's JSON schema says about arguments that are written one by one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tierline.text.grammar.json_schema import NOTES, target_of

TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MOST_ALTERNATIVES = 64


class Parameter(NamedTuple):
    types: frozenset[str]  # empty if the schema does not say
    # A string that a grammar can hold without JSON's quotes: any at all, or one of `listed`.
    is_text: bool = False
    listed: tuple[str, ...] = ()


def resolved(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """Its keywords other than notes, past a reference if it is just that."""
    if isinstance(schema, dict) and schema.keys() - NOTES - {"$defs", "definitions"} == {"$ref"}:
        schema = target_of(schema["$ref"], root)
    if not isinstance(schema, dict):
        return {}
    return {key: value for key, value in schema.items() if key not in NOTES}


def _types(schema: Mapping[str, Any]) -> set[str]:
    stated = schema.get("type")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if stated is None and isinstance(values, list):
        return {TYPE_NAMES.get(type(value), "") for value in values}
    names = set(map(str, stated if isinstance(stated, list) else filter(None, [stated])))
    return names | {"integer"} if "number" in names else names


def parameter_of(schema: Any, root: Mapping[str, Any]) -> Parameter:
    own = resolved(schema, root)
    options = own.get("anyOf", own.get("oneOf"))
    is_union = isinstance(options, list) and len(options) <= _MOST_ALTERNATIVES
    each = [resolved(one, root) for one in options] if options and is_union else [own]
    types = frozenset[str]().union(*map(_types, each))
    texts = [one for one in each if one != {"type": "null"}]
    if types - {"null"} != {"string"} or len(texts) != 1 or (is_union and len(own) > 1):
        return Parameter(types)
    if texts[0].keys() == {"type"}:
        return Parameter(types, is_text=True)
    listed = texts[0].get("enum")
    is_listed = texts[0].keys() <= {"type", "enum"} and isinstance(listed, list) and listed
    # Markers and line breaks in a value would be read as part of the format.
    if is_listed and all(isinstance(v, str) and not set(v) & set("<\n") for v in listed or ()):
        return Parameter(types, True, tuple(listed or ()))
    return Parameter(types)


def parameter_named(name: str, parameters: Mapping[str, Any]) -> Parameter:
    properties = resolved(parameters, parameters).get("properties")
    return parameter_of(properties.get(name) if isinstance(properties, dict) else None, parameters)
