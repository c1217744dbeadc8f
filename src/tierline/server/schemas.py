"""What the bodies of all protocols share. Sampling fields that are left out take the defaults."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from tierline.config.foreign import NO_BEAMS, NO_HOOKS, NO_IMAGES, NO_LORA
from tierline.config.structured_outputs import StructuredOutputsParams
from tierline.errors import InputError, shown
from tierline.server.errors import ApiError
from tierline.server.options import MAX_BAD_WORDS, MAX_LISTED_TOKENS, MAX_STOP_LENGTH, MAX_STOPS

Json = dict[str, Any]
# Fields of features that we lack: the reason, and the values that ask for nothing.
Lacking = dict[str, tuple[Any, ...]]
Count = Annotated[int, Meta(ge=0, le=1 << 30)]
Positive = Annotated[int, Meta(ge=1, le=1 << 30)]
ToolName = Annotated[str, Meta(pattern="^[a-zA-Z0-9_.-]{1,128}$")]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[_Stop], Meta(max_length=MAX_STOPS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]

ONLY_TEXT = f"only text parts are read; {NO_IMAGES}"
TEXT_OUTPUT = "the output is text"
_ONE_LINE = "JSON comes on one line"
_NO_TAGS = "use tools with strict, or a grammar"


class Fields(Struct, omit_defaults=True):
    """An object in a body. The class says what becomes of the fields that it does not have."""

    # These ask for nothing that the reply has to have. None stands for all.
    hints: ClassVar[frozenset[str] | None] = frozenset()
    lacking: ClassVar[Lacking] = {}


class SentBack(Fields):
    """Clients send our replies back with fields of their own."""

    hints = None


def check_function(name: str | None, parameters: Json | None) -> None:
    if name is None:
        raise ValueError("name is missing")
    if name.endswith("\n"):  # which the pattern's $ lets through
        raise ValueError("name ends in a line break")
    if (parameters or {}).get("type", "object") != "object":
        raise ValueError("parameters should describe an object")


def hosted_tool(kind: str) -> ValueError:
    return ValueError(f"tools of type {shown(kind)} are not supported, only the caller's functions")


def held_to(param: str, **wanted: Any) -> StructuredOutputsParams:
    try:
        return StructuredOutputsParams(**wanted)
    except InputError as error:
        raise ApiError(f"{param}: {error}", param) from None


class StructuredOutputs(Fields):
    hints = frozenset({"backend", "disable_fallback", "disable_any_whitespace"})
    lacking: ClassVar[Lacking] = {
        "whitespace_pattern": (_ONE_LINE,),
        "structural_tag": (_NO_TAGS,),
        "disable_additional_properties": ("set additionalProperties in the schema", False),
    }

    json: Json | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Request(Fields, kw_only=True):
    hints: ClassVar[frozenset[str]] = frozenset({"user", "metadata", "request_id"})
    lacking: ClassVar[Lacking] = {
        "chat_template": (
            "a request cannot bring a template; start the server with --chat-template",
        )
    }

    model: str | None = None


class Sampling(Request, kw_only=True):
    hints = Request.hints | {
        "guided_decoding_backend",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "stream_reasoning",
        "spaces_between_special_tokens",
    }
    lacking: ClassVar[Lacking] = Request.lacking | {
        "best_of": ("choices are not ranked; use n", 1),
        "use_beam_search": (NO_BEAMS, False),
        "length_penalty": (NO_BEAMS, 1),
        "early_stopping": (NO_BEAMS, False),
        "allowed_token_ids": ("use structured_outputs with a choice, or logit_bias",),
        "logits_processors": (NO_HOOKS, []),
        "lora_request": (NO_LORA,),
        "prompt_embeds": ("a prompt is text or token ids",),
        "kv_transfer_params": ("prefill and decode run on the same server", {}),
        "return_tokens_as_token_ids": ("use return_token_ids", False),
        "guided_whitespace_pattern": (_ONE_LINE,),
        "structural_tag": (_NO_TAGS,),
        # Routers add these to each request, with the values that ask for nothing.
        "no_stop_trim": ("use include_stop_str_in_output", False),
        "return_hidden_states": ("hidden states are not returned", False),
        "separate_reasoning": ("start the server with --reasoning-parser none", True),
        "data_parallel_rank": ("each replica has a port of its own", 0),
        "moderation": ("nothing is moderated",),
    }

    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    seed: int | None = None
    stop: _Stop | Stops | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    bad_words: Annotated[list[_Stop], Meta(max_length=MAX_BAD_WORDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Positive | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: Count | None = None
    priority: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    stream: bool = False

    def constraints(self) -> dict[str, StructuredOutputsParams]:
        """What the output is held to, by the field that asks for it. There may be one at most."""
        given = self.structured_outputs
        wanted = {name: getattr(given, name) for name in given.__struct_fields__} if given else {}
        is_given = any(value is not None for value in wanted.values())
        return {"structured_outputs": held_to("structured_outputs", **wanted)} if is_given else {}

    def is_quick(self) -> bool:
        """Whether preparing it needs no grammar, no vocabulary and nothing that is stored."""
        return not (self.bad_words or self.constraints())
