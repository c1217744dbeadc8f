"""How a request's tokens are chosen, and when it stops."""

from collections.abc import Set
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator

from tierline.config.fields import Block, describe, refused, setting
from tierline.config.foreign import NO_BEAMS
from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.errors import InputError


class SamplingParams(Block):
    n: int = setting(1, "How many outputs to generate for each prompt.", ge=1, le=1024)
    max_tokens: int | None = setting(
        16, "The most tokens to generate. With None, the output may fill max_seq_len.", ge=1
    )
    min_tokens: int = setting(
        0, "Generate this many tokens before anything can stop the output.", ge=0
    )
    temperature: float = setting(
        1.0, "Divides the logits before sampling. 0 always takes the likeliest token.", ge=0, le=1e6
    )
    top_k: int = setting(0, "Keep this many of the likeliest tokens. 0 or -1 keeps all.", ge=-1)
    top_p: float = setting(
        1.0, "Keep the likeliest tokens until their probabilities add up to this.", gt=0, le=1
    )
    min_p: float = setting(
        0.0, "Drop tokens whose probability is below this share of the highest one.", ge=0, le=1
    )
    repetition_penalty: float = setting(
        1.0, "Above 1, makes tokens in the prompt or the output less likely.", ge=1e-6, le=1e6
    )
    presence_penalty: float = setting(
        0.0, "Subtracted once from the logit of each token in the output.", ge=-1e6, le=1e6
    )
    frequency_penalty: float = setting(
        0.0, "Subtracted from a token's logit for each time it is in the output.", ge=-1e6, le=1e6
    )
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = setting(
        {}, "Maps token ids to numbers that are added to their logits."
    )
    seed: int | None = setting(
        None,
        "Makes sampling repeatable. On the native backend, the tokens are the same whatever else"
        " is running. -1 means no seed.",
    )
    stop: list[Annotated[str, Field(min_length=1)]] = setting([], "Strings that end the output.")
    stop_token_ids: list[NonNegativeInt] = setting([], "Tokens that end the output.")
    end_id: int | None = setting(None, "Replaces the model's end tokens; -1 for none.", ge=-1)
    ignore_eos: bool = setting(False, "Go on past the end tokens.")
    bad_words: list[Annotated[str, Field(min_length=1)]] = setting(
        [], "Words that the output may not hold, in the tokens that usually spell them."
    )
    structured_outputs: StructuredOutputsParams | None = setting(
        None, "Holds the output to a JSON schema, a regular expression, a choice or a grammar."
    )
    thinking_token_budget: int | None = setting(
        None, "The most tokens of reasoning, after which the model has to answer.", ge=0
    )
    logprobs: int | None = setting(
        None,
        "Return the log-probability of each generated token, and of this many of the likeliest"
        " tokens at its position. -1 returns all.",
        ge=-1,
    )
    prompt_logprobs: int | None = setting(None, "The same for the prompt's tokens.", ge=-1)
    detokenize: bool = setting(True, "Turn the output into text.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    include_stop_str_in_output: bool = setting(False, "Keep what stopped the output in the text.")
    add_special_tokens: bool = setting(True, "Let the tokenizer add its tokens to a text prompt.")
    use_beam_search: bool = refused(NO_BEAMS, False)

    def __init__(self, /, **values: Any) -> None:
        if (older := values.pop("guided_decoding", None)) is not None:  # TensorRT-LLM's name
            if values.get("structured_outputs") is not None:
                raise InputError("guided_decoding and structured_outputs are the same; give one")
            values["structured_outputs"] = older
        try:
            # Leaving None out lets the checkpoint's defaults apply to it.
            super().__init__(
                **{k: v for k, v in values.items() if v is not None or k == "max_tokens"}
            )
        except ValidationError as failure:
            raise InputError(describe(failure)) from None

    def greedy_unless_asked(self) -> Self:
        """The commands' default: sample only if a temperature or a filter was given."""
        asked = self.model_fields_set & {"temperature", "top_k", "top_p", "min_p"}
        return self if asked else self.model_copy(update={"temperature": 0.0})

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        if isinstance(value, Set):
            return sorted(value)
        return [value] if isinstance(value, str | int) else value

    @field_validator("seed")
    @classmethod
    def _read_no_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed  # as in vLLM and llama.cpp

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is over max_tokens; raise max_tokens")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        if self.structured_outputs and (self.ignore_eos or self.min_tokens):
            raise ValueError("structured output ends by itself, so drop ignore_eos and min_tokens")
        return self
