"""The block speculative_config, under TensorRT-LLM's names. vLLM's are aliases."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from tierline.config.fields import Block, not_applied, noticed, setting

LOOKUPS = "NGram", "SA"
_LONGEST_DRAFT = 256
_TYPES = {
    "ngram": "NGram",
    "ngram_gpu": "NGram",
    "auto": "NGram",
    "sa": "SA",
    "suffix": "SA",
    "drafttarget": "Draft_Target",
    "draft_target": "Draft_Target",
    "draft_model": "Draft_Target",
    "self": "Self",
}
_ADAPTS = "a draft's length follows its measured acceptance and cost"
_EXACT = "a draft is accepted exactly if it is the token that is drawn"
_IN_DRIVER = "the draft model runs in one process, on the CPU"
_POOL = "the pool keeps the latest match, and has a fixed size"


class SpeculativeConfig(Block):
    decoding_type: Literal["NGram", "SA", "Draft_Target", "Self"] | None = setting(
        None,
        "What guesses the next tokens. NGram and SA look them up in earlier text, Draft_Target runs"
        " speculative_model, and Self runs the model's own weights in int4.",
    )
    max_draft_len: int | None = setting(
        None,
        "The most tokens that are guessed for a request in a step. The default is 16 for a look-up,"
        " and 8 for a model.",
        gt=0,
        le=_LONGEST_DRAFT,
    )
    speculative_model: str | None = setting(
        None, "The draft model, which needs the same tokenizer. It is named as `model` is."
    )
    revision: str | None = setting(None, "The draft model's branch, tag or commit on the hub.")
    quantization: Literal["int8", "int4", "none"] | None = setting(
        None, "Of the draft model's weights. The default is int8, or int4 for Self."
    )
    load_format: Literal["auto", "dummy"] | None = setting(
        None, "dummy gives the draft model random weights. The default is the target's choice."
    )
    max_matching_ngram_size: int | None = setting(
        None,
        "A look-up takes the longest match, but stops searching at one of this many tokens. The"
        " default, like -1, is 32.",
        ge=-1,
    )
    prompt_lookup_min: int = setting(1, "The shortest match that a look-up uses.", gt=0, le=32)
    is_use_oldest: bool = setting(False, "Of equal matches in a request, use the first.")
    is_public_pool: bool = setting(True, "Look in earlier requests with the same cache_salt too.")
    max_concurrency: int | None = setting(
        None, "Nothing is guessed while more requests than this are running.", gt=0
    )
    draft_len_schedule: dict[Annotated[int, Field(gt=0)], NonNegativeInt] | None = setting(
        None,
        "Maps batch sizes to the longest draft for a batch up to that size. Larger batches get"
        " none.",
    )

    max_total_draft_tokens: int | None = not_applied(None, "a draft is a chain, and never a tree")
    acceptance_rate_window_size: int | None = not_applied(None, _ADAPTS)
    acceptance_rate_threshold: float | None = not_applied(None, _ADAPTS)
    num_speculative_tokens_per_batch_size: Any = noticed(_ADAPTS)
    suffix_decoding_max_spec_factor: Any = noticed(_ADAPTS)
    suffix_decoding_min_token_prob: Any = noticed(_ADAPTS)
    suffix_decoding_max_cached_requests: Any = noticed(_POOL)
    global_pool_size: Any = noticed(_POOL)
    is_keep_all: bool = noticed(_POOL, False)
    use_rejection_sampling: bool = noticed(_EXACT, False)
    rejection_sample_method: Any = noticed(_EXACT)
    advanced_sampling_mode: Any = noticed(_EXACT, "full")
    allow_advanced_sampling: bool = noticed(_EXACT, True)
    draft_tensor_parallel_size: int = noticed(_IN_DRIVER, 1)
    enforce_eager: bool = noticed(_IN_DRIVER, True)
    parallel_drafting: bool = noticed(_IN_DRIVER, False)
    disable_padded_drafter_batch: bool = noticed(_IN_DRIVER, True)
    max_model_len: Any = noticed("the draft model goes as far as its context does")

    @field_validator("decoding_type", mode="before")
    @classmethod
    def _name_type(cls, value: Any) -> Any:
        if value is not None and str(value).lower() not in _TYPES:
            raise ValueError("that method is not supported; use NGram, SA, Draft_Target or Self")
        return value and _TYPES[str(value).lower()]

    @property
    def mode(self) -> str | None:
        """vLLM lets the model stand for the method."""
        model = self.speculative_model
        named = model and {"ngram": "NGram", "[ngram]": "NGram"}.get(model, "Draft_Target")
        return self.decoding_type or named or None

    @property
    def longest_draft(self) -> int:
        return self.max_draft_len or (16 if self.mode in LOOKUPS else 8)

    def longest_draft_for(self, batch: int) -> int:
        longest = self.longest_draft if batch <= (self.max_concurrency or batch) else 0
        if not (schedule := self.draft_len_schedule):
            return longest
        size = min((size for size in schedule if size >= batch), default=0)
        return min(longest, schedule.get(size, 0))

    def idle(self) -> Iterator[tuple[str, str]]:
        """The keys that its drafter has no use for, each with the reason."""
        of_models = "revision", "quantization", "load_format"
        of_lookups = (
            "max_matching_ngram_size",
            "prompt_lookup_min",
            "is_use_oldest",
            "is_public_pool",
        )
        keys = [*of_models] if self.mode in LOOKUPS else [*of_lookups]
        if self.mode != "Draft_Target" and self.speculative_model not in ("ngram", "[ngram]"):
            keys += "speculative_model", "revision"
        return ((key, f"{self.mode} has no use for it") for key in keys)
