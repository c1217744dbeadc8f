import pytest

from tests.checkpoints import MIXTURE, TINY
from tests.model.families.table import FAMILIES, GLM, NEMOTRON
from tierline import InputError
from tierline.model.families import spec_from_config
from tierline.model.huggingface.overrides import overridden


def spec(**changes):
    return spec_from_config({**TINY, **changes}, "config.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "olmo"}, "'olmo' is not supported. The nearest is olmo[23]"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "nearest is LlamaForCausalLM"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2.*GPT2LMHeadModel"),
        ({"model_type": None}, "model_type None"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with 'hqq'.*reads awq"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"hidden_act": "gelu"}, "hidden_act cannot be 'gelu'.*silu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'.*nearest is yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor has 0 values, but needs 6"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "each kind of layer"),
        ({"rope_parameters": {"factor": -1}}, r"\(or rope_parameters.factor\) cannot be -1"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention layers"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"head_dim": 7}, "even"),
        ({"hidden_size": "wide"}, "hidden_size cannot be 'wide'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({**GLM, "n_group": 5}, "n_group should divide n_routed_experts"),
        ({**GLM, "n_group": 6}, "topk_group should keep num_experts_per_tok experts"),
        ({**GLM, "n_group": 2, "topk_group": 3}, "at most n_group groups"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "a value for each layer"),
        ({"model_type": "mistral3"}, "text_config is missing"),
        ({"model_type": "mistral3", "text_config": TINY}, "mistral or ministral3, not 'llama'"),
        ({"model_type": "mistral3", "text_config": {}}, "text_config: vocab_size is missing"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 5}, "equal vocab_size"),
        ({**FAMILIES["gemma4_text"], "num_kv_shared_layers": 1}, "no earlier layer of its kind"),
        ({**FAMILIES["gemma4_text"], "top_k_experts": 9}, "at least as many num_experts"),
        ({**FAMILIES["qwen3_5_text"], "linear_num_key_heads": 4}, "multiple of linear_num_key"),
        ({**FAMILIES["qwen3_5_text"], "num_hidden_layers": 4}, "a value for each layer"),
        ({**FAMILIES["lfm2"], "conv_L_cache": 99}, "conv_L_cache"),
        ({**FAMILIES["granitemoehybrid"], "mamba_n_heads": 5}, "should be mamba_expand x"),
        ({**NEMOTRON, "time_step_limit": [2, 1]}, "a lower and an upper limit"),
        ({**NEMOTRON, "hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ({**MIXTURE, "num_experts_per_tok": 6}, "more than the 5 experts"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=f"^config.json: .*{message}"):
        spec(**changes)


def test_scaling_added_to_a_newer_file_keeps_its_base():
    linear = {"type": "linear", "factor": 2}
    added = spec(rope_parameters={"rope_type": "default", "rope_theta": 500}, rope_scaling=linear)
    assert added == spec(rope_theta=500, rope_scaling=linear)


def test_the_older_and_newer_rope_keys_mean_the_same():
    scaling = {"factor": 4, "original_max_position_embeddings": 1024}
    old = spec(rope_theta=500, rope_scaling={"type": "yarn", **scaling})
    assert old == spec(rope_parameters={"rope_type": "yarn", "rope_theta": 500, **scaling})
    assert old.context == 4096


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"model_type": "llama"}, None),
        ({"model_type": "mistral"}, 16),
        ({"model_type": "qwen2"}, None),
        ({"model_type": "qwen2", "use_sliding_window": True}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, 16),
        ({**MIXTURE, "use_sliding_window": True}, 16),
    ],
)
def test_a_window_counts_only_where_a_layer_uses_it(changes, window):
    assert spec(sliding_window=16, **changes).layers[-1].mixer.window == window


@pytest.mark.parametrize(
    ("outer", "inner", "tied"),
    [(None, None, True), (None, False, False), (True, False, True), (False, None, False)],
)
def test_a_wrapper_is_tied_as_it_says_or_else_as_its_text_model_does(outer, inner, tied):
    def stated(value):
        return {} if value is None else {"tie_word_embeddings": value}

    text = TINY | {"model_type": "mistral"} | stated(inner)
    assert spec(model_type="mistral3", text_config=text, **stated(outer)).tied_embeddings == tied


def test_an_override_of_one_kinds_rope_keeps_the_other():
    stored = {**TINY, **FAMILIES["olmo3"]}

    def ropes(overrides):
        layers = spec_from_config(overridden(stored, overrides), "").layers
        return [layer.mixer.rope for layer in layers[:2]]

    sliding, full = ropes({})
    for overrides in {"rope_scaling": {"factor": 2}}, {"rope_theta": 77}:
        assert [rope in (sliding, full) for rope in ropes(overrides)] == [True, False]
    changed = ropes({"rope_parameters": {"sliding_attention": {"rope_theta": 77}}})
    assert [rope in (sliding, full) for rope in changed] == [False, True]
