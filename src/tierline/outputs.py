"""What a generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None = None


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CompletionOutput:
    """One of a request's `n` completions, as far as it has come."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token; None for the model's end token
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    # What is new since the stream's previous output; everything, outside a stream.
    text_diff: str = field(repr=False, compare=False)
    token_ids_diff: list[int] = field(repr=False, compare=False)
    # The parts of `text`, which only `LLM.chat` tells apart. They follow from it but for the ids.
    content: str | None = field(default=None, repr=False, compare=False)
    reasoning: str | None = field(default=None, repr=False, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False, compare=False)

    def as_message(self) -> dict[str, Any]:
        """To add to the conversation."""
        content = self.text if self.content is None else self.content
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {k: v for k, v in extras.items() if v}


@dataclass(frozen=True)
class RequestOutput:
    request_id: int
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    error: str | None  # why the finish reason is "error"
