"""Everything about a model that is known without its weights."""

import logging
import operator
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tierline.config.sampling import SamplingParams
from tierline.config.settings import Settings
from tierline.errors import InputError, shown
from tierline.model.decoder import record
from tierline.model.families import spec_from_config
from tierline.model.program import Program
from tierline.text.tokenizer import Tokenizer
from tierline.textfile import read_json_object
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.dummy import DummyWeights
from tierline.weights.repository import Repository
from tierline.weights.source import WeightSource

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def end_tokens_of(config: Mapping[str, Any], source: str) -> list[int]:
    stated = config.get("eos_token_id")
    tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(token) is int for token in tokens):
        raise InputError(f"{source}: eos_token_id should be token ids, not {shown(stated)}")
    return tokens


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = {**config, **overrides}
    # transformers 5 moved this key, and the new place would otherwise win.
    if "rope_theta" in overrides and isinstance(config.get("rope_parameters"), dict):
        config["rope_parameters"] = {
            **config["rope_parameters"],
            "rope_theta": config["rope_theta"],
        }
    return config


class Weights(NamedTuple):
    """Found and checked, but not read."""

    program: Program  # of the whole model
    source: WeightSource
    unused: list[str]  # the checkpoint's tensors that the program does not read


class Model:
    def __init__(self, settings: Settings) -> None:
        if settings.model is None:
            raise InputError("no model is given; name one on the Hugging Face hub, or a folder")
        self.repository = Repository(settings.model, settings.revision, settings.download_dir)
        if self.repository.folder and settings.revision:
            logger.warning("revision is not applied: %s is a local folder", settings.model)
        path = self.repository.require("config.json")
        config = _overridden(read_json_object(path), settings.model_kwargs or {})
        source = f"{path} with model_kwargs" if settings.model_kwargs else str(path)
        self.spec = spec_from_config(config, source)
        self.tokenizer = None if settings.skip_tokenizer_init else self._find_tokenizer(settings)

        generation = self.repository.read_json("generation_config.json")
        generation_source = f"{settings.model}: generation_config.json"
        ends = end_tokens_of(generation, generation_source) + end_tokens_of(config, source)
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            ends.append(self.tokenizer.eos_token_id)
        self.end_tokens = frozenset(token for token in ends if 0 <= token < self.spec.vocab_size)

        self.sampling_defaults: dict[str, Any] = {}
        if settings.generation_config == "auto":
            stated = {key: generation.get(key) for key in _SAMPLING_KEYS}
            if generation.get("do_sample") is False:
                stated["temperature"] = 0
            try:
                self.sampling_defaults = SamplingParams(**stated).model_dump(exclude_unset=True)
            except InputError as error:
                raise InputError(f"{generation_source}: {error}") from None

    def _find_tokenizer(self, settings: Settings) -> Tokenizer | None:
        if settings.tokenizer or settings.tokenizer_revision:
            name = settings.tokenizer or self.repository.name
            return Tokenizer(Repository(name, settings.tokenizer_revision, settings.download_dir))
        return Tokenizer(self.repository) if self.repository.find("tokenizer.json") else None

    def open_weights(self, settings: Settings) -> Weights:
        if settings.load_format == "dummy":
            return Weights(record(self.spec), DummyWeights(settings.seed or 0, self.spec.dtype), [])
        checkpoint = Checkpoint(self.repository)
        program = record(self.spec, checkpoint.tensors)
        unused = checkpoint.check(part for weight in program.weights() for part in weight.parts)
        return Weights(program, checkpoint, unused)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{purpose} needs a tokenizer, but {self.repository.name} has no tokenizer.json or"
                " skip_tokenizer_init is set; use token ids, or name one with the tokenizer setting"
            )
        return self.tokenizer

    def checked_tokens(self, token_ids: Iterable[Any], name: str) -> "array[int]":
        tokens, size = array("i"), self.spec.vocab_size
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

    def complete(self, params: SamplingParams) -> SamplingParams:
        """A checked copy of the parameters, with the checkpoint's defaults filled in."""
        self.checked_tokens(params.stop_token_ids, "stop_token_ids")
        self.checked_tokens(params.logit_bias, "the keys of logit_bias")
        if params.end_id not in (None, -1):
            self.checked_tokens([params.end_id], "end_id")
        if params.stop:
            self.require_tokenizer("a stop string")
        given = params.model_fields_set
        unset = {key: value for key, value in self.sampling_defaults.items() if key not in given}
        return params.model_copy(update=unset, deep=True)

    def stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        ends = self.end_tokens if params.end_id is None else frozenset({params.end_id} - {-1})
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else ends)
