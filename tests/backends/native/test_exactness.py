"""A request's logits are the same bits whatever else is going on."""

import random
import zlib
from itertools import cycle

import numpy as np
import pytest

from tests.checkpoints import MIXTURE, prompt_of, write_config
from tests.logits import LogitRecorder
from tests.model.families.table import FAMILIES
from tierline import SamplingParams
from tierline.backends.native import _kernels, targets

KINDS = {"dense": {}, "experts": MIXTURE, "wide heads": {"head_dim": 80, "num_key_value_heads": 1}}
# Windows that start in any piece, and states and latents of several vectors.
HYBRIDS = {
    "capped windows": FAMILIES["gemma2"] | {"sliding_window": 45},
    "sinks": FAMILIES["gpt_oss"] | {"sliding_window": 3},
    "delta rule": FAMILIES["qwen3_5_text"] | {"linear_value_head_dim": 90},
    "mamba": FAMILIES["nemotron_h"],
    "latent": FAMILIES["deepseek_v3"],
}


def generate(make_llm, model, prompts, params, rounds=1, **settings):
    cache = {"max_tokens": 4096, **settings.pop("kv_cache_config", {})}
    llm = make_llm(model, kv_cache_config=cache, **settings)
    recorder = LogitRecorder(llm)
    results = [llm.generate(prompts, params) for _ in range(rounds)][-1]
    llm.shutdown()
    return results, recorder.rows, recorder.engine.scheduler.counters


def alone(make_llm, model, prompts, params, **settings):
    cache = {"enable_block_reuse": False}
    settings = {"max_batch_size": 1, "num_threads": 1, "kv_cache_config": cache, **settings}
    results, rows, _ = generate(make_llm, model, prompts, params, **settings)
    return results, dict(rows)


def assert_same(results, rows, expected_results, expected_rows):
    assert {history for history, _ in rows} == set(expected_rows)
    assert all(logits == expected_rows[history] for history, logits in rows)
    assert [r.outputs for r in results] == [r.outputs for r in expected_results]
    assert [r.prompt_logprobs for r in results] == [r.prompt_logprobs for r in expected_results]


def random_workload(rng):
    stems = [prompt_of(300, rng.random()) for _ in range(2)]
    prompts = [
        rng.choice(stems)[: rng.choice([0, 32, 64, 250, 300])] + prompt_of(rng.randint(1, 20), i)
        for i in range(8)
    ]
    params = [
        SamplingParams(
            max_tokens=rng.randint(1, 60),
            temperature=rng.choice([0, 1]),
            seed=rng.randrange(100),
            repetition_penalty=rng.choice([1, 1.2]),
            prompt_logprobs=rng.choice([None, None, None, 1]),
            logprobs=1,
            ignore_eos=True,
        )
        for _ in prompts
    ]
    return prompts, params


@pytest.mark.parametrize("kind", KINDS)
def test_batches_chunks_threads_pauses_and_hits_change_no_bit(make_llm, tmp_path, kind):
    model = write_config(tmp_path, **KINDS[kind])
    rng = random.Random(zlib.crc32(kind.encode()))
    pauses = hits = 0
    for cache_dtype, quantization, precision in [
        *[("float16", None, "full")] * 3,
        ("float32", None, "full"),
        ("int8", None, "full"),
        ("int8", "int8", "full"),
        ("float16", "int4", "full"),
        *[("auto", None, "half")] * 2,
        ("int8", "int4", "half"),
        ("float16", None, "half"),
        ("fp8", None, "full"),
    ]:
        prompts, params = random_workload(rng)
        dtype = rng.choice(["bfloat16", "float16", "float32"])
        types = {"dtype": dtype, "kv_cache_dtype": cache_dtype, "quantization": quantization}
        types["compute_precision"] = precision
        expected = alone(make_llm, model, prompts, params, **types)
        for _ in range(6):
            policy = rng.choice(["MAX_UTILIZATION"] * 3 + ["GUARANTEED_NO_EVICT"])
            results, rows, counters = generate(
                make_llm,
                model,
                prompts,
                params,
                rounds=rng.choice([1, 2]),
                **types,
                num_threads=rng.randint(1, 5),
                max_batch_size=rng.randint(2, 8),
                max_num_tokens=rng.choice([7, 33, 257, 2048]),
                scheduler_config={"capacity_scheduler_policy": policy},
                moe_config={"max_num_tokens": rng.choice([None, 1, 10])},
                kv_cache_config={
                    "max_tokens": rng.choice([384, 448, 4096]),
                    "tokens_per_block": rng.choice([2, 8, 16, 32, 64]),
                    "enable_block_reuse": rng.random() < 0.8,
                },
            )
            assert_same(results, rows, *expected)
            pauses, hits = pauses + counters.preemptions, hits + counters.hit_tokens
    assert pauses > 0
    assert hits > 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "types",
    [
        *({"dtype": dtype} for dtype in ("bfloat16", "float16", "float32")),
        *({"quantization": dtype, "kv_cache_dtype": "int8"} for dtype in ("int8", "int4")),
        *({"compute_precision": "half", "kv_cache_dtype": dtype} for dtype in ("auto", "int8")),
        {"kv_cache_dtype": "fp8"},
    ],
    ids=lambda types: " ".join(types.values()),
)
def test_every_target_gives_the_scalar_bits(make_llm, tmp_path, kind, types):
    model = write_config(tmp_path, **KINDS[kind])
    prompts = [prompt_of(270), prompt_of(5, 1)]
    params = SamplingParams(seed=1, top_p=0.9, logprobs=3, prompt_logprobs=0, ignore_eos=True)
    expected = alone(make_llm, model, prompts, params, **types, kernel_target="scalar")
    for target in _kernels.supported_targets():
        assert targets.choose_target(target) == target
        results, rows, _ = generate(make_llm, model, prompts, params, **types, kernel_target=target)
        assert_same(results, rows, *expected)


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize(
    "types",
    [{}, {"compute_precision": "half"}, {"compute_precision": "half", "kv_cache_dtype": "int8"}],
    ids=["full", "half", "int8 cache"],
)
def test_windows_states_and_latents_on_every_target_and_size_of_block(
    make_llm, tmp_path, kind, types
):
    model, rng = write_config(tmp_path, **HYBRIDS[kind]), random.Random(kind)
    prompts = [prompt_of(560), prompt_of(5, 1), prompt_of(290)]
    params = SamplingParams(seed=1, prompt_logprobs=0, max_tokens=20, ignore_eos=True)
    expected = alone(make_llm, model, prompts, params, **types)
    for target, block in zip(cycle(_kernels.supported_targets()), [2, 512, 8, 64]):
        results, rows, _ = generate(
            *(make_llm, model, prompts, params),
            **types,
            kernel_target=target,
            num_threads=rng.randint(1, 4),
            max_num_tokens=rng.choice([37, 2048]),
            kv_cache_config={"tokens_per_block": block},
        )
        assert_same(results, rows, *expected)


def test_one_prompt_alone_and_as_four_copies_among_others(make_llm, tiny):
    prompt, params = prompt_of(70), SamplingParams(temperature=0, ignore_eos=True)
    _, expected = alone(make_llm, tiny, [prompt], params)
    crowd = [p for seed in range(1, 5) for p in (prompt_of(11 * seed, seed), prompt)]
    _, rows, _ = generate(
        make_llm, tiny, crowd, params, kv_cache_config={"enable_block_reuse": False}
    )
    matches = [logits == expected[history] for history, logits in rows if history in expected]
    assert matches == [True] * 4 * 16


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "cached"), [(70, 64), (64, 32), (65, 64)])
def test_one_prompt_cold_and_from_the_cache(make_llm, tmp_path, kind, length, cached):
    model, params = write_config(tmp_path, **KINDS[kind]), SamplingParams(temperature=0)
    [result], rows, _ = generate(make_llm, model, [prompt_of(length)], params, rounds=2)
    assert result.num_cached_tokens == cached
    assert rows[: len(rows) // 2] == rows[len(rows) // 2 :]


def test_another_librarys_denormal_mode_changes_nothing(make_llm, tmp_path):
    import torch

    # Subnormal logits, which a thread that flushes them would turn into zeros.
    model = write_config(tmp_path, model_type="granite", logits_scaling=5e37)
    workload = [prompt_of(5)], SamplingParams(temperature=0, max_tokens=2)
    _, expected = alone(make_llm, model, *workload)
    magnitudes = np.abs(np.frombuffer(next(iter(expected.values())), np.float32))
    assert np.any((magnitudes > 0) & (magnitudes < np.finfo(np.float32).tiny))
    assert torch.set_flush_denormal(True)
    try:
        _, rows = alone(make_llm, model, *workload, num_threads=2)
    finally:
        torch.set_flush_denormal(False)
    assert rows == expected


def test_a_target_that_fails_its_probe_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(_kernels, "supported_targets", lambda: ["avx512", "avx2", "scalar"])
    monkeypatch.setattr(_kernels, "matches_scalar", lambda target: target != "avx512")
    assert targets.choose_target("auto") == "avx2"
    assert "avx512 kernels differ" in caplog.text
    with pytest.raises(ValueError, match="runs only avx512, avx2, scalar"):
        targets.choose_target("neon")
