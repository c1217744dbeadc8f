"""A conversation, and the events of a reply to it. Every protocol translates to and from these."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from tierline.outputs import ToolCall
from tierline.text.chat.template import Message

ToolChoice: TypeAlias = Literal["none", "auto", "required"]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools are in the form that chat templates read, which is OpenAI's."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice = "auto"
    allowed_tools: Sequence[str] | None = None  # the names that may be called, if not all
    parallel_calls: bool = True
    documents: Sequence[Mapping[str, Any]] = ()

    thinking: bool | None = None  # None leaves it to the effort, and then to the template
    effort: Effort | None = None
    thinks_unasked: bool = True  # if not, it is off where nothing else decides

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_values: Mapping[str, Any] = field(default_factory=dict)
    as_given: bool = False  # if so, the messages are not fitted to what the template can show

    def calling(self, function: str) -> "Conversation":
        """The same, with a reply that has to be one call of this function."""
        return replace(self, tool_choice="required", allowed_tools=[function], parallel_calls=False)


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallPiece:
    name: str | None  # None continues the previous call
    text: str  # of the arguments, which are a JSON object


Event: TypeAlias = Text | Reasoning | CallPiece


class WholeReply(NamedTuple):
    content: str
    reasoning: str
    calls: list[ToolCall]


def function_of(item: Any) -> Any:
    """transformers takes a tool or a call with OpenAI's wrapper, or without."""
    return item.get("function", item) if isinstance(item, Mapping) else item


def call_message(id: str, name: str, arguments: object) -> dict[str, Any]:
    """An entry of a message's tool_calls."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_of(
    name: str | None, description: str | None, parameters: object, strict: bool | None
) -> dict[str, Any]:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # as many as Mistral's templates take


def joined(events: Iterable[Event]) -> WholeReply:
    content, reasoning, calls = list[str](), list[str](), list[tuple[str, list[str]]]()
    for event in events:
        if isinstance(event, CallPiece):
            if event.name:
                calls.append((event.name, []))
            calls[-1][1].append(event.text)
        else:
            (content if isinstance(event, Text) else reasoning).append(event.text)
    whole = [ToolCall(new_call_id(), name, "".join(pieces)) for name, pieces in calls]
    return WholeReply("".join(content), "".join(reasoning), whole)
