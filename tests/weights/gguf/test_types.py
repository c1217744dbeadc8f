"""Every type of block, against the gguf package's own dequantising."""

import numpy as np
import pytest

from tests.backends.native.test_exactness import alone, assert_same, generate
from tests.backends.pytorch.agreement import TOLERANCES, ExactTrial
from tests.checkpoints import prompt_of
from tests.storage.folders import disk_tier
from tests.weights.gguf.writing import TUNED, tiny_llama, write
from tests.weights.wide import MOST_DIVERGENCE, divergence, logits_of
from tierline import LLM, SamplingParams
from tierline.backends.native import _kernels
from tierline.probe import runtime_of
from tierline.weights import source

OTHERS = "Q2_K", "Q3_K", "IQ2_XS", "TQ2_0"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """No two neighbouring matrices have the same type."""
    return write(tmp_path_factory.mktemp("mixed") / "a.gguf", *tiny_llama(*TUNED, "Q3_K", "BF16"))


@pytest.mark.parametrize("name", TUNED + OTHERS)
def test_a_type_is_read_exactly_and_multiplied_closely(tmp_path, caplog, name):
    model = tiny_llama(name)
    path, floats = write(tmp_path / "a.gguf", *model), write(tmp_path / "b.gguf", *model, True)
    assert divergence(expected := logits_of(floats), logits_of(path)) < MOST_DIVERGENCE
    assert (f"Weights in {name} are dequantised" in caplog.text) == (name in OTHERS)
    assert np.array_equal(logits_of(path, dtype="float32"), expected)


@pytest.mark.parametrize("name", TUNED)
def test_codes_take_about_the_room_that_they_have_in_the_file(tmp_path, name):
    keys, tensors = tiny_llama(name)
    with LLM(write(tmp_path / "a.gguf", keys, tensors)) as llm:
        loaded = runtime_of(llm).loaded
    assert loaded.quantization == name
    assert 1 <= loaded.weight_bytes / sum(data.nbytes for data, _ in tensors.values()) < 1.05


def test_a_mixture_of_types(tmp_path, mixed, monkeypatch):
    expected, found = logits_of(mixed, dtype="float32"), logits_of(mixed)
    assert divergence(expected, found) < MOST_DIVERGENCE
    on_pytorch = logits_of(mixed, backend="pytorch", dtype="float32")
    assert np.abs(on_pytorch - expected).max() < TOLERANCES["float32"]
    monkeypatch.setattr(source, "CHUNK_BYTES", 1000)
    assert np.array_equal(logits_of(mixed), found)


@pytest.mark.parametrize("settings", [{}, {"compute_precision": "half", "quantization": "int4"}])
def test_chunks_batches_and_tiers_change_no_bit(make_llm, mixed, tmp_path, settings):
    types = {"dtype": "auto", "kv_cache_dtype": "auto", "load_format": "gguf", **settings}
    ExactTrial(make_llm, mixed, tmp_path, **types).check(make_llm, max_num_tokens=33, num_threads=3)


def test_every_target_gives_the_scalar_bits(make_llm, mixed):
    prompts, params = [prompt_of(40), prompt_of(5, 1)], SamplingParams(seed=1, prompt_logprobs=0)
    expected = alone(make_llm, mixed, prompts, params, load_format="auto", kernel_target="scalar")
    for target in _kernels.supported_targets():
        settings = {"load_format": "auto", "kernel_target": target}
        assert_same(*generate(make_llm, mixed, prompts, params, **settings)[:2], *expected)


def test_blocks_on_disk_belong_to_one_format(make_llm, tmp_path):
    """Q4_0 and IQ4_NL differ only in what their codes mean."""
    keys, tensors = tiny_llama("IQ4_NL")
    relabelled = {n: (d, k if d.ndim == 1 else type(k).Q4_0) for n, (d, k) in tensors.items()}

    def disk_hits(tensors, **settings):
        settings |= {"load_format": "auto", "kv_cache_config": disk_tier(tmp_path / "tier")}
        path = write(tmp_path / "a.gguf", keys, tensors)
        return generate(make_llm, path, [prompt_of(70)], None, **settings)[2].disk_hit_tokens

    assert [disk_hits(tensors), disk_hits(relabelled), disk_hits(tensors, dtype="float32")] == [
        0
    ] * 3
    assert disk_hits(tensors) == 64
