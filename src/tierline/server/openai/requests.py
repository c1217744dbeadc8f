"""Translates OpenAI's completions and chat, and answers vLLM's routes for tokens."""

from array import array
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import UNSET

from tierline.config.sampling import SamplingParams
from tierline.server.errors import ApiError
from tierline.server.openai.logprobs import TextOffsets
from tierline.server.openai.replies import ChatReply, CompletionReply, Echo
from tierline.server.openai.schemas import (
    ChatRequest,
    Choices,
    CompletionRequest,
    DetokenizeRequest,
    Message,
    NamedTool,
    SomeTools,
    TokenizeRequest,
)
from tierline.server.options import MAX_CHOICES
from tierline.server.schemas import Json
from tierline.server.service import Caller
from tierline.text.chat.conversation import Conversation, call_message
from tierline.text.tokenizer import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16


def _check_stream(request: Choices) -> None:
    if request.stream_options and not request.stream:
        raise ApiError("stream_options needs stream to be true", "stream_options")
    if request.prompt_logprobs is not None and request.stream:
        raise ApiError("prompt_logprobs do not come in a stream", "prompt_logprobs")


def _echo(
    tokenizer: Tokenizer,
    request: CompletionRequest,
    params: SamplingParams,
    tokens: "array[int]",
    given: object,
) -> Echo:
    skip = params.skip_special_tokens
    text = given if isinstance(given, str) and not request.truncate_prompt_tokens else None
    echo = (text or tokenizer.decode(tokens, skip)) if request.echo else ""
    if params.logprobs is None:
        return Echo(echo)
    if not request.echo:
        offsets = []
    elif text:
        offsets = tokenizer.offsets(text, request.add_special_tokens)
    else:
        offsets = list(map(TextOffsets(tokenizer, (), skip).add, tokens))
    return Echo(echo, offsets, TextOffsets(tokenizer, tokens, skip, len(echo)))


def completion(caller: Caller, request: CompletionRequest) -> CompletionReply:
    preprocessor, given = caller.service.preprocessor, request.prompt
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    each: list[Any] = [given] if single else list(given)
    if len(each) * request.n > MAX_CHOICES:
        raise ApiError(f"the prompts times n are over {MAX_CHOICES}; send fewer", "prompt")
    if any(isinstance(prompt, int) for prompt in each):
        raise ApiError("prompt mixes token ids with whole prompts", "prompt")
    if request.max_tokens == 0 and not request.echo:
        raise ApiError("max_tokens can be 0 only with echo", "max_tokens")
    listed = {request.prompt_logprobs, request.logprobs if request.echo else None} - {None}
    if len(listed) > 1:
        raise ApiError("with echo, logprobs and prompt_logprobs have to be equal", "logprobs")
    _check_stream(request)
    params = preprocessor.params(
        request,
        _DEFAULT_COMPLETION_TOKENS if request.max_tokens is UNSET else None,
        max_tokens=1 if request.max_tokens == 0 else request.max_tokens or None,  # dropped later
        n=request.n,
        logprobs=request.logprobs,
        prompt_logprobs=next(iter(listed), None),
    )
    outputs, special = request.max_tokens or params.min_tokens, request.add_special_tokens
    prompts = [preprocessor.tokens(prompt, request, outputs, special) for prompt in each]
    echoes = [Echo()] * len(prompts)
    if request.echo or request.logprobs is not None:
        tokenizer = preprocessor.tokenizer("echo, or logprobs,")
        echoes = [
            _echo(tokenizer, request, params, *one) for one in zip(prompts, each, strict=True)
        ]
    return CompletionReply(preprocessor.completion(request, prompts, params), request, echoes)


def _message(message: Message) -> Json:
    content, thoughts = message.content, [message.reasoning_content or message.reasoning]
    if isinstance(content, list):
        thoughts += [part.thinking for part in content]
        texts = (getattr(part, part.type) for part in content if part.type != "thinking")
        content = "\n".join(texts)
    calls = [
        call_message(call.id or "", call.function.name, call.function.arguments or "{}")
        for call in message.tool_calls or ()
    ]
    return {
        "role": message.role,
        "content": content or message.refusal or content,
        "name": message.name,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": "\n".join(filter(None, thoughts)) or None,
    }


def _conversation(request: ChatRequest | TokenizeRequest) -> Conversation:
    messages = request.messages or []
    continues = request.continue_final_message or bool(messages[-1].prefix)
    if continues and request.add_generation_prompt:
        message = "add_generation_prompt and continue_final_message exclude each other"
        raise ApiError(message, "add_generation_prompt")
    return Conversation(
        messages=list(map(_message, messages)),
        tools=msgspec.to_builtins(request.tools or []),
        documents=request.documents or (),
        thinking=request.enable_thinking,
        effort=request.reasoning_effort,
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=continues,
        template_values=request.chat_template_kwargs or {},
    )


def _with_tool_choice(conversation: Conversation, request: ChatRequest) -> Conversation:
    if isinstance(choice := request.tool_choice, NamedTool):
        return conversation.calling(choice.function.name)
    conversation = replace(conversation, parallel_calls=request.parallel_tool_calls)
    if isinstance(choice, SomeTools):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return replace(conversation, tool_choice=choice.allowed_tools.mode, allowed_tools=names)
    return replace(conversation, tool_choice=choice)


def chat(caller: Caller, request: ChatRequest) -> ChatReply:
    preprocessor = caller.service.preprocessor
    limits = {request.max_completion_tokens, request.max_tokens} - {None, UNSET}
    if len(limits) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    _check_stream(request)
    params = preprocessor.params(
        request,
        max_tokens=next(iter(limits), None),
        n=request.n,
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
    )
    conversation = _with_tool_choice(_conversation(request), request)
    outputs, special = params.max_tokens if limits else None, request.add_special_tokens
    return ChatReply(preprocessor.turn(request, conversation, params, outputs, special), request)


def tokenize(caller: Caller, request: TokenizeRequest) -> Json:
    preprocessor = caller.service.preprocessor
    preprocessor.model_name(request.model)
    tokenizer, text = preprocessor.tokenizer("/tokenize"), request.prompt
    if (text is None) == (request.messages is None):
        raise ApiError("give either prompt or messages", "prompt")
    if text is not None and (request.tools or request.chat_template_kwargs):
        raise ApiError("tools and chat_template_kwargs need messages", "prompt")
    special = request.add_special_tokens
    tokens = tokenizer.encode(
        preprocessor.prompt(_conversation(request)) if text is None else text,
        text is not None if special is None else special,
    )
    return {
        "count": len(tokens),
        "max_model_len": preprocessor.max_seq_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.spelling, tokens)) if request.return_token_strs else None,
    }


def detokenize(caller: Caller, request: DetokenizeRequest) -> Json:
    preprocessor = caller.service.preprocessor
    preprocessor.model_name(request.model)
    tokens = preprocessor.model.checked_tokens(request.tokens, "tokens")
    return {"prompt": preprocessor.tokenizer("/detokenize").decode(tokens, False)}
