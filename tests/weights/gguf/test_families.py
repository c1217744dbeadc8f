"""Every family, as llama.cpp's converter writes it."""

import json
from itertools import cycle

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.checkpoints import random_model
from tests.model.families.table import FAMILIES, FULL, SLIDING, rope
from tests.model.test_reference import TINY_TOLERANCE
from tests.weights.gguf.writing import encoded, read, write
from tests.weights.safetensors.packing import quantize
from tests.weights.wide import MOST_DIVERGENCE, logits_of, loss_of_codes, wide_config
from tierline.model.families import spec_from_config

pytestmark = pytest.mark.xdist_group("converter")

_GEMMA = {"query_pre_attn_scalar": 16}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}
_NO_DRAFT = {"num_nextn_predict_layers": 0}
_NORMED = {"norm_topk_prob": True}
# A file has no key for these, since all published models agree on them.
AS_PUBLISHED = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA3 | {"final_logit_softcapping": None},
    "gemma3_text": _GEMMA3,
    "gpt_oss": {"swiglu_limit": 7.0, **rope("yarn", truncate=False)},
    "lfm2": {"conv_bias": False},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": _NORMED,
    "qwen3_next": _NORMED,
    "nemotron_h": {"hybrid_override_pattern": "M*EM", "num_hidden_layers": 4, "mamba_num_heads": 8},
    "nemotron_h, latent experts": {
        "hybrid_override_pattern": "M*E",
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mlp_bias": False,
    },
}
VARIANTS = [
    "deepseek_v3, plain queries",
    "linear rope",
    "llama with biases, tied",
    "llama3 rope",
    "mistral3 around mistral, untied",
    "nemotron_h, latent experts",
    "smollm3, listed",
    "yarn rope",
    "yarn rope, scaled",
]
AS_PUBLISHED["deepseek_v3, plain queries"] = {"rope_interleave": True}
FUSED = "llama with biases, tied", "qwen3_5_moe_text"
NAMES = [*FAMILIES, *VARIANTS]


def save(name, folder):
    changes, published = wide_config(name), AS_PUBLISHED.get(name, {})
    if "text_config" in changes:
        changes["text_config"] |= published
    else:
        changes |= published
    random_model(**changes).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":  # the converter knows only the published names
        config["layer_types"] = [
            "attention" if k == FULL else "mamba" for k in config["layer_types"]
        ]
    (folder / "config.json").write_text(json.dumps(config))
    size = spec_from_config(config, name).vocab_size  # Gemma's converter counts the tokens
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": [0] * size}, "added_tokens": []})
    )


@pytest.fixture(scope="module")
def converted(convert, tmp_path_factory):
    """By name, a folder that has both the checkpoint and a.gguf."""
    folders, jobs = {name: tmp_path_factory.mktemp("family") for name in NAMES}, []
    for name, folder in folders.items():
        save(name, folder)
        fusing = ["--fuse-qkv", "--fuse-gate-up-exps"] if name in FUSED else []
        jobs.append([folder, "--outtype=f32", "--outfile", folder / "a.gguf", *fusing])
    convert(jobs)
    return folders


@pytest.mark.parametrize("name", NAMES)
def test_it_computes_what_the_original_checkpoint_does(converted, name):
    folder = converted[name]
    assert np.abs(logits_of(folder / "a.gguf") - logits_of(folder)).max() < TINY_TOLERANCE


def quantized(path):
    """Its matrices take types in turn, but an expert's gate and up have the same."""
    (keys, tensors), types = read(path), cycle(["Q8_0", "Q4_1", "Q5_0", "MXFP4", "Q4_0", "Q5_1"])
    for name, (data, _) in tensors.items():
        is_matrix = data.ndim > 1 and name.endswith("weight") and data.shape[-1] % 32 == 0
        if is_matrix and not any(part in name for part in ("norm", "gate_inp")):
            kind = "Q5_1" if "gate_exps" in name or "up_exps" in name else next(types)
            tensors[name] = encoded(data, kind), Type[kind]
    return keys, tensors


@pytest.mark.parametrize("name", [*FAMILIES, FUSED[0]])
def test_quantised_by_the_gguf_package(converted, tmp_path, name):
    model = quantized(converted[name] / "a.gguf")
    path, floats = write(tmp_path / "a.gguf", *model), write(tmp_path / "b.gguf", *model, True)
    assert np.array_equal(logits_of(floats), logits_of(path, dtype="float32"))
    assert 0 < loss_of_codes(path, name) < MOST_DIVERGENCE


def test_the_converter_dequantises_gptq_as_we_do(convert, converted, tmp_path):
    packed, _ = quantize(converted["llama"], tmp_path, "gptq")
    convert([[packed, "--outtype=f32", "--outfile", tmp_path / "a.gguf"]])
    expected = logits_of(tmp_path / "a.gguf")
    assert np.abs(logits_of(packed, dtype="float32") - expected).max() < TINY_TOLERANCE
