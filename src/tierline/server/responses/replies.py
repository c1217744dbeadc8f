"""The Responses API's object, its output items, and its stream of events."""

import itertools
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec

from tierline.server.blocks import Block, BlockReply
from tierline.server.errors import ApiError
from tierline.server.preprocess import PreparedRequest
from tierline.server.responses.schemas import ResponsesRequest
from tierline.server.schemas import Json
from tierline.text.chat.conversation import CallPiece, Reasoning, Text

_ID_PREFIXES = {Text: "msg", Reasoning: "rs", CallPiece: "fc"}
_EVENTS = {Text: "output_text", Reasoning: "reasoning_text", CallPiece: "function_call_arguments"}
_REPEATED = (
    "instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice",
    "parallel_tool_calls", "reasoning",
)  # fmt: skip


def place_of_item(id: str) -> tuple[str, int]:
    """An item's id holds that of its response, and its index."""
    found = re.fullmatch("[a-z]+_([0-9a-f]{32})([0-9]{1,9})", id)
    return (f"resp_{found[1]}", int(found[2])) if found else (id, 0)


def _part(block: Block) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind is Text else {}
    return {"type": _EVENTS[block.kind], "text": block.text, **extras}


class ResponseReply(BlockReply):
    def __init__(
        self,
        prepared: PreparedRequest,
        request: ResponsesRequest,
        keep: Callable[[Json], None] | None,
    ) -> None:
        """`keep` gets the finished response, before the client does."""
        super().__init__(prepared, f"resp_{secrets.token_hex(16)}")
        self._keep, self._numbers, self._output = keep, itertools.count(), list[Json]()
        self._head = {name: msgspec.to_builtins(getattr(request, name)) for name in _REPEATED} | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": prepared.model,
            "metadata": request.metadata or {},
            "text": {"format": {"type": "text"}} | msgspec.to_builtins(request.text or {}),
            "temperature": prepared.params.temperature,
            "top_p": prepared.params.top_p,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }

    def last_chunks(self) -> list[Json]:
        response = self._finished()
        return [self._event(response["status"], response=response)]

    def error_chunks(self, error: ApiError) -> list[Json]:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        fields = {"code": code, "message": str(error)}
        failed = self._response("failed") | {"error": fields}
        opening = [] if self._latest else self._start()
        # SDKs raise an exception only for an event that has the key `error`.
        return [*opening, self._event("failed", response=failed, **error.body())]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return {**self._head, "status": status, "output": list(self._output), "usage": None}

    def _start(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": self._item_id(block), "status": status}
        if block.kind is CallPiece:
            call = {"call_id": f"call_{block.call_id}", "name": block.name, "arguments": block.text}
            return {"type": "function_call", **head, **call}
        content = [_part(block)] if block.pieces else []
        if block.kind is Reasoning:
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place: Json = {} if block.kind is CallPiece else {"content_index": 0}
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        item = {"item_id": self._item_id(block), "output_index": block.index}
        return self._event(kind, **item, **place, **fields)

    def _start_block(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind is not CallPiece:
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def _delta(self, block: Block, text: str) -> Json:
        return self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _end_block(self, block: Block, is_cut_short: bool) -> list[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind is CallPiece:
            events = [self._about(block, done, name=block.name, arguments=block.text)]
        else:
            events = [self._about(block, done, text=block.text)]
            events.append(self._about(block, "content_part.done", part=_part(block)))
        self._output.append(
            item := self._item(block, "incomplete" if is_cut_short else "completed")
        )
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _finished(self) -> Json:
        response = self._response("incomplete" if self._is_cut_short else "completed")
        if self._is_cut_short:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        if self._keep:
            self._keep(response)
        return response
