"""Translates a request of the Messages API."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tierline.server.anthropic.replies import MessageReply
from tierline.server.anthropic.schemas import (
    ContentBlock,
    CountRequest,
    InputMessage,
    MessagesRequest,
    ToolUseChoice,
)
from tierline.server.schemas import Json
from tierline.server.service import Caller
from tierline.text.chat.conversation import Conversation, call_message, tool_of

# Claude Code starts each system prompt with such a block. It changes with every request, so nothing
# after it would be found in the cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


def _text(content: str | Sequence[ContentBlock] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = (block.text for block in content if block.text)
    return "\n".join(text for text in texts if not text.startswith(_BILLING_NOTE))


def _messages(message: InputMessage) -> Iterator[Json]:
    """The results of calls are blocks of a user's message here, and messages for a template."""
    blocks, text = (
        [] if isinstance(message.content, str) else message.content,
        _text(message.content),
    )
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        content = f"{'Error: ' if result.is_error else ''}{_text(result.content)}"
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    uses = [block for block in blocks if block.type == "tool_use"]
    if text or uses or not results:
        yield {
            "role": message.role,
            "content": text,
            "reasoning_content": "\n".join(b.thinking for b in blocks if b.thinking) or None,
            "tool_calls": [call_message(b.id or "", b.name or "", b.input) for b in uses] or None,
        }


def _conversation(request: CountRequest) -> Conversation:
    system = [{"role": "system", "content": text}] if (text := _text(request.system)) else []
    messages = [*system, *(one for message in request.messages for one in _messages(message))]
    thinks = request.thinking.type != "disabled" if request.thinking else None
    choice, last = request.tool_choice or ToolUseChoice("auto"), messages[-1]
    conversation = Conversation(
        messages=messages,
        tools=[tool_of(t.name, t.description, t.input_schema, t.strict) for t in request.tools],
        parallel_calls=not choice.disable_parallel_tool_use,
        thinking=thinks,
        thinks_unasked=False,
        effort=request.output_config.effort if request.output_config else None,
        continue_final_message=last["role"] == "assistant" and not last.get("tool_calls"),
        template_values=request.chat_template_kwargs or {},
    )
    if choice.type == "tool":
        return conversation.calling(choice.name or "")
    return replace(conversation, tool_choice="required" if choice.type == "any" else choice.type)


def message(caller: Caller, request: MessagesRequest) -> MessageReply:
    preprocessor, thinking = caller.service.preprocessor, request.thinking
    params = preprocessor.params(
        request,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        thinking_token_budget=thinking.budget_tokens if thinking else None,
    )
    conversation = _conversation(request)
    prepared = preprocessor.turn(request, conversation, params, outputs=None)
    is_hidden = thinking is not None and thinking.display == "omitted"
    return MessageReply(prepared, shows_reasoning=not is_hidden)


def count_tokens(caller: Caller, request: CountRequest) -> Json:
    preprocessor = caller.service.preprocessor
    preprocessor.model_name(request.model)
    prompt = preprocessor.prompt(_conversation(request))
    return {"input_tokens": len(preprocessor.tokenizer("count_tokens").encode(prompt, False))}
