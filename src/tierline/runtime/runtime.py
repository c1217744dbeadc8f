"""A loaded model and its running engine."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierline.backends.interface import Cost
from tierline.config.resolve import Configuration
from tierline.core.keys import root_key
from tierline.engine.loop import StepRecord
from tierline.errors import InputError, shown
from tierline.runtime import scoring
from tierline.runtime.cache_sizing import context_cure
from tierline.runtime.generation import Generation, jobs_of
from tierline.runtime.loading import load
from tierline.runtime.model import Model
from tierline.runtime.request import GenerationRequest, scheduler_requests
from tierline.runtime.stats import Stats, take_stats


class Runtime:
    """Its methods may be called on any thread. On the engine's own thread, which is where
    callbacks run, use only those that never wait: `refusal`, `prepare`, `submit` and `stats`.
    """

    def __init__(self, config: Configuration, model: Model, seq_len: int | None = None) -> None:
        """`seq_len` is the default of `max_seq_len`, where the caller knows its longest request."""
        self._parts = parts = load(config, model, seq_len)
        self.model, self.loaded = model, parts.loaded
        self._thread, self._workers = parts.thread, parts.workers
        self._process, self._stopped = os.getpid(), False
        self._request_ids = itertools.count()
        seed = self.loaded.settings.seed
        self._seed = secrets.randbits(64) if seed is None else seed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close(hurry=isinstance(error, KeyboardInterrupt))

    def refusal(self, prompt_tokens: int, output_tokens: int = 1) -> str | None:
        """Why a request of this size can never run, if it cannot."""
        loaded, total = self.loaded, prompt_tokens + output_tokens
        settings, tier = loaded.settings, loaded.primary_tier
        size = f"a prompt of {prompt_tokens} tokens with {output_tokens} more for its output"
        if total > loaded.max_seq_len and loaded.max_seq_len == tier.longest_request:
            return (
                f"{size} does not fit the KV cache, which holds {loaded.max_seq_len} tokens;"
                f" {context_cure(loaded.config, tier)}"
            )
        if total > loaded.max_seq_len:
            return f"{size} is over max_seq_len ({loaded.max_seq_len}); shorten it or raise that"
        if prompt_tokens > settings.max_num_tokens and not settings.enable_chunked_prefill:
            return (
                f"a prompt of {prompt_tokens} tokens is over max_num_tokens"
                f" ({settings.max_num_tokens}); raise that, or set enable_chunked_prefill"
            )
        return None

    def check_priority(self, priority: object) -> None:
        if type(priority) is not int:
            raise InputError(f"priority must be a whole number, not {shown(priority)}")
        if priority and not self.loaded.settings.has_priorities:
            raise InputError(
                f"priority is {priority}, which needs scheduling_policy to be priority"
            )

    def prepare(self, request: GenerationRequest) -> Generation:
        """Does the caller's share of the work. Nothing runs until `submit`."""
        settings, params = self.loaded.settings, request.params
        reasoning = request.turn.reasoning if request.turn else None
        if params.thinking_token_budget is not None and not request.turn:
            reasoning = self.model.chat().watch_after(request.tokens)
        shares = request.use_cache and settings.kv_cache_config.enable_block_reuse
        choices = scheduler_requests(
            request,
            ids=self._request_ids,
            max_seq_len=self.loaded.max_seq_len,
            stop_tokens=self.model.stop_tokens(params),
            root=root_key(self._parts.identity, request.cache_salt) if shares else None,
        )
        return Generation(
            request,
            choices,
            seeds=[self._seed_for(params.seed, choice.id, i) for i, choice in enumerate(choices)],
            tokenizer=self.model.tokenizer,
            stream_interval=settings.stream_interval,
            abort=self._thread.abort,
            refusal=self.refusal(len(request.tokens), max(1, params.min_tokens)),
            bad_words=self.model.bad_words(tuple(params.bad_words)) if params.bad_words else None,
            reasoning=reasoning,
        )

    def submit(self, generations: Sequence[Generation]) -> None:
        """They arrive together. One that can never run ends at once, with its refusal as its error.

        Raises EngineError if the engine has failed or stopped.
        """
        self._thread.submit(jobs_of(generations))

    def logits_of(self, tokens: Sequence[int], first: int) -> NDArray[np.float32]:
        """A row after each token from `first` on, but the last.

        It overwrites the first tier, so it is for a Runtime that gets no requests.
        """
        return scoring.logits_of(self._parts, self.model.vocab_size, tokens, first)

    def reset_prefix_cache(self) -> None:
        """Forgets every prefix in the first tier and the host tier."""
        self._thread.call(self._thread.engine.forget)

    @property
    def failure(self) -> str | None:
        """Why the engine has died, if it has."""
        return self._thread.failure

    def seconds_without_progress(self) -> float:
        """For how long there has been work, but no step has ended."""
        return self._thread.seconds_without_progress()

    def stats(self) -> Stats:
        """Waits for nothing, so it answers for an engine that is stalled or closed too."""
        return take_stats(self._parts)

    def reset_counters(self) -> None:
        """Sets `Stats.counters` back to zero, between two steps."""
        if self._stopped:
            self._thread.engine.reset_counters()
        else:
            self._thread.call(self._thread.engine.reset_counters)

    def observe_steps(self, observer: Callable[[StepRecord], None]) -> None:
        """From the next step on, the observer is called after each, on the engine's thread."""
        self._thread.call(partial(self._thread.engine.observers.append, observer))

    def take_profiles(self) -> list[list[Cost]]:
        """Each worker's costs since the last call. Nothing is measured before the first."""
        return self._thread.call(self._workers.take_profiles)

    def on_stop_signal(self, stop: Callable[[], None]) -> None:
        """A signal to workers that this process started then calls `stop`, and they work on."""
        self._workers.when_told_to_stop(stop)

    def stop(self) -> None:
        """Aborts every request, and takes no more. `close` must still follow."""
        self._thread.stop()
        self._stopped = True

    def close(self, hurry: bool = False) -> None:
        """Stops, and flushes the stores, in a hurry for a moment only. May be repeated."""
        if os.getpid() == self._process:
            self.stop()
            self._workers.close(hurry)
            if remote := self._parts.remote:
                remote.look_ups.close()
                remote.store.close()

    def _seed_for(self, seed: int | None, request_id: int, choice: int) -> int:
        """Each of a request's choices draws from a stream of its own."""
        key = (self._seed, request_id) if seed is None else (seed, choice)
        return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")
