"""Runs a prepared request on the engine."""

import asyncio
from collections import Counter
from functools import partial

from tierline.errors import InputError
from tierline.outputs import RequestOutput
from tierline.runtime import Cursor, GenerationRequest
from tierline.server.errors import ApiError, client_left
from tierline.server.metrics import ChoiceTimer
from tierline.server.preprocess import PreparedRequest, unenforceable
from tierline.server.recording import Served
from tierline.server.service import SHUTTING_DOWN, Service
from tierline.text.grammar.compiler import Guide, masks_of


class RunningRequest:
    """Start it, read its outputs, and close it in any case."""

    def __init__(self, service: Service, prepared: PreparedRequest, arrived_ns: int) -> None:
        self._service, self._prepared, self._arrived_ns = service, prepared, arrived_ns
        self._changed = asyncio.Event()
        self._cursors: list[Cursor] = []
        self._generated = Counter[int]()  # by prompt, in its longest choice
        self.is_abandoned = False

    async def start(self) -> None:
        mask, runtime = await self._first_mask(), self._service.runtime
        indices = range(len(self._prepared.prompts))
        generations = [runtime.prepare(self._request_for(index, mask)) for index in indices]
        runtime.submit(generations)
        self._cursors = [Cursor(generation, only_new=True) for generation in generations]

    async def next_outputs(self) -> list[tuple[int, RequestOutput]]:
        """Each with the index of its prompt."""
        await self._changed.wait()
        self._changed.clear()
        outputs = []
        for prompt, cursor in enumerate(self._cursors):
            if output := cursor.advance():
                if self._service.recorder:
                    lengths = (len(choice.token_ids) for choice in output.outputs)
                    self._generated[prompt] += max(lengths, default=0)
                self._check(output)
                outputs.append((prompt, output))
        return outputs

    async def all_outputs(self) -> list[RequestOutput]:
        """For a request that does not stream."""
        outputs: dict[int, RequestOutput] = {}
        while len(outputs) < len(self._cursors):
            outputs.update(await self.next_outputs())
        return [outputs[index] for index in sorted(outputs)]

    def abandon(self) -> None:
        """Whoever waits for it gets an error."""
        self.is_abandoned = True
        for cursor in self._cursors:
            cursor.generation.abort()
        if self._prepared.grammar:
            self._prepared.grammar.close()

    def close(self) -> None:
        self.abandon()
        if self._cursors and (recorder := self._service.recorder):
            salt = self._prepared.request.cache_salt
            for index, tokens in enumerate(self._prepared.prompts):
                recorder.record(Served(self._arrived_ns, tokens, salt, self._generated[index]))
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
            if not self.is_abandoned:
                raise unenforceable(self._prepared.grammar_param, error) from None
        if self.is_abandoned:
            raise client_left()
        return mask

    def _request_for(self, index: int, mask: bytes) -> GenerationRequest:
        """One grammar serves all prompts, so their choices are numbered through."""
        service, prepared = self._service, self._prepared
        tokens, grammar, n = prepared.prompts[index], prepared.grammar, prepared.params.n
        return GenerationRequest(
            tokens,
            prepared.params,
            streaming=prepared.request.stream,
            on_progress=partial(service.wake, self._changed),
            cache_salt=prepared.request.cache_salt,
            priority=prepared.request.priority or 0,
            guides=[Guide(grammar, index * n + i, [mask]) for i in range(n)] if grammar else (),
            turn=prepared.turn,
            make_observer=partial(ChoiceTimer, service.metrics, len(tokens), self._arrived_ns),
        )

    def _check(self, output: RequestOutput) -> None:
        if self.is_abandoned:
            raise client_left()
        if output.error:
            # While the engine lives, an error comes from the request's own grammar or penalties.
            raise ApiError(output.error, status=503 if self._service.runtime.failure else 400)
        for choice in output.outputs:
            if choice.finish_reason == "abort":
                raise ApiError(SHUTTING_DOWN, status=503)
