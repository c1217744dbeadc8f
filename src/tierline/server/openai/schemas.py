"""The bodies of OpenAI's completions and chat, and of vLLM's routes for tokens."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, UnsetType

from tierline.config.foreign import NO_IMAGES
from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.server.errors import ApiError
from tierline.server.options import MAX_N, MAX_TOOLS
from tierline.server.schemas import (
    ONLY_TEXT,
    TEXT_OUTPUT,
    Count,
    Fields,
    Json,
    Lacking,
    Positive,
    Request,
    Sampling,
    SentBack,
    ToolName,
    check_function,
    held_to,
    hosted_tool,
)
from tierline.text.chat.conversation import Effort, ToolChoice

_OLD_TOOLS = "use tools and tool_choice"
_CACHE_HINTS = frozenset({"cache_control"})


class StreamOptions(Fields):
    hints = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Fields):
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraints(self) -> dict[str, StructuredOutputsParams]:
        schema, param = self.json_schema.schema if self.json_schema else None, "response_format"
        if (self.type == "json_schema") != (schema is not None):
            message = f"{param} needs json_schema.schema if its type is json_schema, and only then"
            raise ApiError(message, param)
        if self.type == "text":
            return {}
        return {param: held_to(param, json=schema, json_object=schema is None)}


class Function(Fields):
    hints = _CACHE_HINTS

    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        check_function(self.name, self.parameters)


class Tool(Fields):
    hints = _CACHE_HINTS

    type: str
    function: Function | None = None

    def __post_init__(self) -> None:
        if self.type != "function":
            raise hosted_tool(self.type)
        if self.function is None:
            raise ValueError("function is missing")


class Named(Fields):
    name: str


class NamedTool(Fields, tag_field="type", tag="function"):
    hints = frozenset({"type"})

    function: Named


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class SomeTools(Fields, tag_field="type", tag="allowed_tools"):
    hints = frozenset({"type"})

    allowed_tools: AllowedTools


class Called(SentBack):
    name: str
    arguments: str | Json | None = None


class ToolCall(SentBack):
    function: Called
    id: str | None = None


class ContentPart(SentBack):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: Any = None

    def __post_init__(self) -> None:
        if self.type not in ("text", "refusal", "thinking") or self.image_url is not None:
            raise ValueError(ONLY_TEXT)
        if getattr(self, self.type) is None:
            raise ValueError(f"{self.type} is missing")


class Message(SentBack):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: None = None
    function_call: None = None
    images: list[Any] | None = None  # Ollama's
    prefix: bool | None = None  # Mistral's and DeepSeek's way to have the last message continued

    def __post_init__(self) -> None:
        if self.images:
            raise ValueError(NO_IMAGES)


_Messages = Annotated[
    list[Message], Meta(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
]
_Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class Choices(Sampling, kw_only=True):
    lacking: ClassVar[Lacking] = Sampling.lacking | {
        "suffix": ("text is not filled in between two parts", ""),
        "echo": ("only /v1/completions echoes", False),
        "modalities": (TEXT_OUTPUT, ["text"]),
        "audio": (TEXT_OUTPUT,),
        "functions": (_OLD_TOOLS, []),
        "function_call": (_OLD_TOOLS, "none"),
        "web_search_options": ("the server runs no tools of its own",),
    }
    hints = Sampling.hints | {"store", "verbosity", "prediction"}

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_tokens: Count | UnsetType | None = UNSET
    prompt_logprobs: Count | None = None
    response_format: ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False

    def constraints(self) -> dict[str, StructuredOutputsParams]:
        found = self.response_format.constraints() if self.response_format else {}
        for kind in "json", "regex", "choice", "grammar":
            if (given := getattr(self, param := f"guided_{kind}")) is not None:
                found[param] = held_to(param, **{kind: given})
        return found | super().constraints()

    def is_quick(self) -> bool:
        return self.prompt_logprobs is None and super().is_quick()


class CompletionRequest(Choices, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], Meta(examples=["Once upon a time"])]
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True

    def is_quick(self) -> bool:
        return self.logprobs is None and super().is_quick()


class ChatRequest(Choices, kw_only=True):
    messages: _Messages
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: _Tools | None = None
    tool_choice: ToolChoice | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    documents: list[Json] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json | None = None

    def is_quick(self) -> bool:
        return not (self.logprobs or self.tools) and super().is_quick()


class TokenizeRequest(Request, kw_only=True):
    prompt: str | None = None
    messages: _Messages | None = None
    tools: _Tools | None = None
    documents: list[Json] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[int]
