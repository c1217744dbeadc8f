"""Rewrites a JSON schema into one that llguidance enforces exactly."""

from typing import Any

from tierline.errors import InputError

_EXACT = 1 << 53  # llguidance holds numbers as doubles
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_LITERALS, _NOTES = {"const", "enum"}, {"default", "examples"}


def _check_exact(value: Any) -> None:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_exact(inner)
    elif isinstance(value, int) and abs(value) > _EXACT:
        raise InputError("a schema's number is over 2^53, and would be rounded; make it a string")


def _keyword(key: str, value: Any) -> Any:
    if key in _BY_NAME and isinstance(value, dict):
        return {name: enforceable(inner) for name, inner in value.items()}
    if key in _BOUNDS and isinstance(value, int | float) and value * _BOUNDS[key] > _EXACT:
        return _EXACT * _BOUNDS[key]  # what fits a narrower range fits the given one
    if key in _LITERALS or key in _BOUNDS:
        _check_exact(value)
    return value if key in _LITERALS or key in _NOTES else enforceable(value)


def enforceable(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    asked = (item for item in schema.items() if item != ("uniqueItems", False))
    return {key: _keyword(key, value) for key, value in asked}
