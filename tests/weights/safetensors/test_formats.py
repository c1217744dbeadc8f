"""Quantised safetensors, against the same weights in float32."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import random_model
from tests.model.families.table import FAMILIES
from tests.weights.safetensors.packing import FORMATS, quantize, write_checkpoint
from tests.weights.wide import MOST_DIVERGENCE, logits_of, loss_of_codes, wide_config
from tierline import LLM, InputError
from tierline.model.tensors import Slice
from tierline.probe import runtime_of
from tierline.weights import source
from tierline.weights.rearranging import read_floats

UP = "model.layers.1.mlp.up_proj."


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    random_model(**wide_config("llama")).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def check(packed, plain, name="llama"):
    assert np.array_equal(logits_of(plain), logits_of(packed, dtype="float32"))
    assert abs(loss_of_codes(packed, name)) < MOST_DIVERGENCE


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_read_exactly_and_kept_as_codes(llama, tmp_path, caplog, monkeypatch, format):
    packed, plain = quantize(llama, tmp_path, format)
    monkeypatch.setattr(source, "CHUNK_BYTES", 1000)
    check(packed, plain)
    caplog.clear()
    with LLM(packed, quantization=FORMATS[format][0]["quant_method"]) as llm:
        runtime = runtime_of(llm)
        checkpoint = runtime.model.open_weights(runtime.loaded.settings).source
    assert "dequantised" not in caplog.text
    assert "no use for" not in caplog.text
    weight = load_file(plain / "model.safetensors")[f"{UP}weight"].numpy()
    for rows in range(1), range(3, 45), range(41, 96):  # as a rank might read them
        chunks = read_floats(checkpoint, Slice.whole(f"{UP}weight", *weight.shape).narrowed(rows))
        assert np.array_equal(
            np.concatenate([c.view(np.float32) for c, _ in chunks]), weight[rows].ravel()
        )


@pytest.mark.parametrize(("index", "family"), list(enumerate(FAMILIES)))
def test_every_family_with_the_formats_in_turn(tmp_path, index, family):
    random_model(**wide_config(family)).save_pretrained(tmp_path / "original")
    check(*quantize(tmp_path / "original", tmp_path, list(FORMATS)[index % len(FORMATS)]), family)


def test_each_expert_has_an_order_of_its_own(tmp_path, caplog):
    """Its gate and up have the same, since they have the same inputs."""
    random_model(**wide_config("mixtral")).save_pretrained(tmp_path / "original")
    packed, _ = quantize(tmp_path / "original", tmp_path, "gptq, act-order")
    logits_of(packed)
    assert "GPTQ 4-bit are dequantised" in caplog.text
    tensors = load_file(packed / "model.safetensors")
    tensors |= {
        name: tensors[name.replace("w3", "w1")] for name in tensors if name.endswith("w3.g_idx")
    }
    write_checkpoint(packed, tmp_path / "original", tensors, FORMATS["gptq, act-order"][0])
    caplog.clear()
    logits_of(packed)
    assert "dequantised" not in caplog.text
    assert loss_of_codes(packed, "mixtral") < MOST_DIVERGENCE


def test_gpt_oss_as_it_is_published(tmp_path, caplog):
    random_model(**wide_config("gpt_oss")).save_pretrained(original := tmp_path / "original")
    plain = load_file(original / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = write_checkpoint(tmp_path / "packed", original, packed, {"quant_method": "mxfp4"})
    with LLM(folder, quantization="int8") as llm:
        assert runtime_of(llm).loaded.quantization == "MXFP4 + int8"
    assert "dequantised" not in caplog.text
    check(folder, write_checkpoint(tmp_path / "plain", original, plain), "gpt_oss")


def test_pytorch_says_what_dequantising_takes(llama, tmp_path, caplog):
    packed, plain = quantize(llama, tmp_path, "awq")
    found, expected = (logits_of(m, backend="pytorch", dtype="float32") for m in (packed, plain))
    assert np.array_equal(found, expected)
    assert "Weights in AWQ 4-bit are dequantised as they load, and then take 240" in caplog.text


def test_settings_in_a_file_of_their_own(llama, tmp_path):
    packed, _ = quantize(llama, tmp_path, "gptq")
    expected = logits_of(packed)
    (packed / "config.json").write_text((llama / "config.json").read_text())
    with pytest.raises(InputError, match="whether they are GPTQ's or AWQ's"):
        LLM(packed)
    (packed / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert np.array_equal(logits_of(packed), expected)


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("gptq", "scales", None, "up_proj has no scales"),
        ("gptq", "qweight", lambda t: t[:, :90], r"qweight of shape \[8, 90\], and not \[8, 96\]"),
        ("gptq", "g_idx", torch.zeros_like, "groups are not of 32 inputs each"),
        ("gptq", "scales", lambda t: t / 0, "up_proj.weight holds a NaN or an infinity"),
        ("gptq, act-order", "qzeros", torch.zeros_like, "though quantization_config says sym"),
        ("awq", "qzeros", lambda t: t.float(), "has qzeros of type float32"),
        ("w4", "weight_shape", lambda t: t << 40, "cannot hold"),
        ("w4", "weight_scale", lambda t: t[:95], r"\[95, 2\] scales, which do not divide"),
        ("fp8", "weight", lambda t: t.float().fill_(torch.nan).to(t.dtype), "holds a NaN"),
        ("fp8", "weight", lambda t: t.to(torch.float8_e5m2), "is F8_E5M2"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "one positive scale"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(64), "to no format that Tierline"),
    ],
)
def test_bad_tensors(llama, tmp_path, format, name, change, message):
    packed, _ = quantize(llama, tmp_path, format)
    tensors = load_file(packed / "model.safetensors")
    old = tensors.pop(UP + name, None)
    changed = {UP + name: change(old)} if change else {}
    with pytest.raises(InputError, match=message):
        LLM(write_checkpoint(packed, llama, tensors | changed, FORMATS[format][0]))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with 'bitsandbytes', which is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv' is not supported"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format .*marlin"),
        ({"quant_method": "compressed-tensors", "format": "lut-b"}, "format.*lut-b"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotates"),
    ],
)
def test_other_formats_are_refused_before_any_weight_is_needed(tiny, scheme, message):
    with pytest.raises(InputError, match=message):
        LLM(tiny, model_kwargs={"quantization_config": scheme})
