"""Writes calls as a model would, for a template that cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tierline.errors import InputError
from tierline.text.chat.conversation import function_of
from tierline.text.chat.formats import FALLBACK, CallFormat, Pairs


def dumps(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools, calls and documents have to be JSON: {error}") from None


def _value(value: Any, pairs: Pairs) -> str:
    if pairs.strings == "python":
        return repr(value) if isinstance(value, bool | None) else dumps(value)
    return f"{pairs.fence}{value}{pairs.fence}" if isinstance(value, str) else dumps(value)


def _arguments(arguments: Mapping[str, Any], pairs: Pairs | None) -> str:
    if pairs is None:
        return dumps(arguments)
    return pairs.between.join(
        f"{pairs.before_key}{key}{pairs.after_key}{_value(value, pairs)}{pairs.after_value}"
        for key, value in arguments.items()
    )


def written(calls: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """Each call's arguments are an object."""
    each = []
    for call in calls:
        function = function_of(call)
        slots = {
            "$name": str(function.get("name")),
            "$arguments": _arguments(function["arguments"], form.pairs),
            "$id": str(call.get("id", "")),
            "$skip": "",
        }
        each.append("".join(slots.get(item, item) for item in form.spelling()))
    return f"{form.before}{form.between.join(each)}{form.after}" if each else ""


def instruction(form: CallFormat) -> str:
    if form is FALLBACK:
        return (
            'To call one, write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>, with'
            " the arguments as a JSON object. Its result comes back between <tool_response> tags."
        )
    example = {"id": "123456789", "name": "function_name", "arguments": {"parameter": "value"}}
    return f"To call a function, reply in this form:\n{written([example], form)}"
