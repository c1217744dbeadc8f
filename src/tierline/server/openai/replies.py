"""Turns the engine's outputs into OpenAI's choices. A whole reply is a stream read at once."""

import copy
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tierline.outputs import CompletionOutput, RequestOutput
from tierline.server.errors import ApiError
from tierline.server.openai.logprobs import Scored, Scores, TextOffsets, for_prompt
from tierline.server.openai.schemas import ChatRequest, Choices, CompletionRequest, StreamOptions
from tierline.server.preprocess import PreparedRequest
from tierline.server.reply import Reply
from tierline.server.schemas import Json
from tierline.text.chat.conversation import (
    CallPiece,
    Reasoning,
    Text,
    call_message,
    joined,
    new_call_id,
)


class Echo(NamedTuple):
    text: str = ""
    # For a completion with scores: where the prompt's tokens start in the text, and the output's.
    offsets: Sequence[int] = ()
    output_offsets: TextOffsets | None = None


class _Choice:
    def __init__(self, prepared: PreparedRequest, request: Choices, index: int) -> None:
        self._request, self._index = request, index
        spellings = None if prepared.params.logprobs is None else prepared.spellings
        self._scores = spellings and Scores(spellings, prepared.params)
        self._begun = self._ended = False
        self.tokens = 0

    def delta_of(self, whole: RequestOutput, completion: CompletionOutput) -> Json | None:
        request, text, new = self._request, completion.text, completion.token_ids
        if self._ended or not (new or completion.finish_reason):
            return None
        choice: Json = {
            "index": self._index,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }
        if completion.finish_reason:
            choice["stop_reason"] = completion.stop_reason
        if request.max_tokens == 0:
            text, new = "", []
            choice |= {"finish_reason": "length", "stop_reason": None}
        if request.return_token_ids:
            choice["token_ids"] = new
            if not self._begun:
                choice["prompt_token_ids"] = whole.prompt_token_ids
        scored = zip(new, completion.logprobs, strict=False) if completion.logprobs else ()
        self._ended = completion.finish_reason is not None
        self._fill(choice, text, scored, whole)
        self._begun, self.tokens = True, self.tokens + len(new)
        return choice

    def _fill(self, choice: Json, text: str, scored: Scored, whole: RequestOutput) -> None:
        raise NotImplementedError


class _TextChoice(_Choice):
    def __init__(self, prepared: PreparedRequest, request: Choices, index: int, echo: Echo) -> None:
        super().__init__(prepared, request, index)
        self._echo, self._offsets = echo, copy.copy(echo.output_offsets)

    def _fill(self, choice: Json, text: str, scored: Scored, whole: RequestOutput) -> None:
        choice["text"] = text if self._begun else self._echo.text + text
        if self._request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = for_prompt(whole)
        if not (self._scores and self._offsets):
            return
        scored = list(scored)
        offsets = [self._offsets.add(token) for token, _ in scored]
        if whole.prompt_logprobs and self._echo.offsets and not self._begun:
            scored[:0] = zip(whole.prompt_token_ids, whole.prompt_logprobs, strict=True)
            offsets[:0] = self._echo.offsets
        choice["logprobs"] = self._scores.for_completion(scored) | {"text_offset": offsets}


class _ChatChoice(_Choice):
    def __init__(self, prepared: PreparedRequest, request: ChatRequest, index: int) -> None:
        super().__init__(prepared, request, index)
        turn = prepared.turn
        assert turn
        self._reader, self.watch = turn.reader(), copy.copy(turn.reasoning)
        self._shows_reasoning, self._may_call = request.include_reasoning, bool(turn.reply.calls)
        self._calls = 0

    def _fill(self, choice: Json, text: str, scored: Scored, whole: RequestOutput) -> None:
        stream, events = self._request.stream, self._reader.read(text, self._ended)
        content = "".join([event.text for event in events if isinstance(event, Text)])
        # The role comes with the first token, since clients time the first chunk as that.
        message: Json = {} if self._begun else {"role": "assistant"}
        if self.watch:
            self.watch.extend(whole.outputs[self._index].token_ids)
            thought = "".join([event.text for event in events if isinstance(event, Reasoning)])
            if thought and self._shows_reasoning:
                message["reasoning"] = message["reasoning_content"] = thought
        if pieces := [event for event in events if isinstance(event, CallPiece)]:
            self._calls, before = self._calls + sum(bool(p.name) for p in pieces), self._calls
            message["tool_calls"] = _call_deltas(pieces, before) if stream else _calls(pieces)
        is_null = self._may_call and (self._calls or not self._ended)
        message["content"] = content or (None if is_null else "")
        if self._calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["delta" if stream else "message"] = message
        if self._scores:
            choice["logprobs"] = self._scores.for_chat(scored)


def _calls(pieces: Sequence[CallPiece]) -> list[Json]:
    return [call_message(call.id, call.name, call.arguments) for call in joined(pieces).calls]


def _call_deltas(pieces: Sequence[CallPiece], calls: int) -> list[Json]:
    """`calls` have begun before these."""
    deltas = []
    for piece in pieces:
        delta: Json = {"function": {"arguments": piece.text}}
        if piece.name:
            calls, delta = calls + 1, call_message(new_call_id(), piece.name, piece.text)
        deltas.append({"index": calls - 1, **delta})
    return deltas


class _ChoicesReply(Reply):
    def __init__(
        self,
        prepared: PreparedRequest,
        request: Choices,
        choices: Sequence[_Choice],
        prefix: str,
        kind: str,
    ) -> None:
        super().__init__(prepared, f"{prefix}-{secrets.token_hex(16)}")
        created = int(time.time())
        self._head = {"id": self.id, "object": kind, "created": created, "model": prepared.model}
        self._choices, self._options = choices, request.stream_options or StreamOptions()

    def whole(self, outputs: Iterable[RequestOutput]) -> Json:
        choices = [c for prompt, output in enumerate(outputs) for c in self._deltas(prompt, output)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunks(self, prompt: int, output: RequestOutput) -> Iterator[Json]:
        for choice in self._deltas(prompt, output):
            chunk = {**self._head, "choices": [choice]}
            if self._options.continuous_usage_stats or self._options.include_usage:
                chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
            yield chunk

    def last_chunks(self) -> list[Json]:
        wanted = self._options.include_usage
        return [{**self._head, "choices": [], "usage": self._usage()}] if wanted else []

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def _deltas(self, prompt: int, output: RequestOutput) -> Iterator[Json]:
        self._cached_tokens[prompt] = output.num_cached_tokens
        for completion in output.outputs:
            choice = self._choices[prompt * self.prepared.params.n + completion.index]
            before = choice.tokens
            if delta := choice.delta_of(output, completion):
                self.output_tokens += choice.tokens - before
                yield delta

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class CompletionReply(_ChoicesReply):
    def __init__(
        self, prepared: PreparedRequest, request: CompletionRequest, echoes: Sequence[Echo]
    ) -> None:
        indices = range(prepared.choices)
        choices = [_TextChoice(prepared, request, i, echoes[i // request.n]) for i in indices]
        super().__init__(prepared, request, choices, "cmpl", "text_completion")


class ChatReply(_ChoicesReply):
    def __init__(self, prepared: PreparedRequest, request: ChatRequest) -> None:
        choices = [_ChatChoice(prepared, request, index) for index in range(request.n)]
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(prepared, request, choices, "chatcmpl", kind)
        self._watches = [choice.watch for choice in choices if choice.watch]

    def whole(self, outputs: Iterable[RequestOutput]) -> Json:
        [output] = outputs
        scores = {"prompt_logprobs": for_prompt(output)} if output.prompt_logprobs else {}
        return super().whole([output]) | scores

    def _usage(self) -> Json:
        details = {"reasoning_tokens": sum(watch.tokens for watch in self._watches)}
        return super()._usage() | ({"completion_tokens_details": details} if self._watches else {})
