"""The bodies of Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.errors import shown
from tierline.server.options import MAX_TOOLS
from tierline.server.schemas import (
    ONLY_TEXT,
    Count,
    Fields,
    Json,
    Lacking,
    Positive,
    Sampling,
    SentBack,
    Stops,
    ToolName,
    check_function,
    held_to,
    hosted_tool,
)
from tierline.text.chat.conversation import Effort

_NEEDED = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}
_NOT_HOSTED = "the server runs no tools of its own"


class ContentBlock(SentBack):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in _NEEDED:
            raise ValueError(f"blocks of type {shown(self.type)} are not supported; {ONLY_TEXT}")
        if missing := [name for name in _NEEDED[self.type] if getattr(self, name) is None]:
            raise ValueError(f"{missing[0]} is missing")


class InputMessage(SentBack):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ClientTool(Fields):
    hints = frozenset({"cache_control", "defer_loading", "eager_input_streaming", "input_examples"})

    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "custom"):
            raise hosted_tool(self.type or "")
        check_function(self.name, self.input_schema)


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(Sampling, kw_only=True):
    hints = Sampling.hints | {"cache_control", "context_management", "inference_geo", "speed"}
    lacking: ClassVar[Lacking] = Sampling.lacking | {
        "container": (_NOT_HOSTED,),
        "mcp_servers": (_NOT_HOSTED, []),
    }

    messages: Annotated[
        list[InputMessage], Meta(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    ]
    system: str | list[ContentBlock] = ""
    tools: Annotated[list[ClientTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    chat_template_kwargs: Json | None = None

    def constraints(self) -> dict[str, StructuredOutputsParams]:
        given = {
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        found = {name: held_to(name, json=one.schema) for name, one in given.items() if one}
        return found | super().constraints()

    def is_quick(self) -> bool:
        return not self.tools and super().is_quick()


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: Positive
    stop_sequences: Stops | None = None
