"""The class that a program holds."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tierline.config.resolve import from_mapping, resolve
from tierline.config.retention import KvCacheRetentionConfig
from tierline.config.sampling import SamplingParams
from tierline.config.settings import Settings
from tierline.errors import EngineError, InputError
from tierline.llm.arguments import (
    Params,
    Priorities,
    Prompt,
    Retentions,
    Salts,
    as_list,
    check_salt,
    for_each,
    params_for_each,
    read_prompt,
    read_retention,
    take_salt,
)
from tierline.llm.chat import conversations, with_parts
from tierline.llm.grammars import Grammars
from tierline.logs import show_logs
from tierline.outputs import RequestOutput
from tierline.progress import progress_bar
from tierline.runtime import Generation, GenerationRequest, Model, Runtime
from tierline.text.chat.template import Message
from tierline.text.chat.turns import Turn
from tierline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _close(runtime: Runtime, grammars: Grammars) -> None:
    def close() -> None:
        runtime.close()
        grammars.close()

    # The collector may run on one of the runtime's threads, which cannot wait for the others.
    if threading.current_thread().name.startswith("tierline-"):
        threading.Thread(target=close, daemon=False).start()
    else:
        close()


class LLM:
    """A loaded model. Its methods may be called from several threads, and share one batch."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        show_logs()
        config = resolve(from_mapping({"model": model, **settings}, "LLM()"))
        runtime = Runtime(config, Model(config.settings))
        self._runtime: Runtime | None = runtime
        self._settings = runtime.loaded.settings
        self._grammars = Grammars()
        self._stop = weakref.finalize(self, _close, runtime, self._grammars)

    @property
    def settings(self) -> Settings:
        """A copy of the settings in effect."""
        return self._settings.model_copy(deep=True)

    def get_tokenizer(self) -> Tokenizer:
        return self._running().model.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """Those that apply to whatever a request leaves out."""
        return SamplingParams(**self._running().model.sampling_defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        cache_salt: Salts = None,
        kv_cache_retention_config: Retentions = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order.

        A prompt that is too long gets a result with `error` set while the others run. If that holds
        for all of them, the error is raised.
        """
        per_request = cache_salt, kv_cache_retention_config, priority
        return self._wait(self._start(as_list(prompts), sampling_params, *per_request), use_tqdm)

    def generate_async(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        streaming: bool = True,
        *,
        cache_salt: str | None = None,
        kv_cache_retention_config: KvCacheRetentionConfig | None = None,
        priority: int | None = None,
    ) -> Generation:
        """Starts a request and returns at once."""
        per_request = cache_salt, kv_cache_retention_config, priority
        [generation] = self._start([prompt], sampling_params, *per_request, streaming=streaming)
        # The engine stops when the LLM is collected, which must wait for this generation.
        weakref.finalize(generation, lambda owner: None, self)
        return generation

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        documents: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        cache_salt: Salts = None,
        kv_cache_retention_config: Retentions = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        model = self._running().model
        chat, tokenizer = model.chat(chat_template), model.require_tokenizer("chat")
        each = conversations(
            messages,
            tool_choice,
            tools=tools or (),
            parallel_calls=parallel_tool_calls,
            documents=documents or (),
            effort=reasoning_effort,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template_values=chat_template_kwargs or {},
        )
        turns = list(map(chat.turn, each, params_for_each(sampling_params, len(each))))
        prompts = [
            {"prompt": turn.prompt, "prompt_token_ids": tokenizer.encode(turn.prompt, False)}
            for turn in turns
        ]
        per_request = cache_salt, kv_cache_retention_config, priority
        generations = self._start(prompts, [turn.params for turn in turns], *per_request, turns)
        return list(map(with_parts, self._wait(generations, use_tqdm), turns))

    def reset_prefix_cache(self) -> None:
        """Forgets every prefix in the first tier and the host tier."""
        self._running().reset_prefix_cache()

    def shutdown(self) -> None:
        """Aborts what is running, flushes the disk tier and frees the model. May be repeated."""
        self._stop()
        self._runtime = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._runtime:
            self._runtime.__exit__(kind, error, traceback)
        self.shutdown()

    def _running(self) -> Runtime:
        if self._runtime is None:
            raise EngineError("this LLM has been shut down")
        return self._runtime

    def _wait(self, generations: Sequence[Generation], use_tqdm: bool) -> list[RequestOutput]:
        runtime, results = self._runtime, []
        try:
            with progress_bar("Generating", len(generations), use_tqdm) as show:
                for generation in generations:
                    results.append(generation.result())
                    show(len(results))
        finally:
            for generation in generations:
                generation.abort()
        failure = runtime.failure if runtime else None
        if failure and any(result.error == failure for result in results):
            raise EngineError(failure)
        return results

    def _start(
        self,
        prompts: list[Any],
        params: Params,
        salts: Salts,
        retentions: Retentions,
        priorities: Priorities,
        turns: Sequence[Turn] = (),
        streaming: bool = False,
    ) -> list[Generation]:
        """Checks every prompt before it submits any."""
        runtime = self._running()
        requests, refusals = [], {}
        each_salt = for_each(salts, len(prompts), "values of cache_salt")
        each_retention = for_each(retentions, len(prompts), "retention configs")
        each_priority = for_each(
            0 if priorities is None else priorities, len(prompts), "priorities"
        )
        for index, given in enumerate(params_for_each(params, len(prompts))):
            try:
                prompt, salt = take_salt(prompts[index], each_salt[index])
                check_salt(salt)
                runtime.check_priority(priority := each_priority[index])
                retention = read_retention(each_retention[index])
                completed = runtime.model.complete(given)
                text, tokens = read_prompt(runtime.model, prompt, completed.add_special_tokens)
            except InputError as error:
                raise InputError(f"request {index}: {error}" if index else str(error)) from None
            request = GenerationRequest(
                tokens,
                completed,
                text,
                streaming,
                cache_salt=salt,
                retention=retention,
                priority=priority,
                turn=turns[index] if turns else None,
            )
            requests.append(request)
            if reason := runtime.refusal(len(tokens), max(1, completed.min_tokens)):
                refusals[index] = reason
        if refusals and len(refusals) == len(prompts):
            raise InputError(refusals[0])
        for index, reason in refusals.items():
            logger.warning("Request %d is refused: %s", index, reason)
        generations: list[Generation] = []
        for group in self._grammars.in_groups(requests, runtime.model):
            generations += (started := list(map(runtime.prepare, group)))
            runtime.submit(started)
            if len(generations) < len(requests):
                self._wait(started, use_tqdm=False)
        return generations
