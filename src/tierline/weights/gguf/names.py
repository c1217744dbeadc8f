"""Gives a model's spec the names that its tensors have in GGUF."""

from collections.abc import Container
from dataclasses import replace

from tierline.model import mixers
from tierline.model.spec import (
    BranchNorms,
    ExpertNames,
    LayerSpec,
    MixtureSpec,
    MlpSpec,
    ModelNames,
    ModelSpec,
    Norms,
    Skipped,
)

_MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.k_b_proj": "attn_k_b",
    "self_attn.v_b_proj": "attn_v_b",
    "self_attn.o_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_ALIASES = {
    **{
        f"{old}.{end}": f"{new}.{end}"
        for old, new in _MODULES.items()
        for end in ("weight", "bias")
    },
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.D": "ssm_d",
}
_LAYOUTS = tuple(
    ModelNames("token_embd", "blk", norm, "output") for norm in ("output_norm", "token_embd_norm")
)
_EXPERTS = tuple(
    ExpertNames(
        "ffn_gate_inp.weight", f"ffn_{gate}.weight", f"ffn_{up}.weight", "ffn_down_exps.weight"
    )
    for gate, up in (("gate_exps", "up_exps"), ("gate_up_exps", "gate_up_exps"))
)
_BRANCH_NORMS = BranchNorms(
    "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_2", "post_ffw_norm_1"
)


def renamed(spec: ModelSpec, stored: Container[str], draft_layers: range) -> ModelSpec:
    """The converter has added any `norm_offset` to the weights."""
    layers = (_Layer(f"blk.{i}.", stored).layer(layer) for i, layer in enumerate(spec.layers))
    sharing = (index for index, mixer in spec.attentions.items() if mixer.kv_layer is not None)
    skipped = (
        Skipped("multi-token prediction layer", tuple(f"blk.{index}." for index in draft_layers)),
        Skipped(
            "keys and values of layers that share another's",
            tuple(f"blk.{index}.attn_{part}" for index in sharing for part in "kv"),
        ),
    )
    return replace(
        spec,
        layers=tuple(layers),
        norm_offset=0.0,
        layouts=_LAYOUTS,
        aliases=_ALIASES,
        skipped=skipped,
    )


class _Layer:
    def __init__(self, prefix: str, stored: Container[str]) -> None:
        self._prefix, self._stored = prefix, stored

    def layer(self, spec: LayerSpec) -> LayerSpec:
        # What post_attention_norm is depends on the family.
        is_between = spec.mixer_norms.after or self._has("ffn_norm")
        between = (
            "attn_norm" if not spec.mixer else "ffn_norm" if is_between else "post_attention_norm"
        )
        first, second, part = spec.mixer_norms, spec.feed_forward_norms, spec.feed_forward
        return replace(
            spec,
            mixer=spec.mixer and self._mixer(spec.mixer),
            feed_forward=self._mixture(part)
            if isinstance(part, MixtureSpec)
            else part and self._mlp(part),
            mixer_norms=Norms(first.before and "attn_norm", first.after and "post_attention_norm"),
            feed_forward_norms=Norms(second.before and between, second.after and "post_ffw_norm"),
            output_scale_name=spec.output_scale_name and "layer_output_scale.weight",
        )

    def _has(self, name: str) -> bool:
        return f"{self._prefix}{name}.weight" in self._stored

    def _mixer(self, spec: mixers.MixerSpec) -> mixers.MixerSpec:
        match spec:
            case mixers.AttentionSpec():
                values = "attn_k" if spec.qkv_names[1:] == spec.qkv_names[-1:] * 2 else "attn_v"
                return replace(
                    spec,
                    qkv_names=("attn_qkv",)
                    if self._has("attn_qkv")
                    else ("attn_q", "attn_k", values),
                    output_name="attn_output",
                    qk_norm_names=("attn_q_norm", "attn_k_norm"),
                    sinks_name=spec.sinks_name and "attn_sinks.weight",
                )
            case mixers.LatentAttentionSpec():
                return replace(spec, split_ups=not self._has("attn_kv_b"))
            case mixers.DeltaRuleSpec():
                return replace(spec, grouped_tensors=self._has("ssm_in"))
            case mixers.MambaSpec():
                return replace(spec, name="mamba")
        return spec

    def _mlp(self, spec: MlpSpec, ending: str = "") -> MlpSpec:
        gate, up, down = (f"ffn_{part}{ending}" for part in ("gate", "up", "down"))
        return replace(spec, gate_up_names=(gate, up) if self._has(gate) else (up,), down_name=down)

    def _mixture(self, spec: MixtureSpec) -> MixtureSpec:
        ending, latent = "" if spec.norms else "_shexp", spec.latent
        return replace(
            spec,
            layouts=(_EXPERTS[self._has("ffn_gate_up_exps")],),
            choice_bias_name=spec.choice_bias_name and "exp_probs_b.bias",
            shared_expert=spec.shared_expert and self._mlp(spec.shared_expert, ending),
            shared_gate_name=spec.shared_gate_name and "ffn_gate_inp_shexp",
            expert_scales_name=spec.expert_scales_name and "ffn_down_exps.scale",
            norms=spec.norms and _BRANCH_NORMS,
            latent=latent
            and replace(latent, gate_up_names=("ffn_latent_down",), down_name="ffn_latent_up"),
        )
