"""The checks that every row of the table passes on one rank. test_ranks.py has the rest."""

import numpy as np
import pytest

from tests.backends.pytorch.agreement import TOLERANCES, ExactTrial, Trial
from tests.checkpoints import SHARED_GPU, prompt_of, random_model
from tests.model.families.table import FAMILIES, VARIANTS
from tests.model.test_reference import (
    TINY_FLOAT16_TOLERANCE,
    TINY_TOLERANCE,
    differences,
    round_what_is_cached,
)
from tierline import LLM
from tierline.model.families import MODEL_TYPES
from tierline.probe import runtime_of

EVERY_CONFIG = FAMILIES | VARIANTS
TYPES = {
    "16 bits": {"dtype": "bfloat16", "kv_cache_dtype": "float16"},
    "int8": {"quantization": "int8", "kv_cache_dtype": "int8"},
    "half": {"compute_precision": "half"},
    "int4": {"quantization": "int4", "kv_cache_dtype": "float16"},
}
# Triton's interpreter is slow, so `make test` gives it only sinks with experts, and recurrence.
ON_THE_SIMULATED_GPU = {"gpt_oss", "qwen3_next"}
# These have the kernels of all other families.
ONE_OF_EACH_KIND = {
    "deepseek_v3",
    "gemma4_text",
    "lfm2",
    "nemotron_h",
    "phi3",
    *ON_THE_SIMULATED_GPU,
}


def test_the_table_has_every_family():
    assert sorted(FAMILIES) == list(MODEL_TYPES)


@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_native_against_transformers(tmp_path, caplog, name):
    reference = random_model(**EVERY_CONFIG[name])
    reference.save_pretrained(tmp_path)
    with LLM(tmp_path, max_num_tokens=130, kv_cache_dtype="float32") as llm:
        assert max(differences(reference, llm, prompt_of(300))) < TINY_TOLERANCE
    round_what_is_cached(reference)
    with LLM(tmp_path, max_num_tokens=130) as llm:
        assert max(differences(reference, llm, prompt_of(300))) < TINY_FLOAT16_TOLERANCE
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_named_as_transformers_holds_them(tmp_path, family):
    reference = random_model(**FAMILIES[family])
    reference.save_pretrained(tmp_path, save_original_format=False)
    with LLM(tmp_path, kv_cache_dtype="float32") as llm:
        assert max(differences(reference, llm, prompt_of(20))) < TINY_TOLERANCE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_pytorch_against_transformers(make_llm, tmp_path, name, device):
    reference = random_model(**EVERY_CONFIG[name])
    reference.save_pretrained(tmp_path)
    settings = {"backend": "pytorch", "load_format": "auto", "max_batch_size": 4}
    settings |= SHARED_GPU if device == "cuda" else {}
    for dtype, tolerance in TOLERANCES.items():
        with make_llm(tmp_path, dtype=dtype, max_num_tokens=130, **settings) as llm:
            loaded = runtime_of(llm).loaded
            assert (loaded.on_gpu, loaded.dtype) == (device == "cuda", dtype)
            found = differences(reference, llm, prompt_of(150))
            # 16 bits tip a router's near ties, and then a token goes through other experts.
            may_tip = runtime_of(llm).model.spec.has_experts and dtype != "float32"
        assert np.quantile(found, 0.9 if may_tip else 1) < tolerance


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_batches_and_tiers_change_no_native_bit(make_llm, saved, tmp_path, family, types):
    trial = ExactTrial(make_llm, saved(family), tmp_path, load_format="auto", **TYPES[types])
    trial.check(make_llm, max_num_tokens=33, num_threads=3, moe_config={"max_num_tokens": 10})


def pytorch_cases():
    for device in "cpu", "simulated gpu", "cuda":
        quick = ON_THE_SIMULATED_GPU if device == "simulated gpu" else ONE_OF_EACH_KIND
        for name in FAMILIES:
            marks = [pytest.mark.large] * (name not in quick) + [pytest.mark.gpu] * (
                device == "cuda"
            )
            yield pytest.param(device, name, marks=marks)


@pytest.mark.parametrize(
    ("make_torch_llm", "family"), list(pytorch_cases()), indirect=["make_torch_llm"]
)
def test_pytorch_with_chunks_batches_and_tiers(make_torch_llm, make_llm, saved, tmp_path, family):
    trial = Trial(make_llm, saved(family), tmp_path, load_format="auto")
    trial.check(make_torch_llm, max_num_tokens=33, moe_config={"max_num_tokens": 10})
