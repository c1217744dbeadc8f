"""Everything about a model that is known without its weights."""

import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tierline.config.sampling import SamplingParams
from tierline.config.settings import Settings
from tierline.errors import InputError, shown
from tierline.model.decoder import record, tables
from tierline.model.families import spec_from_config
from tierline.model.huggingface.overrides import idle_overrides
from tierline.model.huggingface.quantization import stated_quantization
from tierline.model.program import Program
from tierline.model.spec import ModelSpec
from tierline.runtime.model_info import ModelInfo, end_tokens_of
from tierline.text.bad_words import BadWords
from tierline.text.chat.turns import Chat
from tierline.text.grammar.token_table import TokenTable
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.dummy import DummyWeights
from tierline.weights.model_files import open_checkpoint
from tierline.weights.source import WeightSource
from tierline.weights.tying import hold_equal_values

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OVERRIDE_KEYS = ("presence_penalty", "frequency_penalty", "max_new_tokens")
_DUMMY_NOTICE = (
    "Dummy weights are not in the checkpoint's quantised format, so their speed and size differ"
    " from its own; set quantization to int8 or int4 to come nearer"
)


class Weights(NamedTuple):
    """Found and checked, but not read."""

    program: Program  # of the whole model
    source: WeightSource
    notices: Sequence[str] = ()  # of tensors that are not read, say


def _tied_as_stored(checkpoint: Checkpoint) -> ModelSpec:
    """As in transformers, a stored output layer that differs from the embedding is used."""
    spec = checkpoint.spec
    both = tables(spec, checkpoint.tensors)
    if not spec.tied_embeddings or any(t.name not in checkpoint.tensors for t in both):
        return spec
    checkpoint.check(both)
    if hold_equal_values(checkpoint, *both):
        return spec
    logger.warning(
        "tie_word_embeddings is true, but the checkpoint's lm_head.weight differs from its"
        " embedding, so both are used"
    )
    return replace(spec, tied_embeddings=False)


def _on_unread(checkpoint: Checkpoint, names: list[str]) -> Iterator[str]:
    for what, prefixes in checkpoint.spec.skipped:
        if count := sum(name.startswith(prefixes) for name in names):
            yield f"Skipping the checkpoint's {what} ({count} tensors), which Tierline does not run"
            names = [name for name in names if not name.startswith(prefixes)]
    if names and checkpoint.refuses_unused:
        raise InputError(
            f"{checkpoint.name} has {len(names)} tensors that its family has no use for, such as"
            f" {names[0]}, so it is a variant that Tierline does not compute"
        )
    if names:
        yield (
            f"config.json has no use for {len(names)} of the checkpoint's tensors, such as"
            f" {names[0]}"
        )


def _check_format(checkpoint: Checkpoint, settings: Settings) -> None:
    """These settings only say what the user expects, as they may in vLLM."""
    if settings.expected_method not in (None, checkpoint.method):
        found = f"quantised with {checkpoint.method}" if checkpoint.method else "not quantised"
        raise InputError(
            f"quantization is {settings.quantization}, but {checkpoint.name} is {found}; remove the"
            " setting, or choose int8 or int4 to quantise the weights as they load"
        )
    if settings.load_format not in (
        "auto",
        kind := "gguf" if checkpoint.method == "gguf" else "safetensors",
    ):
        raise InputError(f"load_format is {settings.load_format}, but {checkpoint.name} is {kind}")


def _cache_scales(checkpoint: Checkpoint) -> Iterator[tuple[int, tuple[float, float]]]:
    """Where each head has a scale of its own, the largest serves them all."""
    for layer, tensors in checkpoint.cache_scales.items():
        if layer not in checkpoint.spec.attentions:
            continue  # a latent is normed, and so needs none
        keys, values = (float(tensor.values().max(initial=0)) for tensor in tensors)
        if not all(math.isfinite(scale) and scale > 1e-30 for scale in (keys, values)):
            raise InputError(
                f"{checkpoint.name}: the scales of layer {layer}'s KV cache are {keys} and"
                f" {values}, but should be positive; choose another kv_cache_config.dtype"
            )
        yield layer, (keys, values)


def _overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """As sampling parameters. max_new_tokens is a default, and no cap."""
    values = {"max_tokens" if key == "max_new_tokens" else key: v for key, v in given.items()}
    try:
        if unknown := given.keys() - {*_SAMPLING_KEYS, *_OVERRIDE_KEYS}:
            known = ", ".join((*_SAMPLING_KEYS, *_OVERRIDE_KEYS))
            raise InputError(f"{shown(min(unknown))} is not one of {known}")
        return SamplingParams(**values).model_dump(exclude_unset=True)
    except InputError as error:
        raise InputError(f"override_generation_config: {error}") from None


class Model(ModelInfo):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in self._idle_overrides(settings):
            logger.warning("model_kwargs.%s has no effect on this model", key)
        self.sampling_defaults: dict[str, Any] = {}
        if settings.generation_config == "auto":
            stated = {key: self.generation_config.get(key) for key in _SAMPLING_KEYS}
            if self.generation_config.get("do_sample") is False:
                stated["temperature"] = 0
            try:
                self.sampling_defaults = SamplingParams(**stated).model_dump(exclude_unset=True)
            except InputError as error:
                raise InputError(f"{settings.model}: generation_config.json: {error}") from None
        self.sampling_defaults |= _overrides(settings.override_generation_config or {})
        self._parsers = settings.tool_call_parser, settings.reasoning_parser
        # Requests mostly repeat these, which take a moment to work out.
        self.bad_words = lru_cache(maxsize=16)(self._find_bad_words)
        self._token_table: TokenTable | None = None
        self._building = threading.Lock()

    def chat(self, template: str | None = None, values: Mapping[str, Any] | None = None) -> Chat:
        """`template` replaces the checkpoint's, and `values` are defaults for its variables."""
        return Chat(self.require_tokenizer("chat"), template, *self._parsers, values)

    def token_table(self) -> TokenTable:
        """Takes a moment, the first time."""
        tokenizer = self.require_tokenizer("structured output, or logprobs,")
        with self._building:
            self._token_table = self._token_table or TokenTable.of(
                tokenizer, self.vocab_size, self.end_tokens
            )
            return self._token_table

    def _find_bad_words(self, words: tuple[str, ...]) -> BadWords:
        return BadWords(self.require_tokenizer("bad_words"), words, self.vocab_size)

    def _read_config(self) -> tuple[dict[str, Any], str]:
        return self.repository.read_config()

    def _read_sizes(self, config: dict[str, Any], source: str) -> tuple[int, int]:
        self.spec = spec_from_config(config, source)
        self.is_quantized = stated_quantization(config) is not None
        return self.spec.vocab_size, self.spec.context

    def _idle_overrides(self, settings: Settings) -> list[str]:
        def outcome(config: Mapping[str, Any]) -> object:
            spec = spec_from_config(config, "", settings.max_seq_len)
            if settings.load_format != "dummy":  # stored tensors have types of their own
                spec = replace(spec, dtype="")
            return spec, end_tokens_of(config, ""), config.get("transformers_weights")

        return idle_overrides(self._stored_config, settings.model_kwargs or {}, outcome)

    def open_weights(self, settings: Settings) -> Weights:
        # From these settings, since they are the ones that every worker gets.
        spec = spec_from_config(self._config, self.repository.name, settings.max_seq_len)
        if settings.load_format == "dummy":
            notices = [_DUMMY_NOTICE] if self.is_quantized or settings.expected_method else []
            source = DummyWeights(settings.seed or 0, spec.dtype)
            return Weights(record(spec), source, (*spec.notices, *notices))
        checkpoint = open_checkpoint(self.repository, self._config, spec)
        _check_format(checkpoint, settings)
        program = record(_tied_as_stored(checkpoint), checkpoint.tensors)
        if settings.kv_cache_config.dtype == "fp8":
            program = replace(program, cache_scales=dict(_cache_scales(checkpoint)))
        unused = checkpoint.check(part for weight in program.weights() for part in weight.parts)
        _, head = tables(checkpoint.spec, checkpoint.tensors)  # unread if it is a copy
        unread = _on_unread(checkpoint, [name for name in unused if name != head.name])
        return Weights(program, checkpoint, (*spec.notices, *unread))

    def complete(self, params: SamplingParams) -> SamplingParams:
        """A checked copy of the parameters, with the checkpoint's defaults filled in."""
        self.checked_tokens(params.stop_token_ids, "stop_token_ids")
        self.checked_tokens(params.logit_bias, "the keys of logit_bias")
        if params.end_id not in (None, -1):
            self.checked_tokens([params.end_id], "end_id")
        if params.stop:
            self.require_tokenizer("a stop string")
        if params.bad_words:
            self.bad_words(tuple(params.bad_words))
        if params.thinking_token_budget is not None:
            self.require_tokenizer("thinking_token_budget")
        given = params.model_fields_set
        unset = {key: value for key, value in self.sampling_defaults.items() if key not in given}
        return params.model_copy(update=unset, deep=True)

    def stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        ends = self.end_tokens if params.end_id is None else frozenset({params.end_id} - {-1})
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else ends)
