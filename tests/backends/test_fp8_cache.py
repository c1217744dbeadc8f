"""A float8 KV cache on both backends, against transformers with its keys and values rounded."""

import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.masking_utils import eager_mask

from tests.backends.native.test_exactness import generate
from tests.checkpoints import prompt_of, random_model
from tests.model.test_reference import TINY_TOLERANCE, differences
from tests.storage.folders import disk_tier
from tests.weights.safetensors.packing import write_checkpoint
from tierline import LLM, InputError
from tierline.probe import runtime_of

# The first saturates some keys, and the last leaves most values subnormal.
SCALES = [(0.003, 0.7), (1.3, 90.0)]


def attend_in_fp8(module, queries, keys, values, *arguments, **options):
    keys, values = (
        (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        for x, scale in zip((keys, values), module.cache_scales, strict=True)
    )
    attend = sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, queries, keys, values, *arguments, **options)


transformers.AttentionInterface.register("fp8_cache", attend_in_fp8)
transformers.AttentionMaskInterface.register("fp8_cache", eager_mask)


def with_scales(checkpoint, folder, scales, names=("k_scale", "v_scale")):
    tensors = load_file(checkpoint / "model.safetensors") | {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor([scale])
        for layer, pair in enumerate(scales)
        for name, scale in zip(names, pair, strict=True)
    }
    return write_checkpoint(folder, checkpoint, tensors, {"quant_method": "fp8"})


@pytest.mark.parametrize("backend", ["native", "pytorch", "triton"])
@pytest.mark.parametrize(
    "names", [None, ("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")]
)
def test_against_transformers(request, saved_checkpoint, tmp_path, backend, names):
    reference = random_model()
    reference.set_attn_implementation("fp8_cache")
    for layer, pair in zip(reference.model.layers, SCALES, strict=True):
        layer.self_attn.cache_scales = pair if names else (1, 1)
    model = (
        with_scales(saved_checkpoint, tmp_path / "a", SCALES, names) if names else saved_checkpoint
    )
    if backend == "triton":
        request.getfixturevalue("gpu")
    settings = {
        "backend": backend.replace("triton", "pytorch"),
        "max_num_tokens": 25,
        "max_batch_size": 1,
    }
    with LLM(model, kv_cache_dtype="fp8_e4m3", **settings) as llm:
        assert runtime_of(llm).loaded.token_bytes == 2 * 2 * 2 * 12
        assert np.max(differences(reference, llm, prompt_of(30))) < TINY_TOLERANCE


def test_blocks_on_disk_belong_to_their_scales(make_llm, saved_checkpoint, tmp_path):
    def disk_hits(scales):
        model, tier = (
            with_scales(saved_checkpoint, tmp_path / "a", scales),
            disk_tier(tmp_path / "tier"),
        )
        settings = {"load_format": "auto", "kv_cache_config": {"dtype": "fp8", **tier}}
        return generate(make_llm, model, [prompt_of(70)], None, **settings)[2].disk_hit_tokens

    assert [disk_hits(scales) for scales in (SCALES, SCALES[::-1], SCALES)] == [0, 0, 64]


def test_a_scale_of_zero_matters_only_to_such_a_cache(saved_checkpoint, tmp_path):
    model = with_scales(saved_checkpoint, tmp_path / "a", [(1.0, 0.0)])
    LLM(model).shutdown()
    with pytest.raises(InputError, match=r"scales of layer 0's KV cache are 1\.0 and 0\.0"):
        LLM(model, kv_cache_dtype="fp8")
