"""Naming a GGUF model, running it from the commands, and what is said about a bad one."""

import json
import struct

import numpy as np
import pytest

from tests.checkpoints import write_tokenizer
from tests.fuzz.caps import capped
from tests.weights.gguf.writing import tiny_llama, write
from tests.weights.wide import logits_of
from tierline import LLM, InputError, SamplingParams
from tierline.weights.gguf.naming import choose, models_among

NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.IQ4_XS.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]
NAMES += ["m-f16.gguf", "README.md", *(f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (2, 1))]


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m-Q8_0.gguf", *tiny_llama("Q8_0", layers=1))


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "set").mkdir()
    write(tmp_path / "set" / "m.gguf", *tiny_llama("Q8_0", layers=1), split_max_tensors=4)
    return sorted((tmp_path / "set").iterdir())


@pytest.mark.parametrize(
    ("label", "chosen"),
    [(None, 0), ("q4_k_m", 0), ("UD-Q4_K_M", 1), ("IQ4_XS", 2), ("F16", 5), ("Q8_0", 8)],
)
def test_a_label_chooses_a_file(label, chosen):
    assert choose("repo", models_among(NAMES), label) == NAMES[chosen]


def test_every_way_to_name_a_model(model, parts, tmp_path, monkeypatch):
    expected = logits_of(model)
    (tmp_path / "sha256-blob").symlink_to(model)
    monkeypatch.chdir(tmp_path)
    for name in model.name, "sha256-blob", f"{tmp_path}:q8_0", *parts, tmp_path / "set":
        assert np.array_equal(logits_of(name), expected)
    with pytest.raises(
        InputError, match=r"no GGUF file with the label 'Q4_K'; it has 'm-Q8_0\.gguf"
    ):
        LLM(f"{tmp_path}:Q4_K")
    with pytest.raises(InputError, match=r"there is no file '\S*n\.gguf'"):
        LLM(tmp_path / "n.gguf")


def test_the_commands(tierline, model, tmp_path):
    def bench(*arguments):
        done = tierline("bench", "--model", model, *arguments, "--report_json", "report.json")
        assert done.status == 0, done.err
        return json.loads((tmp_path / "report.json").read_text())

    report = bench("throughput", "--num_requests=2", "--quantization=gguf")
    assert report["engine"]["quantization"] == "Q8_0"
    (tmp_path / "text").write_text("the hen and the heron " * 9)
    report = bench("accuracy", "--text=text")
    assert report["reference"]["dtype"] == "float32"
    assert 0 < report["accuracy"]["mean_kl_divergence"] < 0.005


def test_chat_takes_all_from_the_file(model):
    with LLM(model) as llm:
        [result] = llm.chat([{"role": "user", "content": "he"}], SamplingParams(max_tokens=2))
    assert result.prompt_token_ids[0] == 256
    assert result.prompt_token_ids.count(258) == 1


def test_a_set_that_lacks_a_part_or_is_misnamed(parts):
    with pytest.raises(InputError, match="is part 1 of 3, but its name makes it part 1 of 1"):
        LLM(renamed := parts[0].rename(parts[0].with_name("m.gguf")))
    renamed.rename(parts[0])
    parts[2].replace(parts[1])
    with pytest.raises(InputError, match="is part 3 of 3, but its name makes it part 2"):
        LLM(parts[0])
    parts[1].unlink()
    with pytest.raises(InputError, match=r"has no m-00002-of-00003\.gguf"):
        LLM(parts[0])


def put(offset, code, value):
    """Changes a number at an offset, or at one from the end of the first occurrence of a name."""

    def damage(data):
        name, at = offset if type(offset) is tuple else (b"", offset)
        struct.pack_into(f"<{code}", data, data.index(name) + len(name) + at, value)
        return data

    return damage


EMBEDDING = (
    b"token_embd.weight"  # then 4 bytes for its 2 dimensions, those, its type and its offset
)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "ends before 'blk.0.ffn_norm.weight' does"),
        (lambda data: data[:900], "header is cut short"),
        (lambda data: b"", "does not start with GGUF"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
        (put(4, "I", 1), "is of version 1"),
        (put(4, "I", 3 << 24), "big-endian"),
        (put(8, "Q", 1 << 60), "claims 1,152,921,504,606,846,976 tensors"),
        (put(16, "Q", 1 << 40), "keys, where the limit is 16,384"),
        (put(24, "Q", 1 << 33), "bytes in a name"),
        (put((b"ggml.tokens", 8), "Q", 1 << 31), "strings in tokenizer.ggml.tokens"),
        (put((b"ggml.token_type", 8), "Q", 1 << 62), "header is cut short"),
        (put((b"block_count", 0), "I", 77), "'llama.block_count' has the unknown type 77"),
        (put((b"block_count", 4), "I", 1 << 29), "llama.block_count cannot be 536870912"),
        (put((b"block_count", 4), "I", 2), "has no tensor blk.1.attn_norm.weight"),
        (put((EMBEDDING, 0), "I", 900), "has 900 dimensions"),
        (put((EMBEDDING, 4), "Q", 250), r"shape \[259, 250\] cannot be Q8_0"),
        (put((EMBEDDING, 12), "Q", 1 << 63), "ends before 'token_embd.weight' does"),
        (put((EMBEDDING, 20), "I", 200), "has type 200, which is unknown"),
        (put((EMBEDDING, 24), "Q", 1 << 50), "ends before 'token_embd.weight' does"),
        (put((EMBEDDING, 24), "Q", 64), "overlaps the tensor before it"),
        (put((EMBEDDING, 24), "Q", 3), "is not aligned"),
    ],
)
def test_a_damaged_file(model, damage, message):
    model.write_bytes(damage(bytearray(model.read_bytes())))
    with capped(), pytest.raises(InputError, match=message):
        LLM(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "falcon"}, "'falcon of GGUF' is not supported"),
        ({"llama.embedding_length": None}, "key llama.embedding_length is missing"),
        ({"llama.context_length": "long"}, "should be a whole number, not 'long'"),
        ({"llama.attention.head_count_kv": 2}, r"attn_k.weight has the shape \[128, 256\]"),
        ({"llama.rope.scaling.type": "wavy"}, "RoPE scaling 'wavy' is not supported"),
        ({"tokenizer.ggml.model": "rwkv"}, "unknown tokenizer 'rwkv'"),
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking'.*the tokenizer setting"),
        ({"tokenizer.ggml.merges": ["h x y"]}, "the vocabulary in .* is not a tokenizer"),
        ({"prism.hadamard.version": 1}, "inputs are rotated"),
    ],
)
def test_keys_that_cannot_be_used(tmp_path, changes, message):
    keys, tensors = tiny_llama("Q8_0", layers=1)
    with pytest.raises(InputError, match=message):
        LLM(write(tmp_path / "a.gguf", keys | changes, tensors))


def test_another_tokenizer_stands_in_for_an_unknown_one(tmp_path):
    keys, tensors = tiny_llama("Q8_0", layers=1)
    path = write(tmp_path / "a.gguf", keys | {"tokenizer.ggml.pre": "viking"}, tensors)
    with LLM(path, tokenizer=write_tokenizer(tmp_path)) as llm:
        assert len(llm.generate("he")[0].prompt_token_ids) == 2


def test_bad_tensors(tmp_path):
    keys, tensors = tiny_llama("Q8_0", layers=1)
    extra = {"blk.0.ffn_up.scale": tensors["output_norm.weight"]}
    with pytest.raises(InputError, match=r"no use for, such as blk\.0\.ffn_up\.scale"):
        LLM(write(tmp_path / "a.gguf", keys, tensors | extra))
    tensors["blk.0.ffn_up.weight"][0][7, 34:36] = 0xFF
    with pytest.raises(InputError, match=r"blk\.0\.ffn_up\.weight holds a NaN"):
        LLM(write(tmp_path / "a.gguf", keys, tensors))


def test_settings_that_name_another_format(model, checkpoint):
    with pytest.raises(InputError, match=r"quantization is awq, but .* is quantised with gguf"):
        LLM(model, quantization="awq_marlin")
    with pytest.raises(InputError, match=r"load_format is gguf, but .* is safetensors"):
        LLM(checkpoint, load_format="gguf")
