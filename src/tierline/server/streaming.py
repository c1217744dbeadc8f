"""Sends a reply over HTTP, whole or as server-sent events."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tierline.server.errors import ApiError
from tierline.server.parsing import without_line_separators
from tierline.server.reply import Reply
from tierline.server.request_log import RequestLog
from tierline.server.running import RunningRequest
from tierline.server.schemas import Json
from tierline.server.service import Service

_PIECE_BYTES = 1 << 16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_STILL_HERE = b":\n\n"  # a comment, which keeps a client from timing out while a call is written
_encode = msgspec.json.Encoder().encode


def _events(chunks: Iterable[Json], named: bool = False) -> bytes:
    if named:
        each = [b"event: %b\ndata: %b\n\n" % (c["type"].encode(), _encode(c)) for c in chunks]
    else:
        each = [b"data: %b\n\n" % _encode(chunk) for chunk in chunks]
    return without_line_separators(b"".join(each))


async def _send_body(send: Send, data: bytes, last: bool = False) -> None:
    """In pieces, so that what a client leaves unread waits here and not in the transport."""
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        more = not last or end < len(data)
        await send({"type": "http.response.body", "body": data[start:end], "more_body": more})


class GenerationResponse(Response):
    """A slow client gets fewer and larger chunks; nothing queues up for it."""

    def __init__(self, service: Service, reply: Reply, log: RequestLog) -> None:
        super().__init__()
        self._reply, self._prepared, self._log = reply, reply.prepared, log
        self._running = RunningRequest(service, reply.prepared, log.arrived_ns)
        log.reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            await self._running.start()
            await (self._stream(send) if self._prepared.request.stream else self._answer(send))
        finally:
            watcher.cancel()
            self._running.close()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._running.abandon()

    async def _stream(self, send: Send) -> None:
        reply, unfinished = self._reply, len(self._prepared.prompts)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while unfinished:
                for prompt, output in await self._running.next_outputs():
                    await self._send_chunks(send, reply.chunks(prompt, output))
                    unfinished -= output.finished
            last = reply.last_chunks()
        except Exception as error:
            self._log.error = ApiError.of(error)
            last = reply.error_chunks(self._log.error)
        end = b"" if reply.names_events else b"data: [DONE]\n\n"
        await _send_body(send, _events(last, reply.names_events) + end, last=True)

    async def _send_chunks(self, send: Send, chunks: Iterator[Json]) -> None:
        if self._reply.names_events:
            await _send_body(send, _events(chunks, named=True) or _STILL_HERE)
        elif self._prepared.spellings is None:
            await _send_body(send, _events(chunks))
        else:  # scores can be many, so they are written a choice at a time, away from the loop
            while not self._running.is_abandoned and (
                data := await asyncio.to_thread(_events, islice(chunks, 1))
            ):
                await _send_body(send, data)

    async def _answer(self, send: Send) -> None:
        outputs = await self._running.all_outputs()

        def render() -> bytes:
            return _encode(self._reply.whole(outputs))

        body = await asyncio.to_thread(render) if self._prepared.spellings else render()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(send, body, last=True)
