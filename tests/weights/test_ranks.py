"""Quantised checkpoints on several ranks."""

import pytest

from tests.backends.pytorch.agreement import ExactTrial
from tests.checkpoints import random_model
from tests.cluster.launched import launched
from tests.model.parallel.test_layouts import sizes
from tests.weights.gguf.writing import TUNED, tiny_llama, write
from tests.weights.safetensors.packing import quantize
from tests.weights.wide import wide_config
from tierline.backends.native.backend import NativeBackend
from tierline.config.settings import Settings
from tierline.model.parallel.layout import Layout
from tierline.runtime import Model
from tierline.weights.tensor import StoredTensor

AS_STORED = {"load_format": "auto", "dtype": "auto", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    with launched(tmp_path_factory) as ranks:
        yield ranks


def checkpoint_in(format, family, folder):
    if format == "gguf":
        return write(folder / "a.gguf", *tiny_llama(*TUNED, "Q3_K"))
    random_model(**wide_config(family)).save_pretrained(folder / "original")
    return quantize(folder / "original", folder, format)[0]


@pytest.mark.parametrize(
    ("format", "family", "layout"),
    [
        ("gguf", "llama", "tp4"),
        ("gguf", "llama", "cp2 pp2"),
        ("gptq, act-order", "qwen3_5_text", "tp2 cp2"),
        ("awq", "qwen2_moe", "tp4 ep2"),
        ("fp8", "deepseek_v3", "tp2 pp2 ep2"),
    ],
)
def test_a_layout_changes_no_bit(four_ranks, make_llm, tmp_path, format, family, layout):
    trial = ExactTrial(make_llm, checkpoint_in(format, family, tmp_path), tmp_path, **AS_STORED)
    trial.check(four_ranks.maker(make_llm, "native"), max_num_tokens=33, **sizes(layout))


@pytest.mark.parametrize("format", ["gguf", "gptq", "awq", "w4, asymmetric", "nvfp4"])
def test_a_rank_reads_only_its_shard(tmp_path, monkeypatch, format):
    settings = Settings(model=checkpoint_in(format, "llama", tmp_path), skip_tokenizer_init=True)
    program, source, _ = Model(settings).open_weights(settings)
    sizes_read, fill = [], vars(StoredTensor)["_filled"]
    monkeypatch.setattr(
        StoredTensor, "_filled", lambda *all: sizes_read.append(all[2].size) or fill(*all)
    )

    def bytes_read(ranks):
        sizes_read.clear()
        NativeBackend(program, source, settings, Layout(ranks, 1, 1, (2,)), None).load(1)
        return sum(sizes_read)

    assert bytes_read(2) < 0.58 * bytes_read(1)
