"""Reads the arguments of a call, which may each be one value or a list."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

from tierline.config.retention import KvCacheRetentionConfig
from tierline.config.sampling import SamplingParams
from tierline.errors import InputError, shown
from tierline.runtime import Model

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Salts: TypeAlias = str | Sequence[str | None] | None
Priorities: TypeAlias = int | Sequence[int] | None
Retentions: TypeAlias = KvCacheRetentionConfig | Sequence[KvCacheRetentionConfig | None] | None


def as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Number) else items


def for_each(given: Any, count: int, name: str) -> list[Any]:
    several = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    each = list(given) if several else [given] * count
    if len(each) != count:
        raise InputError(f"there are {count} prompts but {len(each)} {name}")
    return each


def params_for_each(params: Params, count: int) -> list[SamplingParams]:
    each = for_each(SamplingParams() if params is None else params, count, "sampling_params")
    if not all(isinstance(item, SamplingParams) for item in each):
        raise InputError(f"sampling_params must be a SamplingParams, not {shown(params)}")
    return each


def take_salt(prompt: Any, salt: Any) -> tuple[Any, Any]:
    """vLLM has the salt in the prompt, and TensorRT-LLM beside it."""
    if not (isinstance(prompt, Mapping) and "cache_salt" in prompt):
        return prompt, salt
    rest = dict(prompt)
    inner = rest.pop("cache_salt")
    if inner is not None and salt is not None and inner != salt:
        raise InputError("the prompt and the call give different values of cache_salt; keep one")
    return rest, salt if inner is None else inner


def check_salt(salt: object) -> None:
    if not (salt is None or (isinstance(salt, str) and salt)):
        # A salt may be a secret, so it is never shown.
        kind = "an empty one" if salt == "" else type(salt).__name__
        raise InputError(f"cache_salt must be a string, not {kind}; use None for no salt")


def read_retention(config: object) -> KvCacheRetentionConfig | None:
    if isinstance(config, Mapping):
        return KvCacheRetentionConfig(**{str(key): value for key, value in config.items()})
    if config is None or isinstance(config, KvCacheRetentionConfig):
        return config
    raise InputError(
        f"kv_cache_retention_config must be a KvCacheRetentionConfig, not {shown(config)}"
    )


def read_prompt(model: Model, prompt: Any, add_special: bool) -> tuple[str | None, "array[int]"]:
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
