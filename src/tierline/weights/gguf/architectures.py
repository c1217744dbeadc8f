"""For each GGUF architecture, the family that runs it and the keys that are particular to that."""

from collections.abc import Callable

from tierline.weights.gguf.description import Config, Description, stated

_SIGMOID = 2


def config_of(architecture: str, model: Description) -> Config:
    return stated(model.common() | ARCHITECTURES[architecture](model))


def _as(
    model_type: str, *others: Callable[[Description], Config]
) -> Callable[[Description], Config]:
    def config(model: Description) -> Config:
        return {key: value for part in others for key, value in part(model).items()} | {
            "model_type": model_type
        }

    return config


def _llama(model: Description) -> Config:
    """Mistral and Mixtral are written as this too, without their windows."""
    if model.has("ffn_gate_inp.weight"):
        return {"model_type": "mixtral", **model.experts()}
    return {"model_type": "llama", **model.partial_rope()}


def _mistral3(model: Description) -> Config:
    if (scaling := model.scaling()) is None:
        return {"model_type": "llama"}
    growth = model.rope.find("scaling.yarn_log_multiplier", float)
    beta = model.attention.find("temperature_scale", float)
    scaling |= stated({"mscale": 1.0, "mscale_all_dim": growth, "llama_4_scaling_beta": beta})
    return {"model_type": "ministral3", "rope_scaling": scaling}


def _smollm3(model: Description) -> Config:
    return {"no_rope_layers": model.attention.listed("rope_pattern", bool, len(model.layers))}


def _olmo2(model: Description) -> Config:
    if not model.attention.find("sliding_window", int):
        return {"model_type": "olmo2"}
    rope = model.sliding_rope(model.rope.find("freq_base", float))
    return {"model_type": "olmo3", **model.windows(4), **rope}


def _phi3(model: Description) -> Config:
    return model.partial_rope() | {
        "sliding_window": model.attention.find("sliding_window", int),
        "original_max_position_embeddings": model.rope.find("scaling.original_context_length", int),
    }


def _qwen_experts(model: Description, renormalise: bool = True) -> Config:
    return model.experts() | {
        "norm_topk_prob": renormalise,
        "mlp_only_layers": model.dense_layers(),
        "shared_expert_intermediate_size": model.inputs("ffn_down_shexp"),
    }


def _qwen2_moe(model: Description) -> Config:
    return _qwen_experts(model, renormalise=False) | {"qkv_bias": model.common()["attention_bias"]}


def _delta_rule(model: Description) -> Config:
    heads = model.ssm.size("time_step_rank")
    return model.partial_rope() | {
        "layer_types": model.kinds("ssm_a", "linear_attention", "full_attention"),
        "linear_conv_kernel_dim": model.ssm.size("conv_kernel"),
        "linear_key_head_dim": model.ssm.size("state_size"),
        "linear_num_key_heads": model.ssm.size("group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": model.ssm.size("inner_size") // heads,
    }


def _gemma(model: Description, period: int, layers_of_27b: int) -> Config:
    """The file does not say what scales the queries. Only the 27B models differ in that."""
    is_27b = len(model.layers) == layers_of_27b
    return model.windows(period) | {
        "query_pre_attn_scalar": model.hidden_size // model.heads if is_27b else model.head_size,
        "attn_logit_softcapping": model.keys.find("attn_logit_softcapping", float),
        "final_logit_softcapping": model.keys.find("final_logit_softcapping", float),
    }


def _gemma2(model: Description) -> Config:
    return _gemma(model, 2, 46)


def _gemma3(model: Description) -> Config:
    return _gemma(model, 6, 62) | model.sliding_rope(None)


def _gemma4(model: Description) -> Config:
    config, keys, count = (
        _gemma(model, 6, 0) | model.sliding_rope(None),
        model.keys,
        len(model.layers),
    )
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    sizes = model.head_size, model.attention.size("key_length_swa")
    kv_heads = model.attention.by_layer("head_count_kv", count)
    divisors = model.divisors("rope_freqs.weight") or [1.0]  # huge where a pair does not turn
    experts = model.experts()
    return config | {
        "per_layer_config": {
            index: {"head_dim": sizes[slides[index]], "num_key_value_heads": kv_heads[index]}
            for index in model.layers
        },
        "rope_scaling": {"rope_type": "proportional"},
        "partial_rotary_factor": min(1.0, (divisors.count(1) + 0.25) / len(divisors)),
        "attention_k_eq_v": any(
            model.has("attn_k.weight", i) and not model.has("attn_v.weight", i)
            for i in model.layers
        ),
        "num_kv_shared_layers": model.attention.find("shared_kv_layers", int),
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length", count))) > 1,
        "hidden_size_per_layer_input": keys.find("embedding_length_per_layer_input", int) or 0,
        "vocab_size_per_layer_input": model.common()["vocab_size"],
        "enable_moe_block": model.has("ffn_gate_inp.weight"),
        "num_local_experts": experts["num_local_experts"] or None,
        "top_k_experts": experts["num_experts_per_tok"] or None,
        "moe_intermediate_size": experts["moe_intermediate_size"],
    }


def _gpt_oss(model: Description) -> Config:
    scaling = {"truncate": False} | (model.scaling() or {"rope_type": "default"})
    return model.experts() | model.windows(2) | {"rope_scaling": scaling}


def _grouped_experts(model: Description) -> Config:
    # Without the key, only the sigmoid's bias tells DeepSeek-V3 from V2.
    usual = (
        _SIGMOID if model.has("exp_probs_b.bias") or not model.has("ffn_gate_inp.weight") else None
    )
    if (model.keys.find("expert_gating_func", int) or usual) != _SIGMOID:
        raise model.keys.error("expert_gating_func", "is not the sigmoid, which this family needs")
    experts = model.experts()
    return experts | {
        "norm_topk_prob": bool(experts["norm_topk_prob"]),
        "n_shared_experts": model.keys.find("expert_shared_count", int),
        "first_k_dense_replace": len(model.dense_layers()),
    }


def _glm4_moe(model: Description) -> Config:
    return model.partial_rope() | {"use_qk_norm": model.has("attn_q_norm.weight")}


def _latent_attention(model: Description) -> Config:
    keys, turned, scaling = model.attention, model.rope.size("dimension_count"), model.scaling()
    if scaling and (growth := model.rope.find("scaling.yarn_log_multiplier", float)):
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * growth, 6))
    return {
        "q_lora_rank": keys.find("q_lora_rank", int) or 0,
        "kv_lora_rank": keys.size("kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": (keys.find("key_length_mla", int) or model.head_size) - turned,
        "v_head_dim": keys.find("value_length_mla", int) or keys.size("value_length"),
        "attention_bias": model.has("attn_kv_a_mqa.bias"),
        "rope_scaling": scaling,
    }


def _granite(model: Description) -> Config:
    """One with a shared expert, or without RoPE, runs as a hybrid that has no Mamba-2 layer."""
    turns = model.rope.find("scaling.finetuned", bool) is not False
    is_hybrid = model.has("ssm_a") or model.has("ffn_up_shexp.weight") or not turns
    plain = "granitemoe" if model.has("ffn_gate_inp.weight") else "granite"
    config = model.experts() | {
        "model_type": "granitemoehybrid" if is_hybrid else plain,
        "intermediate_size": model.inputs("ffn_down_exps") or model.inputs("ffn_down"),
        "shared_intermediate_size": model.inputs("ffn_down_shexp") or model.inputs("ffn_down"),
        "embedding_multiplier": model.keys.find("embedding_scale", float),
        "residual_multiplier": model.keys.find("residual_scale", float),
        "attention_multiplier": model.attention.find("scale", float) or model.head_size**-0.5,
        "logits_scaling": model.keys.find("logit_scale", float),
        "position_embedding_type": "rope" if turns else "nope",
        "layer_types": model.kinds("ssm_a", "mamba", "attention"),
    }
    if not model.has("ssm_a"):
        return config
    return config | {
        "mamba_n_heads": model.ssm.size("time_step_rank"),
        "mamba_n_groups": model.ssm.size("group_count"),
        "mamba_d_state": model.ssm.size("state_size"),
        "mamba_d_conv": model.ssm.size("conv_kernel"),
        "mamba_expand": model.ssm.size("inner_size") // model.hidden_size,
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
    }


def _nemotron_h(model: Description) -> Config:
    letters = {"ssm_a": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}
    pattern = (next((letters[n] for n in letters if model.has(n, i)), "-") for i in model.layers)
    heads = model.ssm.size("time_step_rank")
    return (_grouped_experts(model) if model.has("ffn_gate_inp.weight") else {}) | {
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": model.common()["rms_norm_eps"],
        "intermediate_size": model.common()["intermediate_size"] or 1,
        "mamba_num_heads": heads,
        "mamba_head_dim": model.ssm.size("inner_size") // heads,
        "ssm_state_size": model.ssm.size("state_size"),
        "n_groups": model.ssm.size("group_count"),
        "conv_kernel": model.ssm.size("conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_in.bias"),
        "moe_shared_expert_intermediate_size": model.inputs("ffn_down_shexp"),
        "moe_latent_size": model.inputs("ffn_latent_up"),
    }


def _lfm2(model: Description) -> Config:
    return {
        "layer_types": model.kinds("shortconv.conv.weight", "conv", "full_attention"),
        "norm_eps": model.common()["rms_norm_eps"],
        "conv_L_cache": model.keys.size("shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": len(model.dense_layers()),
        "use_expert_bias": model.has("exp_probs_b.bias"),
    }


ARCHITECTURES: dict[str, Callable[[Description], Config]] = {
    "deepseek2": _as("deepseek_v3", _grouped_experts, _latent_attention),
    "gemma2": _as("gemma2", _gemma2),
    "gemma3": _as("gemma3_text", _gemma3),
    "gemma4": _as("gemma4_text", _gemma4),
    "glm4moe": _as("glm4_moe", _grouped_experts, _glm4_moe),
    "gpt-oss": _as("gpt_oss", _gpt_oss),
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _as("lfm2", _lfm2),
    "lfm2moe": _as("lfm2_moe", _lfm2, Description.experts),
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h": _as("nemotron_h", _nemotron_h),
    "nemotron_h_moe": _as("nemotron_h", _nemotron_h),
    "olmo2": _olmo2,
    "phi3": _as("phi3", _phi3),
    "qwen2": _as("qwen2"),
    "qwen2moe": _as("qwen2_moe", _qwen2_moe),
    "qwen3": _as("qwen3"),
    "qwen35": _as("qwen3_5_text", _delta_rule),
    "qwen35moe": _as("qwen3_5_moe_text", _delta_rule, _qwen_experts),
    "qwen3moe": _as("qwen3_moe", _qwen_experts),
    "qwen3next": _as("qwen3_next", _delta_rule, _qwen_experts),
    "smollm3": _as("smollm3", _smollm3),
}
