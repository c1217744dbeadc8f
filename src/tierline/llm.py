"""The Python API."""

import logging
import os
import weakref
from array import array
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, Self, TypeAlias

from tierline.config.resolve import from_mapping, resolve
from tierline.config.sampling import SamplingParams
from tierline.config.settings import Settings
from tierline.errors import EngineError, InputError, shown
from tierline.logs import show_logs
from tierline.outputs import RequestOutput
from tierline.progress import progress_bar
from tierline.runtime.assembly import Runtime
from tierline.runtime.generation import Generation, refuse, submit
from tierline.runtime.model import Model
from tierline.text.chat import Message
from tierline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Number) else items


def _params_for_each(params: Params, count: int) -> list[SamplingParams]:
    params = SamplingParams() if params is None else params
    each = list(params) if isinstance(params, Sequence) else [params] * count
    if not all(isinstance(item, SamplingParams) for item in each):
        raise InputError(f"sampling_params must be a SamplingParams, not {shown(params)}")
    if len(each) != count:
        raise InputError(f"there are {count} prompts but {len(each)} sampling_params")
    return each


def _read_prompt(model: Model, prompt: Any, add_special: bool) -> tuple[str | None, "array[int]"]:
    text = None
    if isinstance(prompt, Mapping) and prompt and set(prompt) <= {"prompt", "prompt_token_ids"}:
        text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
        prompt = text if tokens is None else tokens
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InputError(
            "a prompt is a string, a list of token ids, or a dict with just prompt or"
            f" prompt_token_ids, not {shown(prompt)}"
        )
    return prompt if isinstance(prompt, str) else text, model.prompt_tokens(prompt, add_special)


class LLM:
    """A loaded model. Its methods may be called from several threads, and share one batch."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        show_logs()
        config = resolve(from_mapping({"model": model, **settings}, "LLM()"))
        runtime = Runtime(config, Model(config.settings))
        self._runtime: Runtime | None = runtime
        self._settings = runtime.config.settings
        self._stop = weakref.finalize(self, runtime.thread.stop)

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
    ) -> list[RequestOutput]:
        """One result for each prompt, in order.

        A prompt that is too long gets a result with `error` set while the others run. If that holds
        for all of them, the error is raised.
        """
        generations = self._start(_as_list(prompts), sampling_params, streaming=False)
        results = []
        try:
            with progress_bar("Generating", len(generations), use_tqdm) as show:
                for generation in generations:
                    results.append(generation.result())
                    show(len(results))
        finally:
            for generation in generations:
                generation.abort()
        return results

    def generate_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, streaming: bool = True
    ) -> Generation:
        """Starts a request and returns at once."""
        [generation] = self._start([prompt], sampling_params, streaming)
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
        for conversation in conversations:
            text = tokenizer.chat_template.render(conversation, chat_template, values)
            # The template writes the special tokens itself.
            tokens = tokenizer.encode(text, add_special_tokens=False)
            prompts.append({"prompt": text, "prompt_token_ids": tokens})
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix."""
        runtime = self._running()
        runtime.thread.call(runtime.engine.reset)

    def shutdown(self) -> None:
        """Aborts what is running and frees the model. Calling it again does nothing."""
        self._stop()
        self._runtime = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _running(self) -> Runtime:
        if self._runtime is None:
            raise EngineError("this LLM has been shut down")
        return self._runtime

    def _start(self, prompts: list[Any], params: Params, streaming: bool) -> list[Generation]:
        """Checks every prompt before it submits any."""
        runtime = self._running()
        generations, refusals = [], {}
        for index, given in enumerate(_params_for_each(params, len(prompts))):
            try:
                own = runtime.model.complete(given)
                text, tokens = _read_prompt(runtime.model, prompts[index], own.add_special_tokens)
            except InputError as error:
                raise InputError(f"request {index}: {error}" if index else str(error)) from None
            generations.append(Generation(runtime, tokens, own, text, streaming))
            if reason := runtime.refusal(len(tokens), max(1, own.min_tokens)):
                refusals[index] = reason
        if refusals and len(refusals) == len(prompts):
            raise InputError(refusals[0])
        for index, reason in refusals.items():
            logger.warning("Request %d is refused: %s", index, reason)
            refuse(generations[index], reason)
        submit(runtime, [generation for generation in generations if not generation.finished])
        return generations
