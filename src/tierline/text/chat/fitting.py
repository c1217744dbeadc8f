"""Fits a conversation to a chat template.

Whatever the template would drop or refuse is put in a form that it shows: calls and tools as text,
a system message as part of a user's, and so on. A template that shows it all gets it unchanged.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tierline.errors import InputError, shown
from tierline.text.chat.abilities import Abilities
from tierline.text.chat.conversation import Conversation, function_of
from tierline.text.chat.formats import FALLBACK, CallFormat, ReasoningFormat
from tierline.text.chat.scanner import MismatchError
from tierline.text.chat.template import REASONING_KEYS, Message, as_templates_expect
from tierline.text.chat.values import decoded
from tierline.text.chat.writer import dumps, instruction, written

Fields = dict[str, Any]

_USER = {"role": "user"}
_FILLERS = {
    ("system", "assistant"): {"role": "user", "content": "Hello"},
    ("tool", "user"): {"role": "assistant", "content": "OK"},
}
_NO_PARAMETERS = {"type": "object", "properties": {}}


def _with_function(item: Mapping[str, Any], **fields: Any) -> Fields:
    function = {**function_of(item), **fields}
    return {**item, "function": function} if "function" in item else function


def _as_object(arguments: Any) -> Any:
    """Arguments that were cut short are kept too, in a form that every template takes."""
    try:
        value = decoded(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except MismatchError:
        value = None
    return value if isinstance(value, Mapping) else {"invalid_json": arguments}


def _short_id(given: Any) -> str:
    is_short = re.fullmatch("[a-zA-Z0-9]{9}", text := str(given))
    return text if is_short else hashlib.sha256(text.encode()).hexdigest()[:9]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _one_call_each(messages: list[Fields]) -> Iterator[Fields]:
    """Each call gets a message of its own, which its result follows."""
    pending = messages[::-1]
    while pending:
        message, results = pending.pop(), []
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            yield (message if place == 0 else {"role": "assistant", "content": ""}) | {
                "tool_calls": [call]
            }
            yield from results[place : place + 1]
        yield from results[len(calls) :]


def _alternating(messages: list[Fields]) -> Iterator[Fields]:
    """Joins messages of one role, and fills in a turn that is missing."""
    runs: list[list[Fields]] = []
    for message in messages:
        last, role = runs[-1][-1] if runs else {"role": "system"}, message["role"]
        if runs and last["role"] == role != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
            continue
        if filler := _FILLERS.get((last["role"], role)):
            runs.append([filler])
        runs.append([message])
    for run in runs:
        content = _paragraphs(*(message["content"] for message in run))
        yield run[-1] | run[0] | {"content": content}


class Fitting:
    def __init__(
        self, source: str, able: Abilities, calls: CallFormat, reasoning: ReasoningFormat | None
    ) -> None:
        self._calls, self._reasoning = calls, reasoning
        self._knows_developer = "developer" in source
        # A model that is told of our own format sees its calls and their results in that too.
        is_ours = calls is FALLBACK and not able.tools
        self._able = able._replace(calls=False, results=False) if is_ours else able

    def tools(self, tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        are_functions = all(isinstance(function_of(tool), Mapping) for tool in tools)
        if self._able.terse_tools or not are_functions:
            return list(tools)
        defaults = {"description": "", "parameters": _NO_PARAMETERS}
        return [_with_function(tool, **defaults | dict(function_of(tool))) for tool in tools]

    def messages(self, conversation: Conversation) -> list[Fields]:
        able, messages = self._able, list(map(self._message, conversation.messages))
        if able.calls and not able.several_calls:
            messages = list(_one_call_each(messages))
        if notes := "\n".join(self._notes(conversation)):
            first = messages.pop(0) if messages[0]["role"] == "system" else {"content": ""}
            content = _paragraphs(first["content"], notes)
            messages.insert(0, {"role": "system", "content": content})
        if not (able.system and able.later_system):
            messages = self._with_one_system_message(messages)
        return messages if able.repeated_roles else list(_alternating(messages))

    def _notes(self, conversation: Conversation) -> Iterator[str]:
        if conversation.tools and not self._able.tools:
            yield "These functions are available, one on each line:"
            yield from (dumps(function_of(tool)) for tool in conversation.tools)
            yield instruction(self._calls)
        if conversation.documents and not self._able.documents:
            yield "Base your answer on these documents, one on each line:"
            yield from map(dumps, conversation.documents)

    def _with_one_system_message(self, messages: list[Fields]) -> list[Fields]:
        """The leading ones are joined. Any that the template cannot show becomes the user's."""
        is_system = [message["role"] in ("system", "developer") for message in messages]
        leading = [*is_system, False].index(False)
        rest = [
            message | {"role": "user"} if flag else message
            for message, flag in zip(messages[leading:], is_system[leading:], strict=True)
        ]
        if not leading:
            return rest
        content = _paragraphs(*(message["content"] for message in messages[:leading]))
        return [messages[0] | {"content": content} | ({} if self._able.system else _USER), *rest]

    def _message(self, given: Message) -> Fields:
        able, message = self._able, dict(as_templates_expect(given))
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if message["role"] == "tool" and not able.results:
            return _USER | {"content": f"<tool_response>{message['content']}</tool_response>"}
        if message["role"] == "tool" and not able.any_id:
            message["tool_call_id"] = _short_id(message.get("tool_call_id"))
        if calls := list(map(self._call, message.pop("tool_calls", ()))):
            if able.calls:
                message["tool_calls"] = calls
            else:
                texts = message["content"], written(calls, self._calls)
                message["content"] = "\n".join(filter(None, texts))
        if message["role"] == "assistant":
            self._place_reasoning(message)
            if not (message["content"] or calls or able.empty_reply):
                message["content"] = " "
        return message

    def _call(self, call: Any) -> Fields:
        if not isinstance(function := function_of(call), Mapping):
            raise InputError(f"a tool call needs a name and arguments, but this is {shown(call)}")
        arguments = _as_object(function.get("arguments"))
        as_text = self._able.calls and not self._able.object_arguments
        fitted: Fields = _with_function(call, arguments=dumps(arguments) if as_text else arguments)
        return fitted if self._able.any_id else fitted | {"id": _short_id(call.get("id"))}

    def _place_reasoning(self, message: Fields) -> None:
        form, thought = self._reasoning, message.get("reasoning_content")
        if not thought:
            return
        if form and form.in_content:
            message["content"] = f"{form.opening}{thought}{form.closing}{message['content']}"
        elif "tool_calls" in message and not self._able.text_beside_reasoning:
            thought = _paragraphs(str(thought), message["content"])
            message |= dict.fromkeys(REASONING_KEYS, thought) | {"content": ""}
