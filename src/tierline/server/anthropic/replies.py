"""The Messages API's message, its content blocks, and its stream of events."""

import hashlib
import secrets

import msgspec

from tierline.server.blocks import Block, BlockReply
from tierline.server.errors import ApiError
from tierline.server.preprocess import PreparedRequest
from tierline.server.schemas import Json
from tierline.text.chat.conversation import CallPiece, Reasoning, Text

_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallPiece: ("input_json_delta", "partial_json"),
}


def _signature(block: Block) -> str:
    """Clients send thinking back only if it has one. It is never checked."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.pieces else ""


def _content(block: Block) -> Json:
    if block.kind is Text:
        return {"type": "text", "text": block.text}
    if block.kind is Reasoning:
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    try:
        arguments = msgspec.json.decode(block.text)
    except (msgspec.DecodeError, ValueError, RecursionError):  # they have not all come
        arguments = {}
    call = {"id": f"toolu_{block.call_id}", "name": block.name, "input": arguments}
    return {"type": "tool_use", **call}


class MessageReply(BlockReply):
    def __init__(self, prepared: PreparedRequest, shows_reasoning: bool) -> None:
        super().__init__(prepared, f"msg_{secrets.token_hex(16)}", shows_reasoning)

    def last_chunks(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.prepared.model,
            "content": list(map(_content, self._blocks)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }

    def _ending(self) -> Json:
        stop = self._latest.stop_reason if self._latest else None
        sequence = stop if isinstance(stop, str) else None
        if self._is_cut_short:
            has_had_all = self.output_tokens == self.prepared.params.max_tokens
            reason = "max_tokens" if has_had_all else "model_context_window_exceeded"
        elif sequence:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.name for block in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _start_block(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _delta(self, block: Block, text: str, names: tuple[str, str] | None = None) -> Json:
        kind, key = names or _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _end_block(self, block: Block, is_cut_short: bool) -> list[Json]:
        stop: Json = {"type": "content_block_stop", "index": block.index}
        if block.kind is not Reasoning:
            return [stop]
        return [self._delta(block, _signature(block), ("signature_delta", "signature")), stop]

    def _finished(self) -> Json:
        return self._message() | self._ending()
