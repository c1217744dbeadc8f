"""DeepSeek-V3 and R1 have latent attention, and experts after their first layers."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveFloat

from tierline.model.families._grouped_experts import GroupedExpertsConfig, routed_experts
from tierline.model.huggingface.config import Count, CountOrZero, Positions, Width
from tierline.model.mixers import LatentAttentionSpec
from tierline.model.rope import yarn_growth
from tierline.model.spec import MixtureSpec, MlpSpec, ModelSpec


class Config(GroupedExpertsConfig):
    architecture = "DeepseekV3ForCausalLM"
    kinds_of_layer = ("full_attention",)

    max_position_embeddings: Positions = 4096
    q_lora_rank: Width | Literal[0] | None = 1536
    kv_lora_rank: Count = 512
    qk_rope_head_dim: Count = 64
    qk_nope_head_dim: Count = 128
    v_head_dim: Count = 128
    rope_interleave: bool = True
    attention_bias: bool = False
    num_local_experts: Count = routed_experts(256)
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width = 2048
    routed_scaling_factor: PositiveFloat = 2.5
    n_group: Count = 8
    topk_group: Count = 4
    first_k_dense_replace: CountOrZero = 3

    def spec(self) -> ModelSpec:
        return replace(super().spec(), skipped=(self.draft_layer(),))

    @property
    def head_size(self) -> int:
        """What RoPE turns."""
        return self.qk_rope_head_dim

    def mixer(self, index: int) -> LatentAttentionSpec:
        scale, scaling = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5, self.scaling
        if scaling.kind != "default" and scaling.mscale_all_dim:
            scale *= yarn_growth(scaling.factor or 1, scaling.mscale_all_dim) ** 2
        return LatentAttentionSpec(
            query_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank or None,
            latent_size=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            scale=scale,
            rope=self.rope,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
        )

    def feed_forward(self, index: int) -> MlpSpec | MixtureSpec:
        return self.mlp() if index < self.first_k_dense_replace else self.mixture()
