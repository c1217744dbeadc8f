"""The body of OpenAI's Responses API."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.errors import shown
from tierline.server.options import MAX_TOOLS
from tierline.server.schemas import (
    ONLY_TEXT,
    Fields,
    Json,
    Lacking,
    Positive,
    Sampling,
    SentBack,
    ToolName,
    check_function,
    held_to,
    hosted_tool,
)
from tierline.text.chat.conversation import Effort, ToolChoice

_TEXT_PARTS = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}
_NO_LOGPROBS = "logprobs come from /v1/chat/completions"


class ItemPart(SentBack):
    type: str
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.type not in _TEXT_PARTS:
            raise ValueError(ONLY_TEXT)


class Item(SentBack):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None

    def __post_init__(self) -> None:
        self.type = self.type or ("item_reference" if self.id and not self.role else "message")
        if self.type not in _NEEDED:
            raise ValueError(f"items of type {shown(self.type)} are not supported")
        if missing := [name for name in _NEEDED[self.type] if getattr(self, name) is None]:
            raise ValueError(f"{missing[0]} is missing")


class FunctionTool(Fields):
    hints = frozenset({"defer_loading"})

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type != "function":
            raise hosted_tool(self.type)
        check_function(self.name, self.parameters)


class ChosenTools(Fields):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ChosenTools] | None" = None

    def __post_init__(self) -> None:
        if self.type not in ("function", "allowed_tools"):
            raise hosted_tool(self.type)
        if self.type == "function" and self.name is None:
            raise ValueError("name is missing")


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise ValueError("schema is needed if the type is json_schema, and only then")


class TextOptions(Fields):
    hints = frozenset({"verbosity"})

    format: TextFormat | None = None


class ReasoningOptions(Fields):
    hints = frozenset({"summary", "generate_summary"})

    effort: Effort | None = None


class ResponsesRequest(Sampling, kw_only=True):
    # max_tool_calls counts only the calls of hosted tools.
    hints = Sampling.hints | {"stream_options", "max_tool_calls", "client_metadata"}
    lacking: ClassVar[Lacking] = Sampling.lacking | {
        "background": ("a response is generated while its request lasts", False),
        "conversation": ("use previous_response_id",),
        "prompt": ("there are no stored prompts; use instructions",),
        "context_management": ("a conversation is not compacted", []),
        "truncation": ("use truncate_prompt_tokens", "disabled"),
        "top_logprobs": (_NO_LOGPROBS, 0),
    }

    input: Annotated[str | list[Item], Meta(examples=["Hello"])]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json | None = None
    include: list[str] = field(default_factory=list)
    max_output_tokens: Positive | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolChoice | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: Json | None = None

    def __post_init__(self) -> None:
        if "message.output_text.logprobs" in self.include:
            raise ValueError(f"include asks for what is not supported; {_NO_LOGPROBS}")

    def constraints(self) -> dict[str, StructuredOutputsParams]:
        found, wanted = super().constraints(), self.text.format if self.text else None
        if wanted and wanted.type != "text":
            schema, param = wanted.schema, "text.format"
            found[param] = held_to(param, json=schema, json_object=schema is None)
        return found

    def is_quick(self) -> bool:
        items = self.input if isinstance(self.input, list) else ()
        refers = self.previous_response_id or any(item.type == "item_reference" for item in items)
        return not (refers or self.tools) and super().is_quick()
