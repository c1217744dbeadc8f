"""The Python API."""

import logging
import os
import threading
import weakref
from array import array
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, Self, TypeAlias

from tierline.config.resolve import from_mapping, resolve
from tierline.config.retention import KvCacheRetentionConfig
from tierline.config.sampling import SamplingParams
from tierline.config.settings import Settings
from tierline.errors import EngineError, InputError, shown
from tierline.logs import show_logs
from tierline.outputs import RequestOutput
from tierline.progress import progress_bar
from tierline.runtime import Generation, GenerationRequest, Model, Runtime
from tierline.text import conversation
from tierline.text.chat import ChatTemplate, Message
from tierline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Salts: TypeAlias = str | Sequence[str | None] | None
Priorities: TypeAlias = int | Sequence[int] | None
Retentions: TypeAlias = KvCacheRetentionConfig | Sequence[KvCacheRetentionConfig | None] | None


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Number) else items


def _for_each(given: Any, count: int, name: str) -> list[Any]:
    several = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    each = list(given) if several else [given] * count
    if len(each) != count:
        raise InputError(f"there are {count} prompts but {len(each)} {name}")
    return each


def _params_for_each(params: Params, count: int) -> list[SamplingParams]:
    each = _for_each(SamplingParams() if params is None else params, count, "sampling_params")
    if not all(isinstance(item, SamplingParams) for item in each):
        raise InputError(f"sampling_params must be a SamplingParams, not {shown(params)}")
    return each


def _take_salt(prompt: Any, salt: Any) -> tuple[Any, Any]:
    """vLLM has the salt in the prompt, and TensorRT-LLM beside it."""
    if not (isinstance(prompt, Mapping) and "cache_salt" in prompt):
        return prompt, salt
    rest = dict(prompt)
    inner = rest.pop("cache_salt")
    if inner is not None and salt is not None and inner != salt:
        raise InputError("the prompt and the call give different values of cache_salt; keep one")
    return rest, salt if inner is None else inner


def _check_salt(salt: object) -> None:
    if not (salt is None or (isinstance(salt, str) and salt)):
        # A salt may be a secret, so it is never shown.
        kind = "an empty one" if salt == "" else type(salt).__name__
        raise InputError(f"cache_salt must be a string, not {kind}; use None for no salt")


def _read_retention(config: object) -> KvCacheRetentionConfig | None:
    if isinstance(config, Mapping):
        return KvCacheRetentionConfig(**{str(key): value for key, value in config.items()})
    if config is None or isinstance(config, KvCacheRetentionConfig):
        return config
    raise InputError(
        f"kv_cache_retention_config must be a KvCacheRetentionConfig, not {shown(config)}"
    )


def _close(runtime: Runtime) -> None:
    # The collector may run on one of the runtime's threads, which cannot wait for the others.
    if threading.current_thread().name.startswith("tierline-"):
        threading.Thread(target=runtime.close, daemon=False).start()
    else:
        runtime.close()


def _read_prompt(model: Model, prompt: Any, add_special: bool) -> tuple[str | None, "array[int]"]:
    text = None
    if isinstance(prompt, Mapping) and prompt and set(prompt) <= {"prompt", "prompt_token_ids"}:
        text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
        prompt = text if tokens is None else tokens
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InputError(
            "a prompt is a string, a list of token ids, or a dict with just prompt or"
            f" prompt_token_ids and perhaps cache_salt, not {shown(prompt)}"
        )
    return prompt if isinstance(prompt, str) else text, model.prompt_tokens(prompt, add_special)


def _render(
    template: ChatTemplate, source: str | None, messages: Sequence[Any], values: Mapping[str, Any]
) -> str:
    """With tools or calls, this is the server's prompt. Without, it is the template's alone."""
    source = source or template.source(bool(values["tools"]))
    has_calls = any(isinstance(item, Mapping) and item.get("tool_calls") for item in messages)
    if source and messages and (values["tools"] or has_calls):
        return conversation.render(template, source, messages, values)
    return template.render(messages, source, values)


class LLM:
    """A loaded model. Its methods may be called from several threads, and share one batch."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        show_logs()
        config = resolve(from_mapping({"model": model, **settings}, "LLM()"))
        runtime = Runtime(config, Model(config.settings))
        self._runtime: Runtime | None = runtime
        self._settings = runtime.loaded.settings
        self._stop = weakref.finalize(self, _close, runtime)

    @property
    def settings(self) -> Settings:
        """A copy of the settings in effect."""
        return self._settings.model_copy(deep=True)

    def get_tokenizer(self) -> Tokenizer:
        return self._running().model.require_tokenizer("get_tokenizer")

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
        runtime = self._running()
        generations = self._start(
            _as_list(prompts),
            sampling_params,
            cache_salt,
            kv_cache_retention_config,
            priority,
            False,
        )
        results = []
        try:
            with progress_bar("Generating", len(generations), use_tqdm) as show:
                for generation in generations:
                    results.append(generation.result())
                    show(len(results))
        finally:
            for generation in generations:
                generation.abort()
        if runtime.failure and any(result.error == runtime.failure for result in results):
            raise EngineError(runtime.failure)
        return results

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
        [generation] = self._start(
            [prompt], sampling_params, cache_salt, kv_cache_retention_config, priority, streaming
        )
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
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        cache_salt: Salts = None,
        kv_cache_retention_config: Retentions = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        tokenizer = self._running().model.require_tokenizer("chat")
        if not isinstance(messages, list | tuple):
            raise InputError(f"messages must be a list of messages, not {shown(messages)}")
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Sequence[Any] = messages if several else [messages]
        values = {"add_generation_prompt": add_generation_prompt, "tools": tools}
        values.update(chat_template_kwargs or {})
        prompts = []
        for turns in conversations:
            text = _render(tokenizer.chat_template, chat_template, turns, values)
            # The template writes the special tokens itself.
            tokens = tokenizer.encode(text, add_special_tokens=False)
            prompts.append({"prompt": text, "prompt_token_ids": tokens})
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            cache_salt=cache_salt,
            kv_cache_retention_config=kv_cache_retention_config,
        )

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

    def _start(
        self,
        prompts: list[Any],
        params: Params,
        salts: Salts,
        retentions: Retentions,
        priorities: Priorities,
        streaming: bool,
    ) -> list[Generation]:
        """Checks every prompt before it submits any."""
        runtime = self._running()
        generations, refusals = [], {}
        each_salt = _for_each(salts, len(prompts), "values of cache_salt")
        each_retention = _for_each(retentions, len(prompts), "retention configs")
        each_priority = _for_each(
            0 if priorities is None else priorities, len(prompts), "priorities"
        )
        for index, given in enumerate(_params_for_each(params, len(prompts))):
            try:
                prompt, salt = _take_salt(prompts[index], each_salt[index])
                _check_salt(salt)
                runtime.check_priority(priority := each_priority[index])
                retention = _read_retention(each_retention[index])
                completed = runtime.model.complete(given)
                text, tokens = _read_prompt(runtime.model, prompt, completed.add_special_tokens)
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
            )
            generations.append(runtime.prepare(request))
            if reason := runtime.refusal(len(tokens), max(1, completed.min_tokens)):
                refusals[index] = reason
        if refusals and len(refusals) == len(prompts):
            raise InputError(refusals[0])
        for index, reason in refusals.items():
            logger.warning("Request %d is refused: %s", index, reason)
        runtime.submit(generations)
        return generations
