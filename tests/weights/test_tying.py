"""Which output layer a checkpoint gets, for each way of storing and declaring it."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.checkpoints import prompt_of, write_config
from tests.model.test_reference import TINY_TOLERANCE, differences
from tests.storage.folders import disk_tier
from tierline import LLM, InputError, SamplingParams
from tierline.model.tensors import Slice
from tierline.probe import runtime_of
from tierline.weights import tying
from tierline.weights.repository import Repository
from tierline.weights.safetensors.index import stored_tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def last_row_changed(table):
    return torch.cat([table[:-1], -table[-1:]])


STORED = {
    "embedding only": lambda table: {EMBEDDING: table},
    "head only": lambda table: {HEAD: table},
    "a copy": lambda table: {EMBEDDING: table, HEAD: table.clone()},
    "a wider copy": lambda table: {EMBEDDING: table.bfloat16(), HEAD: table.bfloat16().float()},
    "another head": lambda table: {EMBEDDING: table, HEAD: table.flip(0)},
    "one other row": lambda table: {EMBEDDING: table, HEAD: last_row_changed(table)},
    "a shorter head": lambda table: {EMBEDDING: table, HEAD: table[:-1].clone()},
}


def store(folder, kind, tied):
    """With `tied` None, the config omits the key."""
    tensors = load_file(folder / "model.safetensors")
    table, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD, None)
    save_file(tensors | STORED[kind](table), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["tie_word_embeddings"]
    config |= {} if tied is None else {"tie_word_embeddings": tied}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "tied", "backend"),
    [
        *((kind, True, "native") for kind in STORED if kind != "a shorter head"),
        *((kind, True, "pytorch") for kind in ("head only", "a copy", "another head")),
        ("another head", False, "native"),
        ("another head", None, "native"),
    ],
)
def test_the_output_layer_is_that_of_transformers(checkpoint, caplog, kind, tied, backend):
    store(checkpoint, kind, tied)
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    caplog.clear()
    with LLM(checkpoint, backend=backend, dtype="float32", kv_cache_dtype="float32") as llm:
        assert max(differences(reference, llm, prompt_of(20))) < TINY_TOLERANCE
    is_shared = reference.lm_head.weight is reference.model.embed_tokens.weight
    assert (HEAD in caplog.text) == bool(tied and not is_shared)


@pytest.mark.parametrize(
    ("kind", "tied", "message"),
    [
        ("embedding only", False, f"no tensor {HEAD}"),
        ("embedding only", None, f"no tensor {HEAD}"),
        ("head only", False, f"no tensor {EMBEDDING}"),
        ("a shorter head", True, f"{HEAD} has the shape"),
    ],
)
def test_a_table_that_transformers_would_make_up_is_refused(checkpoint, kind, tied, message):
    store(checkpoint, kind, tied)
    with pytest.raises(InputError, match=message):
        LLM(checkpoint)


def test_a_stored_copy_costs_no_memory_and_no_hits(checkpoint, tmp_path):
    def run(kind):
        store(checkpoint, kind, tied=True)
        with LLM(checkpoint, kv_cache_config=disk_tier(tmp_path / "cache")) as llm:
            [result] = llm.generate(prompt_of(100), SamplingParams(max_tokens=1))
            return result.num_cached_tokens, runtime_of(llm).loaded.weight_bytes

    _, size = run("embedding only")
    assert run("a copy") == (96, size)
    assert run("another head")[1] > size


@pytest.mark.xdist_group("ranks")
def test_every_rank_finds_the_stored_head(checkpoint):
    def outputs(**settings):
        with LLM(checkpoint, **settings) as llm:
            return llm.generate(prompt_of(20), SamplingParams(seed=1, logprobs=3))[0].outputs

    expected = outputs()
    write_config(checkpoint, tie_word_embeddings=True)
    assert outputs(pipeline_parallel_size=2) == expected


TYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


@given(TYPES, TYPES, st.integers(0, 8), st.sampled_from([-0.0, 1e-6, 1.0]), st.integers(1, 20))
def test_tables_are_compared_by_value_up_to_the_first_difference(
    tmp_path_factory, first_type, second_type, row, value, at_once
):
    first = torch.arange(45.0).reshape(9, 5) * (torch.arange(5) != 3)
    second = first.clone()
    second[row, 3] = value
    folder = tmp_path_factory.mktemp("tables")
    save_file({"a": first.to(first_type), "b": second.to(second_type)}, folder / "a.safetensors")
    tensors, reached = stored_tensors(Repository(str(folder))), []
    source = SimpleNamespace(
        read=lambda part: reached.append(part.first_row) or tensors[part.name].read(part)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tying, "_VALUES_AT_ONCE", at_once)
        equal = tying.hold_equal_values(source, Slice.whole("a", 9, 5), Slice.whole("b", 9, 5))
    assert equal == (value == 0)
    assert equal or max(reached) <= row
