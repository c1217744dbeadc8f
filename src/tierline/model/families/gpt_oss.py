"""gpt-oss has a short window in every other layer, attention sinks, and clamped experts."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, model_validator

from tierline.model.huggingface.config import (
    Count,
    CountOrZero,
    Epsilon,
    MixtureConfig,
    Positions,
    Theta,
    Window,
)
from tierline.model.mixers import AttentionSpec
from tierline.model.spec import Activation, Curve, ExpertNames, MixtureSpec, RouterSpec

_IN_MXFP4 = "experts.gate_up_proj_blocks", "experts.down_proj_blocks"
_LAYOUTS = (
    ExpertNames.stacked("mlp", "router.weight")._replace(alternating=True, transposed=True),
    ExpertNames.stacked("mlp", "router.weight", *_IN_MXFP4)._replace(alternating=True),
)
_DEFAULT_SCALING = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class Config(MixtureConfig):
    architecture = "GptOssForCausalLM"
    reads_hidden_act = False

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Theta = 150_000.0
    sliding_window: Window = 128
    attention_bias: bool = True
    num_local_experts: CountOrZero = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def attention(self, index: int) -> AttentionSpec:
        attention, bias = super().attention(index), self.attention_bias
        return replace(attention, qkv_bias=bias, output_bias=bias, sinks_name="self_attn.sinks")

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index, default=index % 2 == 0) else None

    def feed_forward(self, index: int) -> MixtureSpec:
        router = RouterSpec(self.experts_per_token, renormalise=True)
        return MixtureSpec(
            *(self.num_local_experts, self.intermediate_size, router),
            layouts=_LAYOUTS,
            activation=Activation(Curve.CLAMPED_SILU, self.swiglu_alpha, self.swiglu_limit),
            bias=True,
        )

    @model_validator(mode="before")
    @classmethod
    def _default_to_yarn(cls, config: dict[str, Any]) -> dict[str, Any]:
        is_stated = config.get("rope_scaling") is not None
        return config if is_stated else config | {"rope_scaling": _DEFAULT_SCALING}
