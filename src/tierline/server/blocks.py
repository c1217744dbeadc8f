"""For the protocols whose reply is a list of blocks, each of which starts, grows and ends."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tierline.outputs import CompletionOutput, RequestOutput
from tierline.server.preprocess import PreparedRequest
from tierline.server.reply import Reply
from tierline.server.schemas import Json
from tierline.text.chat.conversation import CallPiece, Event, Reasoning, new_call_id


@dataclass
class Block:
    index: int
    kind: type[Event]
    name: str = ""  # of a call's function
    call_id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A whole reply is a stream that is read at once."""

    names_events = True

    def __init__(self, prepared: PreparedRequest, id: str, shows_reasoning: bool = True) -> None:
        super().__init__(prepared, id)
        assert prepared.turn
        self._reader, self._watch = prepared.turn.reader(), copy.copy(prepared.turn.reasoning)
        self._shows_reasoning = shows_reasoning
        self._blocks: list[Block] = []
        self._latest: CompletionOutput | None = None

    @property
    def _reasoning_tokens(self) -> int:
        return self._watch.tokens if self._watch else 0

    @property
    def _is_cut_short(self) -> bool:
        return self._latest is not None and self._latest.finish_reason == "length"

    def whole(self, outputs: Iterable[RequestOutput]) -> Json:
        for output in outputs:
            list(self.chunks(0, output))
        return self._finished()

    def chunks(self, prompt: int, output: RequestOutput) -> Iterator[Json]:
        [completion], is_first = output.outputs, self._latest is None
        self._latest, self._cached_tokens[0] = completion, output.num_cached_tokens
        if is_first:
            yield from self._start()
        self.output_tokens += len(completion.token_ids)
        if self._watch:
            self._watch.extend(completion.token_ids)
        for event in self._reader.read(completion.text, output.finished):
            if self._shows_reasoning or not isinstance(event, Reasoning):
                yield from self._add(event)
        if output.finished and self._blocks:
            yield from self._end_block(self._blocks[-1], self._is_cut_short)

    def _add(self, event: Event) -> Iterator[Json]:
        blocks, name = self._blocks, event.name if isinstance(event, CallPiece) else None
        if name or not blocks or blocks[-1].kind is not type(event):
            if blocks:
                yield from self._end_block(blocks[-1], is_cut_short=False)
            blocks.append(Block(len(blocks), type(event), name or ""))
            yield from self._start_block(blocks[-1])
        if event.text:
            blocks[-1].pieces.append(event.text)
            yield self._delta(blocks[-1], event.text)

    @abstractmethod
    def _start(self) -> list[Json]: ...

    @abstractmethod
    def _start_block(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _end_block(self, block: Block, is_cut_short: bool) -> list[Json]: ...

    @abstractmethod
    def _finished(self) -> Json: ...
