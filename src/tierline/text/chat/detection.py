"""Chooses a model's formats: by name, from its response template, or from its chat template."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from tierline.text.chat.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    CallFormat,
    Pairs,
    ReasoningFormat,
)

F = TypeVar("F", CallFormat, ReasoningFormat)

DETECTED = "auto", "hf"
_CALL_ALIASES = {
    "granite4": "hermes",
    "qwen3": "hermes",
    "qwen3_xml": "qwen3_coder",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
}


def _shows(text: str, form: CallFormat | ReasoningFormat) -> bool:
    """The pieces of a sign around `.*` may come in any order."""
    return bool(form.sign) and all(re.search(piece, text) for piece in form.sign.split(".*"))


def _shown_first(variants: tuple[F, ...], text: str) -> tuple[F, ...]:
    return tuple(sorted(variants, key=lambda form: not _shows(text, form)))


def _by_signs(table: Mapping[str, tuple[F, ...]], text: str) -> tuple[F, ...]:
    found = (forms for forms in table.values() if any(_shows(text, form) for form in forms))
    return _shown_first(next(found, ()), text)


def _field(response_template: Any, *names: str) -> dict[str, Any]:
    fields = response_template.get("fields") if isinstance(response_template, dict) else None
    found = (fields.get(name) for name in names) if isinstance(fields, dict) else ()
    return next((field for field in found if isinstance(field, dict)), {})


def _marker(field: Mapping[str, Any], key: str) -> str:
    """Empty if the field has a pattern in its place. Of several, the first is the usual one."""
    marker = given[0] if isinstance(given := field.get(key), list) and given else given
    return marker.strip() if isinstance(marker, str) and "$" not in marker else ""


def _as_text(field: Mapping[str, Any]) -> str:
    """In which the markers of its patterns can be found too."""
    return json.dumps(field, ensure_ascii=False).replace("\\", "")


def _declared_calls(field: Mapping[str, Any]) -> tuple[CallFormat, ...]:
    opening, closing = _marker(field, "open"), _marker(field, "close")
    if opening and field.get("content") == "python-call-list":
        pairs = Pairs("", "=", between=", ", strings="python")
        return (CallFormat("$name($arguments)", f"{opening}[", ", ", f"]{closing}", pairs),)
    if opening and field.get("content") == "json":
        one = CallFormat(f"{opening}$object{closing}")
        listed = CallFormat("$object", f"{opening}[", ", ", f"]{closing}")
        return (listed, one) if field.get("transform_each") else (one, listed)
    return ()


def call_formats(parser: str, source: str, response_template: Any) -> tuple[CallFormat, ...]:
    """The variants that the model may write, the usual one first. Empty if none is known."""
    if parser not in DETECTED:
        return _shown_first(CALL_FORMATS[_CALL_ALIASES.get(parser, parser)], source)
    field = _field(response_template, "tool_calls")
    if known := _by_signs(CALL_FORMATS, _as_text(field)):
        # The chat template tells a family's variants apart, and XML from JSON in the same tags.
        in_source = _by_signs(CALL_FORMATS, source)
        return in_source if in_source and in_source[0].trigger == known[0].trigger else known
    return _declared_calls(field) or _by_signs(CALL_FORMATS, source)


def reasoning_format(parser: str, source: str, response_template: Any) -> ReasoningFormat | None:
    if parser == "none":
        return None
    if parser not in DETECTED:  # all names that the table lacks stand for <think> tags
        return _shown_first(REASONING_FORMATS.get(parser, REASONING_FORMATS["qwen3"]), source)[0]
    field = _field(response_template, "reasoning_content", "thinking")
    if known := _by_signs(REASONING_FORMATS, _as_text(field)):
        return known[0]
    if (opening := _marker(field, "open")) and (closing := _marker(field, "close")):
        return ReasoningFormat(opening, closing)
    return next(iter(_by_signs(REASONING_FORMATS, source)), None)
