"""What a GGUF file's keys and tensors say about its model, in the words of config.json."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias

from tierline.errors import InputError
from tierline.weights.gguf.keys import Keys
from tierline.weights.tensor import StoredTensor, Tensor

Config: TypeAlias = dict[
    str, Any
]  # a value of None is left out, so that the family's default holds

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_MAX_LAYERS = _MAX_HEAD_SIZE = 4096


def stated(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


class Description:
    def __init__(self, keys: Keys, tensors: Mapping[str, Tensor]) -> None:
        """`keys` are those under the architecture's name."""
        self.keys, self.tensors = keys, tensors
        self.attention, self.rope, self.ssm = map(keys.under, ("attention", "rope", "ssm"))
        blocks = keys.size("block_count")
        self.layers = range(blocks - (keys.find("nextn_predict_layers", int) or 0))
        if not 0 < len(self.layers) <= blocks <= _MAX_LAYERS:
            raise keys.error("block_count", f"cannot be {blocks}")
        self.draft_layers = range(len(self.layers), blocks)
        self.hidden_size = keys.size("embedding_length")

    def has(self, name: str, layer: int | None = None) -> bool:
        """In that layer, or in any."""
        return any(
            f"blk.{i}.{name}" in self.tensors for i in (self.layers if layer is None else [layer])
        )

    def inputs(self, name: str) -> int | None:
        """Of the first layer's matrix of that name."""
        found = (self.tensors.get(f"blk.{index}.{name}.weight") for index in self.layers)
        return next((tensor.shape[-1] for tensor in found if tensor), None)

    def kinds(self, name: str, with_it: str, without: str) -> list[str]:
        return [with_it if self.has(name, index) else without for index in self.layers]

    def largest(self, name: str) -> int | None:
        """Of a key under `attention`, in which layers without attention have 0."""
        return max(self.attention.by_layer(name, len(self.layers))) or None

    @cached_property
    def heads(self) -> int:
        if (heads := self.largest("head_count")) is None or heads < 0:
            raise self.attention.error("head_count", "is missing or not positive")
        return heads

    @cached_property
    def head_size(self) -> int:
        whole = (self.inputs("attn_output") or self.hidden_size) // self.heads
        return max(1, self.attention.find("key_length", int) or whole)

    def common(self) -> Config:
        embedding, eps = self.tensors.get("token_embd.weight"), "layer_norm_rms_epsilon"
        if embedding is None:
            raise InputError(f"{self.keys.path} has no token_embd.weight, so it is no whole model")
        return {
            "vocab_size": embedding.shape[0],
            "hidden_size": self.hidden_size,
            "intermediate_size": self.inputs("ffn_down") or self.inputs("ffn_down_exps"),
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.largest("head_count_kv") or self.heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.keys.size("context_length"),
            "rms_norm_eps": self.attention.find(eps, float)
            or self.attention.require("layer_norm_epsilon", float),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "is_causal": self.attention.find("causal", bool),
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
            "mlp_bias": self.has("ffn_up.bias") or self.has("ffn_up_shexp.bias"),
            "rope_theta": self.rope.find("freq_base", float),
            "rope_scaling": self.scaling(),
        }

    def experts(self) -> Config:
        return {
            "num_local_experts": self.keys.find("expert_count", int) or 0,
            "num_experts_per_tok": self.keys.find("expert_used_count", int),
            "moe_intermediate_size": self.inputs("ffn_down_exps"),
            "norm_topk_prob": self.keys.find("expert_weights_norm", bool),
            "routed_scaling_factor": self.keys.find("expert_weights_scale", float) or 1.0,
            "n_group": self.keys.find("expert_group_count", int) or 1,
            "topk_group": self.keys.find("expert_group_used_count", int) or 1,
        }

    def dense_layers(self) -> list[int]:
        return [index for index in self.layers if not self.has("ffn_gate_inp.weight", index)]

    def windows(self, period: int) -> Config:
        """Unless the file says otherwise, the last of every `period` layers has no window."""
        window, name = self.attention.find("sliding_window", int), "sliding_window_pattern"
        if self.attention.is_list(name):
            slides = self.attention.listed(name, bool, len(self.layers)) or []
        else:
            period = self.attention.find(name, int) or period
            slides = [(index + 1) % period != 0 for index in self.layers]
        kinds = ["sliding_attention" if window and it else "full_attention" for it in slides]
        return {"sliding_window": window or 0, "layer_types": kinds}

    def sliding_rope(self, default_theta: float | None) -> Config:
        return {
            "sliding_rope": {"rope_theta": self.rope.find("freq_base_swa", float) or default_theta}
        }

    def partial_rope(self) -> Config:
        turned = self.rope.find("dimension_count", int)  # the half survives rounding down
        return {"partial_rotary_factor": turned and min(1.0, (turned + 0.5) / self.head_size)}

    def divisors(self, name: str) -> list[float] | None:
        """Of RoPE's frequencies."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        if (
            not isinstance(tensor, StoredTensor)
            or not tensor.shape <= (_MAX_HEAD_SIZE,)
            or tensor.shape[1:]
        ):
            raise InputError(f"{tensor.path}: {name} should be a short vector of floats")
        return list(tensor.values().tolist())

    def scaling(self) -> Config | None:
        keys = self.rope.under("scaling")
        kind, trained = keys.find("type", str), keys.find("original_context_length", int)
        every, short, long = map(self.divisors, ROPE_TENSORS)
        if every or short:  # longrope takes any divisors, so it stands in for llama3 too
            return stated(
                {
                    "rope_type": "longrope",
                    "short_factor": every or short,
                    "long_factor": every or long,
                    "attention_factor": 1.0 if every else keys.find("attn_factor", float),
                    "original_max_position_embeddings": None if every else trained,
                }
            )
        if factor := self.rope.find("scale_linear", float):
            return {"rope_type": "linear", "factor": factor}
        if kind in (None, "none"):
            return None
        return stated(
            {
                "rope_type": kind,
                "factor": keys.find("factor", float),
                "original_max_position_embeddings": trained,
                "attention_factor": keys.find("yarn_attn_factor", float),
                "beta_fast": keys.find("yarn_beta_fast", float),
                "beta_slow": keys.find("yarn_beta_slow", float),
                "truncate": keys.find("yarn_truncate", bool),
            }
        )
