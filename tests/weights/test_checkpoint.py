import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tierline import LLM, InputError, SamplingParams
from tierline.model.tensors import Slice
from tierline.weights import source
from tierline.weights.dummy import DummyWeights

UP = "model.layers.1.mlp.up_proj.weight"


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t.pop(UP), {}, f"no tensor {UP}"),
        (
            lambda t: t.update({UP: t[UP][:3]}),
            {},
            r"shape \[3, 36\], but config.json calls for \[50, 36\]",
        ),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), {}, f"{UP} is int8, without the scales"),
        (lambda t: t.update({UP: t[UP] * np.nan}), {}, f"{UP} holds a NaN.*damaged"),
        (
            lambda t: t.update({UP: t[UP] * 1e6}),
            {"dtype": "float16"},
            "in float16; set dtype to auto",
        ),
    ],
)
def test_bad_tensors(checkpoint, change, settings, message):
    change_tensors(checkpoint, change)
    with pytest.raises(InputError, match=message):
        LLM(checkpoint, **settings)


def test_an_unused_tensor_earns_a_notice(checkpoint, caplog):
    change_tensors(
        checkpoint, lambda t: t.update({"model.layers.0.mlp.up_proj.bias": t[UP][0].copy()})
    )
    LLM(checkpoint).shutdown()
    assert "such as model.layers.0.mlp.up_proj.bias" in caplog.text


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is not a whole"),
        ("model.safetensors", lambda data: data[:100], "index is cut short"),
        ("model.safetensors", lambda data: data + b"\n", "longer than its tensors"),
        ("model.safetensors", lambda data: b"", "index is cut short"),
        ("model.safetensors", lambda data: data[:8] + b"x" + data[9:], "index cannot be read"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors", None, "has no model.safetensors.*load_format to dummy"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-9], r"config.json:\d+: not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b"[" * 99999, "nested more than 32"),
        ("tokenizer.json", lambda data: b"{}", "tokenizer.json is not a tokenizer"),
        ("generation_config.json", lambda data: b'{"eos_token_id": "x"}', "eos_token_id should be"),
    ],
)
def test_bad_files(checkpoint, name, damage, message):
    data = (checkpoint / name).read_bytes()
    (checkpoint / name).unlink()
    if damage:
        (checkpoint / name).write_bytes(damage(data))
    with pytest.raises(InputError, match=message):
        LLM(checkpoint)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("b.safetensors", "has no b.safetensors"),
        ("../a", "outside its folder"),
        ("a" * 300, "no file's name"),
        ("\ud800", "no file's name"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_bad_shards(checkpoint, shard, message):
    (checkpoint / "model.safetensors").rename(checkpoint / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": shard}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=message):
        LLM(checkpoint)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_size_of_a_read_changes_nothing(make_llm, checkpoint, monkeypatch, load_format):
    params = SamplingParams(seed=1, logprobs=1)
    expected = make_llm(checkpoint, load_format=load_format).generate("Hi", params)
    monkeypatch.setattr(source, "CHUNK_BYTES", 1000)
    assert make_llm(checkpoint, load_format=load_format).generate("Hi", params) == expected


def test_dummy_values_depend_on_seed_name_and_place():
    def values(seed=0, name="a", first=0):
        [(chunk, _)] = DummyWeights(seed, "bfloat16").read(Slice(name, (9, 7), first, 9 - first))
        return chunk.view(np.float32).tolist()

    assert values(first=4) == values()[4 * 7 :]
    assert values(seed=1) != values() != values(name="b")
