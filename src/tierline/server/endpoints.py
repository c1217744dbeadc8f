"""The routes that take a JSON body, and the protocol that translates each."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from tierline.server.anthropic import requests as anthropic
from tierline.server.anthropic.schemas import CountRequest, MessagesRequest
from tierline.server.openai import requests as openai
from tierline.server.openai import schemas
from tierline.server.reply import Reply
from tierline.server.responses import requests as responses
from tierline.server.responses.schemas import ResponsesRequest
from tierline.server.schemas import Json, Request, Sampling
from tierline.server.service import Caller

# A body up to this size is prepared on the event loop, where it cannot wait behind a large one.
_SMALL_BODY = 1 << 13
# Tokenising takes up to 500 times a text's size in memory, so bodies over this take turns.
_LARGE_BODY = 1 << 18


class Endpoint(NamedTuple):
    kind: type[Request]
    translate: Callable[[Caller, Any], Reply | Json]  # gives a reply to generate, or the answer

    def prepare(self, caller: Caller, body: bytes) -> "Reply | Json | asyncio.Future[Reply | Json]":
        """What may take a while goes to another thread."""
        service, loop = caller.service, asyncio.get_running_loop()
        parse = service.parser.parse
        if len(body) > _SMALL_BODY:
            worker = service.bulk_worker if len(body) > _LARGE_BODY else service.medium_worker
            return loop.run_in_executor(
                worker, lambda: self.translate(caller, parse(body, self.kind))
            )
        request = parse(body, self.kind)
        if not isinstance(request, Sampling) or request.is_quick():
            return self.translate(caller, request)
        return loop.run_in_executor(None, self.translate, caller, request)


def _rendering(kind: type[Request], translate: Callable[[Caller, Any], Reply]) -> Endpoint:
    """vllm-router asks for a request's tokens, to find the replica that has their prefix."""

    def render(caller: Caller, request: Request) -> Any:
        reply = translate(caller, request)
        if grammar := reply.prepared.grammar:
            grammar.close()
        head = {"request_id": reply.id, "model": reply.prepared.model}
        each = [head | {"token_ids": tokens.tolist()} for tokens in reply.prepared.prompts]
        return each if kind is schemas.CompletionRequest else each[0]

    return Endpoint(kind, render)


ENDPOINTS = {
    "/v1/completions": Endpoint(schemas.CompletionRequest, openai.completion),
    "/v1/chat/completions": Endpoint(schemas.ChatRequest, openai.chat),
    "/v1/responses": Endpoint(ResponsesRequest, responses.response),
    "/v1/messages": Endpoint(MessagesRequest, anthropic.message),
    "/v1/messages/count_tokens": Endpoint(CountRequest, anthropic.count_tokens),
    "/v1/completions/render": _rendering(schemas.CompletionRequest, openai.completion),
    "/v1/chat/completions/render": _rendering(schemas.ChatRequest, openai.chat),
    "/v1/responses/render": _rendering(ResponsesRequest, responses.response),
    "/tokenize": Endpoint(schemas.TokenizeRequest, openai.tokenize),
    "/detokenize": Endpoint(schemas.DetokenizeRequest, openai.detokenize),
}
