"""Runs a prepared request on the engine, and sends its reply."""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tierline.errors import InputError
from tierline.outputs import RequestOutput
from tierline.runtime import Cursor, GenerationRequest
from tierline.server.errors import ApiError, client_left
from tierline.server.metrics import ChoiceTimer
from tierline.server.openai.replies import Json, Reply
from tierline.server.preprocess import PreparedRequest, unenforceable
from tierline.server.service import SHUTTING_DOWN, Service
from tierline.text.grammar.compiler import Guide, masks_of

_PIECE_BYTES = 1 << 16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = msgspec.json.Encoder().encode


def _events(chunks: Iterable[Json]) -> bytes:
    data = b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
    if not data.isascii():  # some clients split lines at these too
        for mark in "\x85\u2028\u2029":
            data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return data


async def _send_body(send: Send, data: bytes, last: bool = False) -> None:
    """In pieces, so that what a client leaves unread waits here and not in the transport."""
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        more = not last or end < len(data)
        await send({"type": "http.response.body", "body": data[start:end], "more_body": more})


class GenerationResponse(Response):
    """A slow client gets fewer and larger chunks; nothing queues up for it."""

    def __init__(self, service: Service, prepared: PreparedRequest, arrived_ns: int) -> None:
        super().__init__()
        self._service, self._prepared, self._arrived_ns = service, prepared, arrived_ns
        self._changed = asyncio.Event()
        self._cursors: list[Cursor] = []
        self._left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            self._submit(await self._first_mask())
            await (self._stream(send) if self._prepared.request.stream else self._answer(send))
        finally:
            watcher.cancel()
            self._abort()
            self._cursors.clear()

    async def _first_mask(self) -> bytes:
        """Compiles the grammar, if there is one."""
        if self._prepared.grammar is None:
            return b""
        compiled = self._prepared.grammar.compile()
        try:
            await asyncio.wrap_future(compiled)
            [mask] = masks_of(compiled)
        except InputError as error:
            if not self._left:
                raise unenforceable(self._prepared.grammar_param, error) from None
        if self._left:
            raise client_left()
        return mask

    def _submit(self, mask: bytes) -> None:
        runtime, indices = self._service.runtime, range(len(self._prepared.prompts))
        generations = [runtime.prepare(self._request_for(index, mask)) for index in indices]
        runtime.submit(generations)
        self._cursors = [Cursor(generation, only_new=True) for generation in generations]

    def _request_for(self, index: int, mask: bytes) -> GenerationRequest:
        """One grammar serves all prompts, so their choices are numbered through."""
        service, prepared = self._service, self._prepared
        tokens, grammar, n = prepared.prompts[index].tokens, prepared.grammar, prepared.params.n
        return GenerationRequest(
            tokens,
            prepared.params,
            streaming=prepared.request.stream,
            on_progress=partial(service.wake, self._changed),
            cache_salt=prepared.request.cache_salt,
            priority=prepared.request.priority or 0,
            guides=[Guide(grammar, index * n + i, [mask]) for i in range(n)] if grammar else (),
            make_stop_check=prepared.make_stop_check,
            make_observer=partial(ChoiceTimer, service.metrics, len(tokens), self._arrived_ns),
        )

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._abort()

    def _abort(self) -> None:
        for cursor in self._cursors:
            cursor.generation.abort()
        if self._prepared.grammar:
            self._prepared.grammar.close()

    async def _next_outputs(self) -> list[tuple[int, RequestOutput]]:
        await self._changed.wait()
        self._changed.clear()
        outputs = []
        for prompt, cursor in enumerate(self._cursors):
            if output := cursor.advance():
                self._check(output)
                outputs.append((prompt, output))
        return outputs

    def _check(self, output: RequestOutput) -> None:
        if self._left:
            raise client_left()
        if output.error:
            # While the engine lives, an error comes from the request's own grammar or penalties.
            raise ApiError(output.error, status=503 if self._service.runtime.failure else 400)
        for choice in output.outputs:
            if choice.finish_reason == "abort":
                raise ApiError(SHUTTING_DOWN, status=503)

    async def _stream(self, send: Send) -> None:
        reply, unfinished = Reply(self._prepared), len(self._cursors)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while unfinished:
                for prompt, output in await self._next_outputs():
                    await self._send_chunks(send, reply.chunks(prompt, output))
                    unfinished -= output.finished
            last = reply.last_chunks()
        except Exception as error:
            last = [ApiError.of(error).body()]
        await _send_body(send, _events(last) + b"data: [DONE]\n\n", last=True)

    async def _send_chunks(self, send: Send, chunks: Iterator[Json]) -> None:
        if self._prepared.spellings is None:
            await _send_body(send, _events(chunks))
            return
        # Scores can be many, so they are written a choice at a time, away from the event loop.
        while not self._left and (data := await asyncio.to_thread(_events, islice(chunks, 1))):
            await _send_body(send, data)

    async def _answer(self, send: Send) -> None:
        outputs: dict[int, RequestOutput] = {}
        while len(outputs) < len(self._cursors):
            outputs.update(await self._next_outputs())

        def render() -> bytes:
            return _encode(Reply(self._prepared).whole(outputs[index] for index in sorted(outputs)))

        body = await asyncio.to_thread(render) if self._prepared.spellings else render()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(send, body, last=True)
