"""A request on its way through the engine, to wait for or to stream."""

import asyncio
import contextlib
import copy
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

from tierline.core.request import Request
from tierline.engine.job import Job, Update
from tierline.engine.thinking_budget import ThinkingBudget
from tierline.outputs import RequestOutput
from tierline.runtime.completion import Completion, Offsets
from tierline.runtime.request import ChoiceObserver, GenerationRequest
from tierline.text.bad_words import BadWords
from tierline.text.chat.thinking import ReasoningWatch
from tierline.text.detokenizer import Detokenizer
from tierline.text.tokenizer import Tokenizer


class Generation:
    """Await it, iterate over it (with `for` or `async for`), or call `result`.

    Each output holds everything so far, so a slow reader skips ahead and nothing piles up. A reader
    that is cancelled, or leaves its loop early, aborts the request.
    """

    def __init__(
        self,
        request: GenerationRequest,
        choices: Sequence[Request],
        seeds: Sequence[int],
        tokenizer: Tokenizer | None,
        stream_interval: int,
        abort: Callable[[Sequence[int]], None],
        refusal: str | None,
        bad_words: BadWords | None,
        reasoning: ReasoningWatch | None,
    ) -> None:
        """`Runtime.prepare` makes it."""
        params, turn = request.params, request.turn
        make_check, kept = (turn.make_stop_check, turn.markers.values()) if turn else (None, ())
        self.request_id = choices[0].id
        self._request, self._choices, self._seeds = request, choices, seeds
        self._abort, self._refusal = abort, refusal
        self._bad_words, self._reasoning = bad_words, reasoning
        self._interval = stream_interval if request.streaming else None
        self._changed = threading.Condition()
        self._version = 0  # counts the outputs that readers were told of
        self._wakers = [request.on_progress] if request.on_progress else []
        self._open = params.n
        tokenizer, skip = tokenizer if params.detokenize else None, params.skip_special_tokens
        at_start = Detokenizer(tokenizer, request.tokens, skip, kept) if tokenizer else None
        self._completions = [
            Completion(i, params, tokenizer, copy.copy(at_start), make_check and make_check())
            for i in range(params.n)
        ]

    @property
    def finished(self) -> bool:
        return self._open == 0

    @property
    def steps(self) -> list[int]:
        """For each choice, how many steps have given it tokens."""
        return [choice.steps for choice in self._choices]

    def abort(self) -> None:
        """Ends the request after the running step. What it has generated stays readable."""
        if not self.finished:
            self._abort([choice.id for choice in self._choices])

    def result(self, timeout: float | None = None) -> RequestOutput:
        with self._changed:
            if not self._changed.wait_for(lambda: self.finished, timeout):
                raise TimeoutError(f"request {self.request_id} is still running")
            return self._output(self._request.tokens.tolist(), [Offsets()] * len(self._choices))

    def __iter__(self) -> Iterator[RequestOutput]:
        cursor = Cursor(self)
        try:
            while not cursor.at_end:
                with self._changed:
                    output = self._changed.wait_for(cursor.advance)
                if output:
                    yield output
        finally:
            self.abort()

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

        cursor = Cursor(self)
        with self._changed:
            self._wakers.append(wake)
        try:
            while not cursor.at_end:
                if output := cursor.advance():
                    yield output
                else:
                    await changed.wait()
                    changed.clear()
        finally:
            with self._changed:
                self._wakers.remove(wake)
            self.abort()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        async def finish() -> RequestOutput:
            async for _ in self:
                pass
            return self.result()

        return finish().__await__()

    @property
    def _is_scoring_prompt(self) -> bool:
        """The first choice does that, and another may have a token sooner."""
        first = self._completions[0]
        return self._choices[0].scores_prompt and not (first.token_ids or first.finish_reason)

    def _jobs(self) -> list[Job]:
        """There are none if it is refused, which ends it here."""
        request, jobs = self._request, []
        for index, (choice, seed) in enumerate(zip(self._choices, self._seeds, strict=True)):
            guide = request.guides[index] if request.guides else None
            job = Job(choice, request.params, seed, partial(self._on_update, index), guide)
            job.bad_words = self._bad_words
            if self._reasoning and (budget := request.params.thinking_token_budget) is not None:
                job.thinking_budget = ThinkingBudget(self._reasoning, budget, choice)
            if request.make_observer:
                _attach(request.make_observer(), job)
            if self._refusal:
                job.listener(Update(finish_reason="error", error=self._refusal))
            else:
                jobs.append(job)
        return jobs

    def _on_update(self, index: int, update: Update) -> bool:
        completion = self._completions[index]
        with self._changed:
            completion.take(update)
            count, done = len(completion.token_ids), completion.finish_reason is not None
            self._open -= done
            due = self._interval and update.token is not None and (count - 1) % self._interval == 0
            if not (self.finished or due):
                return done
            self._version += 1
            self._changed.notify_all()
            wakers = list(self._wakers)
        for wake in wakers:
            wake()
        return done

    def _output(
        self, prompt: list[int], offsets: Sequence[Offsets], only_new: bool = False
    ) -> RequestOutput:
        scores = self._completions[0].prompt_logprobs
        if not only_new:
            scores = list(scores)
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._request.prompt,
            prompt_token_ids=prompt,
            prompt_logprobs=None if self._request.params.prompt_logprobs is None else scores,
            outputs=[
                completion.output(since, only_new)
                for completion, since in zip(self._completions, offsets, strict=True)
            ],
            finished=self.finished,
            num_cached_tokens=self._choices[0].cached_tokens or 0,
            error=next((c.error for c in self._completions if c.error), None),
        )


class Cursor:
    """Reads a generation without waiting. Each reader has its own."""

    def __init__(self, generation: Generation, only_new: bool = False) -> None:
        """With `only_new`, an output's text, tokens and scores are those since the last output.

        Reading then takes no longer as they grow. No output comes before the prompt is scored.
        """
        self.generation, self._only_new = generation, only_new
        self.at_end = False
        self._prompt: list[int] = []
        self._offsets = [Offsets()] * len(generation._choices)
        self._seen = 0

    def advance(self) -> RequestOutput | None:
        """None if there is nothing new."""
        generation = self.generation
        if generation._version == self._seen or (self._only_new and generation._is_scoring_prompt):
            return None
        self._prompt = self._prompt or generation._request.tokens.tolist()
        with generation._changed:
            output = generation._output(self._prompt, self._offsets, self._only_new)
            self._seen = generation._version
        self._offsets = list(map(Offsets.after, self._offsets, output.outputs))
        self.at_end = output.finished
        return output


def jobs_of(generations: Sequence[Generation]) -> list[Job]:
    return [job for generation in generations for job in generation._jobs()]


def _attach(observer: ChoiceObserver, job: Job) -> None:
    listener = job.listener

    def on_update(update: Update) -> bool:
        if update.token is not None:
            observer.on_token()
        if done := listener(update):
            job.listener = listener  # breaks the cycle, so that the request is freed at once
            observer.on_finish(update.finish_reason or "stop", job.queued_ns, job.started_ns)
        return done

    job.listener = on_update
