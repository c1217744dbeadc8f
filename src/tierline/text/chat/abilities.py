"""Finds out what a chat template can show, by rendering small conversations with it."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from tierline.errors import InputError
from tierline.text.chat.template import ChatTemplate, Message

# Words that no template has of its own. One is shown if it turns up in the prompt.
_WORD, _OTHER = "Quillwort", "Marlinspike"
_ID = "abcde1234"
_ASKED: Message = {"role": "user", "content": "Hello"}
_ANSWERED: Message = {"role": "assistant", "content": "Hello"}


class Abilities(NamedTuple):
    tools: bool = True
    terse_tools: bool = True  # with no description and no parameters
    documents: bool = True
    system: bool = True
    later_system: bool = True  # a system message that is not the first message
    repeated_roles: bool = True
    empty_reply: bool = True
    calls: bool = True
    object_arguments: bool = True  # or else they have to be JSON text
    several_calls: bool = True  # in one message
    any_id: bool = True  # or else an id has nine letters and digits
    text_beside_reasoning: bool = True  # in a message with calls
    results: bool = True


def _tool(description: str) -> dict[str, Any]:
    city = {"type": "string", "description": "A city"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "find", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _round(*cities: str, as_text: bool = False, id: str = _ID, **fields: str) -> list[Message]:
    """A question, a call for each city, and their results."""
    calls, results = [], list[Message]()
    for index, city in enumerate(cities):
        arguments = json.dumps({"city": city}) if as_text else {"city": city}
        function, own = {"name": "find", "arguments": arguments}, f"{id[:-1]}{index}"
        calls.append({"id": own, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": own, "name": "find", "content": "Found"})
    return [_ASKED, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


@lru_cache(maxsize=8)
def abilities_of(template: ChatTemplate, source: str) -> Abilities:
    """A template that needs values of its own cannot be tried, and is taken to show everything."""

    def rendered(messages: list[Message], **values: Any) -> str:
        values = {"add_generation_prompt": True, "tools": [_tool("Finds")], **values}
        try:
            return template.render(messages, source, values)
        except InputError:
            return ""

    if not rendered([_ASKED]):
        return Abilities()
    system: Message = {"role": "system", "content": _WORD}
    as_objects = _WORD in rendered(_round(_WORD))
    as_text = not as_objects
    calls = as_objects or _WORD in rendered(_round(_WORD, as_text=True))
    *called, result = _round("Oslo", as_text=as_text) if calls else (_ASKED, _ANSWERED, {})
    result = {**result, "role": "tool", "content": _WORD}
    document = {"doc_id": 1, "title": "Note", "text": _WORD}
    return Abilities(
        tools=_WORD in rendered([_ASKED], tools=[_tool(_WORD)]),
        terse_tools=bool(
            rendered([_ASKED], tools=[{"type": "function", "function": {"name": "f"}}])
        ),
        documents=_WORD in rendered([_ASKED], documents=[document]),
        system=_WORD in rendered([system, _ASKED]),
        later_system=rendered([system, _ASKED, _ANSWERED, system, _ASKED]).count(_WORD) > 1,
        repeated_roles=bool(rendered([_ASKED, _ASKED])),
        empty_reply=bool(rendered([_ASKED, {**_ANSWERED, "content": ""}, _ASKED])),
        calls=calls,
        object_arguments=as_objects or not calls,
        several_calls=_OTHER in rendered(_round(_WORD, _OTHER, as_text=as_text)),
        any_id=not calls or bool(rendered(_round("Oslo", as_text=as_text, id=f"call_{_ID}"))),
        text_beside_reasoning=not calls
        or bool(rendered(_round("Oslo", as_text=as_text, content="Yes", reasoning="Hm"))),
        results=_WORD in rendered([*called, result]),
    )
