"""Translates a request of the Responses API."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import msgspec

from tierline.server.errors import ApiError
from tierline.server.responses.replies import ResponseReply, place_of_item
from tierline.server.responses.schemas import ChosenTools, Item, ItemPart, ResponsesRequest
from tierline.server.responses.store import Stored, not_stored
from tierline.server.schemas import Json
from tierline.server.service import Caller
from tierline.text.chat.conversation import Conversation, call_message, tool_of


def _text(content: str | list[ItemPart] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal or "" for part in content)
    return content or ""


def _messages(items: Iterable[Item]) -> list[Json]:
    """The reasoning, text and calls of one reply are separate items, but one message."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            result = {"tool_call_id": item.call_id, "content": _text(item.output)}
            messages.append({"role": "tool", **result})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _text(item.content)})
            continue
        key = "reasoning_content" if item.type == "reasoning" else "content"
        last = messages[-1] if messages else {}
        is_taken = item.type != "function_call" and last.get(key)
        if last.get("role") != "assistant" or (is_taken and "tool_calls" not in last):
            messages.append(last := {"role": "assistant", "content": []})
        if item.type == "function_call":
            call = call_message(item.call_id or "", item.name or "", item.arguments or "{}")
            last.setdefault("tool_calls", []).append(call)
        elif text := _text(item.content or item.summary):
            last.setdefault(key, []).append(text)
    for message in (message for message in messages if message["role"] == "assistant"):
        for key in message.keys() & {"content", "reasoning_content"}:
            message[key] = "\n".join(message[key])
    return messages


def _without_references(caller: Caller, items: Iterable[Item]) -> Iterator[Item]:
    room = caller.service.options.max_body_size
    for item in items:
        if item.type != "item_reference":
            yield item
            continue
        id, index = place_of_item(item.id or "")
        stored = caller.service.responses.find(caller.owner, id, "input").items
        if index >= len(stored):
            raise not_stored(item.id or "", "input")
        if (room := room - len(stored[index])) < 0:
            raise ApiError("the items that input refers to are over --max-body-size", "input")
        yield msgspec.json.decode(stored[index], type=Item)


def _keep(caller: Caller, history: list[Json], response: Json) -> None:
    encode = msgspec.json.encode
    said = _messages(msgspec.convert(response["output"], list[Item]))
    messages = [*history, *(said or [{"role": "assistant", "content": ""}])]
    stored = Stored(encode(response), encode(messages), list(map(encode, response["output"])))
    caller.service.responses.add(caller.owner, response["id"], stored)


def _with_tool_choice(conversation: Conversation, request: ResponsesRequest) -> Conversation:
    if not isinstance(choice := request.tool_choice, ChosenTools):
        return replace(conversation, tool_choice=choice)
    if choice.type == "function":
        return conversation.calling(choice.name or "")
    names = [tool.name or "" for tool in choice.tools or ()]
    return replace(conversation, tool_choice=choice.mode or "auto", allowed_tools=names)


def response(caller: Caller, request: ResponsesRequest) -> ResponseReply:
    service, given, history = caller.service, request.input, list[Json]()
    if id := request.previous_response_id:
        earlier = service.responses.find(caller.owner, id, "previous_response_id")
        history = msgspec.json.decode(earlier.messages)
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    history += _messages(_without_references(caller, items))
    if not (history or request.instructions):
        raise ApiError("input is empty", "input")
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    conversation = Conversation(
        messages=[*system, *history],
        tools=[tool_of(t.name, t.description, t.parameters, t.strict) for t in request.tools],
        parallel_calls=request.parallel_tool_calls,
        effort=request.reasoning.effort if request.reasoning else None,
        template_values=request.chat_template_kwargs or {},
    )
    params = service.preprocessor.params(request, max_tokens=request.max_output_tokens)
    conversation = _with_tool_choice(conversation, request)
    prepared = service.preprocessor.turn(request, conversation, params, outputs=None)
    keep = partial(_keep, caller, history) if request.store else None
    return ResponseReply(prepared, request, keep)
