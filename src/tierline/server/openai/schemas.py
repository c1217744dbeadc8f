"""The bodies of requests. Sampling fields that are left out take the engine's defaults."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tierline.config.foreign import NO_IMAGES
from tierline.server.options import MAX_LISTED_TOKENS, MAX_N, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS

_Count = Annotated[int, Meta(ge=0, le=1 << 30)]
_Positive = Annotated[int, Meta(ge=1, le=1 << 30)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
_ToolName = Annotated[str, Meta(pattern="^[a-zA-Z0-9_.-]{1,128}$")]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class _Closed(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class StreamOptions(_Closed):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(_Closed):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(_Closed):
    name: _ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.name.endswith("\n"):  # which the pattern's $ lets through
            raise ValueError("name ends in a line break")
        if (self.parameters or {}).get("type", "object") != "object":
            raise ValueError("parameters should describe an object")


class Tool(_Closed):
    type: Literal["function"]
    function: Function


class _Named(_Closed):
    name: str


class NamedTool(_Closed):
    type: Literal["function"]
    function: _Named


# Clients send our replies back with fields of their own, so these four take unknown ones.
class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Struct):
    function: _Called
    id: str = ""
    type: Literal["function"] = "function"


class TextPart(Struct):
    type: Literal["text"]
    text: str
    image_url: None = None


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    audio: None = None
    function_call: None = None
    images: list[Any] | None = None  # Ollama's
    prefix: bool | None = None  # Mistral's and DeepSeek's

    def __post_init__(self) -> None:
        if self.images:
            raise ValueError(NO_IMAGES)
        if self.prefix:
            raise ValueError("prefix is not supported; use /v1/completions to continue a text")


_Messages = Annotated[
    list[Message], Meta(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
]


class Request(_Closed, kw_only=True):
    model: str | None = None


class Sampling(Request, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_tokens: _Count | UnsetType | None = UNSET
    min_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[_Count], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: _Positive | None = None
    response_format: ResponseFormat | None = None
    priority: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


class CompletionRequest(Sampling, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], Meta(examples=["Once upon a time"])]
    echo: bool = False
    logprobs: _Count | None = None
    add_special_tokens: bool = True


class ChatRequest(Sampling, kw_only=True):
    messages: _Messages
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: _Count = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


class TokenizeRequest(Request, kw_only=True):
    prompt: str | None = None
    messages: _Messages | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[int]
