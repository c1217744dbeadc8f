"""Under real MPI, every layout gives the logits of one rank, bit for bit."""

import random

import pytest

from tests.backends.native.test_exactness import alone, assert_same, random_workload
from tests.checkpoints import MIXTURE, SMOLLM, TOKEN_BYTES, prompt_of, random_model, write_config
from tests.logits import LogitRecorder
from tests.storage.folders import block_files, disk_tier
from tierline import InputError, SamplingParams
from tierline.probe import runtime_of

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
NAMES = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "moe_expert"}
KINDS = {
    # Biases, and three KV heads that no even split leaves whole.
    "dense": {"model_type": "qwen2", "num_attention_heads": 9, "num_key_value_heads": 3},
    "experts": {**MIXTURE, "mlp_only_layers": [1], "tie_word_embeddings": True},
}


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def sizes(layout):
    return {f"{NAMES[word[:2]]}_parallel_size": int(word[2:]) for word in layout.split()}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(("dense", own) for own in ["tp5", "pp3", "cp3"]),
        *(("experts", own) for own in ["tp2 ep2", "tp2 cp2 pp2 ep4"]),
        *(large("dense", own) for own in ["tp2", "pp2", "cp2", "tp2 cp2 pp2"]),
        *(
            large("experts", own)
            for own in ["tp2", "pp2", "cp2", "tp4 ep2", "cp3 ep3", "tp3 cp2 ep2"]
        ),
    ],
)
def test_a_layout_changes_no_bit(make_llm, tmp_path, kind, layout):
    model = write_config(tmp_path / "model", num_hidden_layers=3, **KINDS[kind])
    check_layout(make_llm, tmp_path, model, layout, random.Random(kind + layout))


@pytest.mark.parametrize(
    ("kind", "head_dim", "quantization", "layout"),
    [
        ("dense", 16, "int4", "tp2 cp2"),
        large("dense", 12, "int4", "tp3"),
        large("dense", 64, "int8", "tp2 pp2"),
        large("experts", 16, "int4", "tp4 ep2"),
        ("experts", 12, "int8", "cp2 ep2"),
    ],
)
def test_a_layout_changes_no_quantised_bit(
    make_llm, tmp_path, kind, head_dim, quantization, layout
):
    model = write_config(tmp_path / "model", head_dim=head_dim, hidden_size=70, **KINDS[kind])
    types = {"quantization": quantization, "kv_cache_dtype": "int8"}
    check_layout(make_llm, tmp_path, model, layout, random.Random(layout), **types)


@pytest.mark.parametrize(
    ("kind", "layout"), [large("dense", "tp3 pp2"), ("experts", "tp2 cp2 ep2")]
)
def test_a_layout_changes_no_bit_in_half_precision(make_llm, tmp_path, kind, layout):
    model = write_config(tmp_path / "model", head_dim=12, hidden_size=270, **KINDS[kind])
    check_layout(make_llm, tmp_path, model, layout, random.Random(layout), compute_precision="half")


def check_layout(make_llm, tmp_path, model, layout, rng, **types):
    prompts, params = random_workload(rng)
    expected = alone(make_llm, model, prompts, params, **types)
    cache = {"max_tokens": 448, "tokens_per_block": 16, "host_cache_size": "1MiB"}
    llm = make_llm(
        model,
        **sizes(layout),
        **types,
        num_threads=rng.choice([1, 1, 3]),
        max_num_tokens=rng.choice([33, 2048]),
        moe_config={"max_num_tokens": rng.choice([None, 10])},
        kv_cache_config=cache | disk_tier(tmp_path / "cache"),
    )
    recorder = LogitRecorder(llm)
    for _ in range(2):
        results = llm.generate(prompts, params)
    assert_same(results, recorder.rows, *expected)
    assert recorder.engine.scheduler.counters.hit_tokens > 0


@pytest.mark.parametrize("layout", ["tp2", large("pp2")])
def test_a_real_model_through_every_tier(make_llm, tmp_path, layout):
    prompts = [prompt_of(100), prompt_of(120, 1), prompt_of(100)]
    _, expected = alone(make_llm, SMOLLM, prompts, GREEDY, load_format="auto")
    cache = {"max_tokens": 128, "host_cache_size": "64MiB", **disk_tier(tmp_path, "1GiB")}
    for disk_hits in (0, 192):
        llm = make_llm(SMOLLM, load_format="auto", kv_cache_config=cache, **sizes(layout))
        recorder = LogitRecorder(llm)
        for prompt in prompts:
            llm.generate(prompt, GREEDY)
        llm.shutdown()
        counters = recorder.engine.scheduler.counters
        assert (counters.host_hit_tokens, counters.disk_hit_tokens) == (96, disk_hits)
        assert dict(recorder.rows[:8]) == dict(recorder.rows) == expected


def test_stacked_experts_and_passes_of_a_long_prompt(make_llm, tmp_path):
    kind = {"model_type": "granitemoe", "num_local_experts": 3, "num_experts_per_tok": 2}
    random_model(**kind, head_dim=6).save_pretrained(tmp_path)
    workload = [prompt_of(900)], SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=2)
    expected = alone(make_llm, tmp_path, *workload, load_format="auto")
    llm = make_llm(tmp_path, load_format="auto", **sizes("tp2 cp2 pp2 ep2"))
    recorder = LogitRecorder(llm)
    assert_same(llm.generate(*workload), recorder.rows, *expected)


def test_shards_on_disk(make_llm, tmp_path):
    outputs = []

    def run(layout):
        llm = make_llm(kv_cache_config=disk_tier(tmp_path), **sizes(layout))
        runtime, params = runtime_of(llm), SamplingParams(seed=1, logprobs=1, ignore_eos=True)
        [result] = llm.generate(prompt_of(100), params)
        llm.shutdown()
        outputs.append(result.outputs)
        return result.num_cached_tokens, runtime.stats().disk.errors

    assert run("tp2") == (0, 0)
    files = block_files(tmp_path)
    assert [file.stat().st_size - 96 for file in files] == [32 * TOKEN_BYTES // 2] * 6
    assert [run(layout) for layout in ("tp1", "pp2", "tp2")] == [(0, 0), (0, 0), (96, 0)]
    for shard in files[2:4]:  # the second block's
        shard.write_bytes(shard.read_bytes()[:-1])
        assert run("tp2") == (32, 1)
    assert run("tp2") == (96, 0)
    assert all(output == outputs[0] for output in outputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (sizes("tp4 cp2"), "8 ranks needs an attention head and the model has 6"),
        (sizes("pp3"), "the model has 2 layers"),
        (sizes("ep2"), "should divide tp x cp = 1, since experts use the same ranks; try --tp 2"),
        (sizes("tp6 ep6"), "5 experts cannot make 6 groups"),
        ({**sizes("tp4 ep2"), "moe_tensor_parallel_size": 1}, "should be tp x cp = 4"),
        ({**sizes("pp2"), "pp_partition": [2]}, "has 1 stages, but pipeline_parallel_size is 2"),
        ({**sizes("pp2"), "pp_partition": [2, 1]}, "add up to the model's 2 layers"),
    ],
)
def test_impossible_layouts(make_llm, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        make_llm(write_config(tmp_path, **MIXTURE), **settings)
