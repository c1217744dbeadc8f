"""Everything about a model that is known without its weights."""

from typing import Any, NamedTuple

from tierline.config.sampling import SamplingParams
from tierline.config.settings import Settings
from tierline.errors import InputError
from tierline.model.decoder import record
from tierline.model.families import spec_from_config
from tierline.model.program import Program
from tierline.runtime.lexicon import Lexicon
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.dummy import DummyWeights
from tierline.weights.source import WeightSource

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Weights(NamedTuple):
    """Found and checked, but not read."""

    program: Program  # of the whole model
    source: WeightSource
    unused: list[str]  # the checkpoint's tensors that the program does not read


class Model(Lexicon):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.sampling_defaults: dict[str, Any] = {}
        if settings.generation_config == "auto":
            stated = {key: self.generation_config.get(key) for key in _SAMPLING_KEYS}
            if self.generation_config.get("do_sample") is False:
                stated["temperature"] = 0
            try:
                self.sampling_defaults = SamplingParams(**stated).model_dump(exclude_unset=True)
            except InputError as error:
                raise InputError(f"{settings.model}: generation_config.json: {error}") from None

    def _read_sizes(self, config: dict[str, Any], source: str) -> tuple[int, int]:
        self.spec = spec_from_config(config, source)
        return self.spec.vocab_size, self.spec.rope.context

    def open_weights(self, settings: Settings) -> Weights:
        if settings.load_format == "dummy":
            return Weights(record(self.spec), DummyWeights(settings.seed or 0, self.spec.dtype), [])
        checkpoint = Checkpoint(self.repository)
        program = record(self.spec, checkpoint.tensors)
        unused = checkpoint.check(part for weight in program.weights() for part in weight.parts)
        return Weights(program, checkpoint, unused)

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
