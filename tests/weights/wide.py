"""The tiny models of every family, widened so that their rows are whole blocks of codes."""

import numpy as np

from tests.checkpoints import prompt_of
from tests.model.families.table import FAMILIES, LONGROPE, VARIANTS
from tierline import LLM
from tierline.probe import runtime_of

# The promise for every format. These random models come out near 1e-4.
MOST_DIVERGENCE = 0.005
_COMMON = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "intermediate_size": 96}
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_WHERE_PRESENT = {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
    "global_head_dim": 32,
    "linear_value_head_dim": 16,
    "mamba_head_dim": 16,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "block_multiple_of": 32,
    "hidden_size_per_layer_input": 32,
}


def widened(changes):
    if "text_config" in changes:
        return changes | {"text_config": widened(changes["text_config"])}
    wide = (
        changes | _COMMON | {key: size for key, size in _WHERE_PRESENT.items() if changes.get(key)}
    )
    if "kv_lora_rank" in changes:
        wide |= {"head_dim": changes["head_dim"], "num_key_value_heads": 4}
    if changes.get("model_type") == "phi3":
        factors = {"short_factor": [1.0, 1.5, 2.0] * 2, "long_factor": [1.2, 4.0, 9.0] * 2}
        wide |= {
            "partial_rotary_factor": 0.75,
            "rope_parameters": LONGROPE["rope_parameters"] | factors,
        }
    return wide


def wide_config(name):
    return widened((FAMILIES | VARIANTS)[name])


def logits_of(model, **settings):
    with LLM(model, skip_tokenizer_init=True, **{"kv_cache_dtype": "float32", **settings}) as llm:
        return runtime_of(llm).logits_of(prompt_of(70), 0)


def loss_of_codes(model, name="llama"):
    """Against its own weights in float32.

    Each token takes every expert here. Random experts have nothing in common, so one near tie in a
    router would outweigh all rounding.
    """
    config = wide_config(name)
    inner, changes = config.get("text_config", config), {}
    if count := next(filter(None, map(inner.get, _EXPERT_COUNTS)), 0):
        changes = {"top_k_experts" if "top_k_experts" in inner else "num_experts_per_tok": count}
        changes |= {"topk_group": inner["n_group"]} if "n_group" in inner else {}
    if changes and inner is not config and model.suffix != ".gguf":
        changes = {"text_config": changes}
    both = (logits_of(model, model_kwargs=changes, dtype=dtype) for dtype in ("float32", "auto"))
    return divergence(*both)


def divergence(expected, found):
    """The mean KL divergence of two runs' logits."""
    p, q = (x - np.log(np.exp(x).sum(1, keepdims=True)) for x in np.float64([expected, found]))
    return (np.exp(p) * (p - q)).sum(1).mean()
