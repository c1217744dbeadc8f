"""A model's tokens, which can be known for any architecture."""

import logging
import operator
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from tierline.config.settings import Settings
from tierline.errors import InputError, shown
from tierline.model.huggingface.overrides import overridden
from tierline.model.huggingface.spellings import scales_rope
from tierline.text.tokenizer import Tokenizer
from tierline.weights.model_files import open_model_files

logger = logging.getLogger(__name__)


def _stated(config: Mapping[str, Any], key: str) -> Any:
    """A multimodal model's config may leave it to its text model's."""
    inner = config.get("text_config")
    return (
        inner.get(key) if config.get(key) is None and isinstance(inner, dict) else config.get(key)
    )


def end_tokens_of(config: Mapping[str, Any], source: str) -> list[int]:
    stated = _stated(config, "eos_token_id")
    tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(token) is int for token in tokens):
        raise InputError(f"{source}: eos_token_id should be token ids, not {shown(stated)}")
    return tokens


def stated_size(config: Mapping[str, Any], key: str) -> int | None:
    size = _stated(config, key)
    return size if type(size) is int and size > 0 else None


class ModelInfo:
    def __init__(self, settings: Settings) -> None:
        if settings.model is None:
            raise InputError(
                "no model is given; name one on the Hugging Face hub, a folder or a GGUF file"
            )
        self.repository = open_model_files(settings.model, settings.revision, settings.download_dir)
        if self.repository.is_local and settings.revision:
            logger.warning("revision is not applied: %s is on this machine", settings.model)
        self._stored_config, path = self._read_config()
        self._config = config = overridden(self._stored_config, settings.model_kwargs or {})
        source = f"{path} with model_kwargs" if settings.model_kwargs else path
        size, self.context = self._read_sizes(config, source)
        self.tokenizer = None if settings.skip_tokenizer_init else self._find_tokenizer(settings)
        self.vocab_size = size or self.require_tokenizer(f"without vocab_size, {path}").vocab_size

        self.generation_config = self.repository.read_json("generation_config.json")
        ends = end_tokens_of(self.generation_config, f"{settings.model}: generation_config.json")
        ends += end_tokens_of(config, source)
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            ends.append(self.tokenizer.eos_token_id)
        self.end_tokens = frozenset(token for token in ends if 0 <= token < self.vocab_size)

    def _read_config(self) -> tuple[dict[str, Any], str]:
        return self.repository.read_outline()

    def _read_sizes(self, config: dict[str, Any], source: str) -> tuple[int | None, int | None]:
        """Of the vocabulary and of the context."""
        # A server may stretch a context that has scaling beyond what the config says.
        context = None if scales_rope(config) else stated_size(config, "max_position_embeddings")
        return stated_size(config, "vocab_size"), context

    def _find_tokenizer(self, settings: Settings) -> Tokenizer | None:
        if settings.tokenizer or settings.tokenizer_revision:
            name = settings.tokenizer or self.repository.name
            where = settings.tokenizer_revision, settings.download_dir
            return Tokenizer(open_model_files(name, *where, expected=["tokenizer.json"]))
        return Tokenizer(self.repository) if self.repository.has_tokenizer() else None

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{purpose} needs a tokenizer, but {self.repository.name} has no tokenizer.json or"
                " skip_tokenizer_init is set; use token ids, or name one with the tokenizer setting"
            )
        return self.tokenizer

    def checked_tokens(self, token_ids: Iterable[Any], name: str) -> "array[int]":
        tokens, size = array("i"), self.vocab_size
        for place, token in enumerate(token_ids):
            try:
                if isinstance(token, bool) or not 0 <= operator.index(token) < size:
                    raise TypeError
            except TypeError:
                raise InputError(
                    f"{name}[{place}] is {shown(token)}, but this model's token ids are the whole"
                    f" numbers from 0 to {size - 1}"
                ) from None
            tokens.append(token)
        return tokens

    def prompt_tokens(self, prompt: str | Iterable[Any], add_special: bool = True) -> "array[int]":
        if isinstance(prompt, str):
            prompt = self.require_tokenizer("a text prompt").encode(prompt, add_special)
        if not (tokens := self.checked_tokens(prompt, "prompt")):
            raise InputError("the prompt is empty; give it at least one token")
        return tokens
