"""Tokens from a file's vocabulary, against those of the original tokenizer."""

import random
import unicodedata

import pytest
from huggingface_hub import snapshot_download

from tests.checkpoints import SMOLLM
from tests.model.test_reference import SYSTEM
from tests.weights.gguf.writing import tiny_llama, write
from tierline.config.settings import Settings
from tierline.runtime import ModelInfo, open_model_files
from tierline.text.tokenizer import Tokenizer

pytestmark = pytest.mark.xdist_group("converter")

PIECES = [
    *("Hello", " world", "It's", "they'LL", "CamelCaseWord", "snake_case", "x=y+1;", "a/b", "..."),
    *("7", "2026", "3.14159", "1,000,000", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n "),
    *("naïve", "e\u0301", "Привет", "你好\uff0c世界", "こんにちは", "नमस्ते", "مرحبا"),
    *("🙂", "👩‍🚀", "\x00", "\x7f"),
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|", "<s>"),
]


def varied_texts():
    rng = random.Random(0)
    return ["", *("".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(500))]


def assert_same_tokenizer(path, original):
    ours, theirs = (Tokenizer(open_model_files(str(name))) for name in (path, original))
    for text in varied_texts():
        assert ours.encode(text) == (tokens := theirs.encode(text)), text
        assert ours.decode(tokens, False) == theirs.decode(tokens, False)
    assert (ours.vocab_size, ours.eos_token_id) == (theirs.vocab_size, theirs.eos_token_id)
    messages, values = [SYSTEM, {"role": "user", "content": "Hi"}], {"add_generation_prompt": True}
    assert len({t.chat_template.render(messages, None, values) for t in (ours, theirs)}) == 1


def test_smollm_through_the_converter(convert, tmp_path):
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json"])
    convert([[folder, "--vocab-only", "--outtype=f16", "--outfile", tmp_path / "a.gguf"]])
    assert_same_tokenizer(tmp_path / "a.gguf", folder)


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gpt-2", "starcoder", "gemma-4"]
)
def test_the_tokens_that_llama_cpp_recorded_from_the_original(llama_cpp, name):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(open_model_files(str(path)))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 30
    for text, line in zip(texts, lines, strict=False):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # the original composes these, and llama.cpp does not
        assert tokenizer.encode(text, False) == (tokens := list(map(int, line.split()))), text
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    ("added", "ends"),
    [(["<end_of_turn>", "<|end|>"], {256, 257}), (["<|end|>", "<|return|>"], {257})],
)
def test_tokens_that_end_a_turn_end_an_output(tmp_path, added, ends):
    keys, tensors = tiny_llama("Q8_0", layers=1)
    keys["tokenizer.ggml.tokens"][256:258] = added
    keys["tokenizer.ggml.eos_token_id"] = 5
    model = write(tmp_path / "a.gguf", keys, tensors)
    assert ModelInfo(Settings(model=model)).end_tokens == {5, *ends}


def spelt(tmp_path, text, tokens, types, **keys):
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "add_bos_token": False} | keys
    keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    path = write(tmp_path / "a.gguf", keys | {"general.architecture": "llama"}, {})
    return [tokens[token] for token in Tokenizer(open_model_files(str(path))).encode(text)]


def test_a_run_of_spaces_takes_the_longest_token_first(tmp_path):
    tokens = ["\u2581", "  ", "   ", "    ", "     "]
    assert spelt(tmp_path, " " * 6, tokens, [1, 4, 4, 4, 4], add_space_prefix=False) == [
        " " * 5,
        "\u2581",
    ]


def test_mistral_adds_no_space_after_a_special_token(tmp_path):
    tokens = ["\u2581", "a", "\u2581a", "[INST]"]
    assert spelt(tmp_path, "a[INST] a", tokens, [1, 1, 1, 3]) == ["\u2581a", "[INST]", "\u2581a"]


def test_an_end_token_that_was_left_ordinary(tmp_path):
    tokens = ["a", "<|im_end|>"]
    assert spelt(tmp_path, "a<|im_end|>", tokens, [1, 1], add_space_prefix=False) == tokens
    assert ModelInfo(Settings(model=tmp_path / "a.gguf")).end_tokens == {1}
