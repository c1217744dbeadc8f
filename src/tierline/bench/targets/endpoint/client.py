"""Sends a workload to an OpenAI-compatible server, and times each request."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import msgspec

from tierline.bench.load import Failure, Load, Results, Schedule
from tierline.bench.reports.metrics import Measurement, gaps_between
from tierline.bench.targets.endpoint.address import Address
from tierline.bench.targets.endpoint.event_loop import run_interruptibly
from tierline.bench.targets.endpoint.reply import Reply, ReplyError, error_text
from tierline.bench.workloads.sample import Conversation, Sample, Turn
from tierline.errors import InputError
from tierline.runtime import ModelInfo
from tierline.version import __version__

_PROGRESS_SECONDS = 0.25
_MESSAGE_LENGTH = 300
_SPARE_BYTES, _BYTES_PER_TOKEN = 16 << 20, 16 << 10  # the most that a reply may take
_IDLE_SECONDS = 2  # under any server's own, so that no request meets a closing connection
_NOT_SENT = {"max_tokens", "seed", "end_id", "ignore_eos", "detokenize"}


@dataclass(frozen=True)
class Server:
    address: Address
    model: str
    timeout: float


def session_for(authorization: str | None, timeout: float) -> aiohttp.ClientSession:
    headers = {"content-type": "application/json", "user-agent": f"tierline/{__version__}"}
    # A compressed stream is held back in the compressor's buffer.
    headers["accept-encoding"] = "identity"
    if authorization:
        headers["authorization"] = authorization
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """No more than about the limit."""
    body = bytearray()
    while len(body) <= limit and (received := await response.content.readany()):
        body += received
    return bytes(body)


def listed_models(address: Address, timeout: float) -> dict[str, Any]:
    """Each with its context, if stated. Empty for a server that lists none."""

    async def ask() -> tuple[int, bytes]:
        async with (
            session_for(address.authorization, min(timeout, 30)) as session,
            session.get(address.url("/models"), allow_redirects=False) as response,
        ):
            return response.status, await read_body(response, _SPARE_BYTES)

    try:
        status, body = run_interruptibly(ask())
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = address.redact(str(error) or type(error).__name__)
        raise InputError(f"--endpoint: cannot reach {address.base}: {cause}") from None
    if status == 401:
        lack = "refuses the key" if address.authorization else "needs a key"
        raise InputError(f"--endpoint: {address.base} {lack}; set TIERLINE_API_KEY or --api_key")
    try:
        cards = msgspec.json.decode(body)["data"]
        return {str(card["id"]): card.get("max_model_len") for card in cards}
    except (msgspec.DecodeError, ValueError, RecursionError, LookupError, TypeError):
        return {}


def _sampling(load: Load) -> dict[str, Any]:
    """Only what was asked for, since servers refuse fields that they do not know."""
    params = load.params
    fields = params.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_SENT)
    if params.end_id is not None or params.ignore_eos:
        fields["ignore_eos"] = True
    if params.end_id not in (None, -1) and not params.ignore_eos:
        fields["stop_token_ids"] = [*params.stop_token_ids, params.end_id]
    if load.streaming:
        fields["stream_options"] = {"include_usage": True}
    return fields | {"temperature": params.temperature, "stream": load.streaming}


class EndpointLoad:
    def __init__(
        self, server: Server, model_info: ModelInfo, load: Load, results: Results, salt: str | None
    ) -> None:
        self.counted_here = self.counted_cache = 0  # requests
        self._server, self._address, self._model_info = server, server.address, model_info
        self._load, self._results = load, results
        self._fields = {"model": server.model, **_sampling(load)}
        if salt:
            self._fields["cache_salt"] = salt
        self._uncounted: list[tuple[int, list[str]]] = []  # a measurement's place, and its texts

    def run(self, conversations: Sequence[Conversation], show: Callable[[int], None]) -> None:
        if self._address.chat:
            self._texts = {n: self._text(sample) for turns in conversations for n, sample in turns}
        try:
            run_interruptibly(self._run(Schedule(conversations, self._load), show))
        finally:
            self._count_tokens()

    def _text(self, sample: Sample) -> str:
        if sample.text is not None:
            return sample.text
        return self._model_info.require_tokenizer("the chat route").decode(sample.tokens)

    async def _run(self, schedule: Schedule, show: Callable[[int], None]) -> None:
        released = asyncio.Event()

        async def converse(turns: Conversation, planned: int | None) -> None:
            await self._converse(session, schedule, turns, planned)
            schedule.release()
            released.set()

        async with (
            session_for(self._address.authorization, self._server.timeout) as session,
            asyncio.TaskGroup() as tasks,
        ):
            while True:
                for turns, planned in schedule.take(time.perf_counter_ns()):
                    tasks.create_task(converse(turns, planned))
                if schedule.finished:
                    return
                seconds = schedule.seconds_to_next(time.perf_counter_ns())
                released.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, _PROGRESS_SECONDS)):
                        await released.wait()
                show(len(self._results))

    async def _converse(
        self,
        session: aiohttp.ClientSession,
        schedule: Schedule,
        turns: Conversation,
        planned: int | None,
    ) -> None:
        chat, said = self._address.chat, list[Any]()  # messages, or tokens
        for place, turn in enumerate(turns):
            number, sample = turn
            said = said if sample.history_tokens else []
            said += [{"role": "user", "content": self._texts[number]}] if chat else sample.tokens
            body = {**self._fields, "messages" if chat else "prompt": said}
            body["max_tokens"] = sample.output_tokens
            if self._load.params.temperature:
                body["seed"] = self._load.seed_for(number) % ((1 << 31) - 1)  # what all take
            data, sent = msgspec.json.encode(body), time.perf_counter_ns()
            start = min(planned or sent, sent)
            try:
                reply = await self._ask(session, data, sample.output_tokens * self._load.params.n)
                prompt_tokens = sample.input_tokens if chat else len(said)
                answer = self._record(turn, prompt_tokens, reply, start, sent)
            except (ReplyError, aiohttp.ClientError, OSError) as error:
                self._results.fail(turns[place:], self._failure(error), start)
                return
            if place + 1 == len(turns):
                return
            if (following := turns[place + 1].sample).history_tokens:
                tokenizer = self._model_info.require_tokenizer("a row with turns")
                message = {"role": "assistant", "content": answer}
                said += [message] if chat else tokenizer.encode(answer, add_special_tokens=False)
            if planned := schedule.due(following, reply.end):
                await asyncio.sleep((planned - time.perf_counter_ns()) / 1e9)

    async def _ask(self, session: aiohttp.ClientSession, data: bytes, tokens: int) -> Reply:
        reply, room = Reply(), _SPARE_BYTES + _BYTES_PER_TOKEN * tokens
        url = self._address.url(self._address.route)
        async with session.post(url, data=data, allow_redirects=False) as response:
            if response.status != 200:
                said = error_text(await read_body(response, 1 << 16))
                raise ReplyError(f"http_{response.status}", f"HTTP {response.status}: {said}")
            whole = response.content_type == "application/json" or not self._load.streaming
            if whole and response.content_type != "text/event-stream":
                if body := (await read_body(response, room)).strip():
                    reply.take(body, time.perf_counter_ns())
                return reply
            while not reply.done and (received := await response.content.readany()):
                reply.feed(received, time.perf_counter_ns())
                if (room := room - len(received)) < 0:
                    raise ReplyError("bad_reply", "the stream goes on far past max_tokens")
        reply.close(time.perf_counter_ns())
        return reply

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, ReplyError):
            cause, message = error.failure
        elif isinstance(error, TimeoutError):
            cause, message = "timeout", f"the server sent nothing for {self._server.timeout:g} s"
        else:
            cause = "cut_short" if isinstance(error, aiohttp.ClientPayloadError) else "connection"
            message = str(error) or type(error).__name__
        return Failure(cause, " ".join(self._address.redact(message).split())[:_MESSAGE_LENGTH])

    def _record(self, turn: Turn, input_tokens: int, reply: Reply, start: int, sent: int) -> str:
        usage, texts = reply.usage, ["".join(pieces) for _, pieces in sorted(reply.pieces.items())]
        counted = _count(usage.completion_tokens)
        if reply.first_choice is None or not (texts or counted):
            raise ReplyError("empty_reply", "the server answered 200, but with no token")
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        self.counted_cache += isinstance(cached, int)
        if not counted:
            self._uncounted.append((len(self._results.measurements), texts))
        # Special tokens have no text, so a reply may have none at all.
        first = reply.chunks[0] if reply.chunks else reply.first_choice
        text = texts[0] if texts else ""
        self._results.measurements.append(
            Measurement(
                index=turn.number,
                input_tokens=_count(usage.prompt_tokens) or input_tokens,
                cached_tokens=_count(cached),
                outputs=[],
                start=start,
                first_token=first if self._load.streaming else None,
                end=reply.end,
                lag=sent - start,
                gaps=gaps_between(reply.chunks),
                counted_tokens=counted,
                text=text,
                came_whole=self._load.streaming and reply.came_whole,
            )
        )
        return text

    def _count_tokens(self) -> None:
        """For replies without usage, once the clock has stopped."""
        done, self.counted_here = self._results.measurements, len(self._uncounted)
        for place, texts in self._uncounted:
            tokenizer = self._model_info.require_tokenizer("a server that reports no usage")
            count = sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
            done[place] = replace(done[place], counted_tokens=max(1, count))


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < 1 << 31 else 0
