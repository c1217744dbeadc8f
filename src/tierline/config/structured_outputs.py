"""What an output is held to."""

import json
from dataclasses import dataclass
from typing import Any

from tierline.errors import InputError, shown
from tierline.textfile import nests_too_deeply

_MAX_NESTING = 64


def _schema(given: Any) -> dict[str, Any]:
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given))
        json.dumps(schema, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json is not a JSON schema: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"json should be a JSON schema, which is an object, not {shown(given)}")
    if nests_too_deeply(schema, _MAX_NESTING):
        raise InputError(f"json is nested more than {_MAX_NESTING} deep")
    return schema


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Give exactly one of these."""

    json: Any = None  # a JSON schema, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = True  # vLLM's; JSON never has more than a space at a time

    def __post_init__(self) -> None:
        given = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(value is not None for value in given) != 1:
            raise InputError("give exactly one of json, regex, choice, grammar and json_object")
        if self.json is not None:
            object.__setattr__(self, "json", _schema(self.json))
        if not all(isinstance(text, str | None) for text in (self.regex, self.grammar)):
            raise InputError("regex and grammar are strings")
        texts = self.choice if isinstance(self.choice, list | tuple) else ()
        if self.choice is not None and not (texts and all(isinstance(one, str) for one in texts)):
            raise InputError(f"choice should be a list of strings, not {shown(self.choice)}")
