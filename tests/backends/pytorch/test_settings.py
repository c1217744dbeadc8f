"""Sizing a GPU's memory, and running out of it."""

import json
import re
import threading
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import gpu as benchmark
from tests.checkpoints import TOKEN_BYTES, prompt_of
from tierline import EngineError, InputError
from tierline.backends.pytorch import backend, cuda
from tierline.backends.pytorch.kernels import plain
from tierline.bench.planning import tiers
from tierline.bench.targets.engine.report import engine_sections
from tierline.cli.main import run
from tierline.config.resolve import from_mapping, resolve
from tierline.probe import Probe, runtime_of
from tierline.runtime import Model, Runtime, defaults

BLOCK = 32 * TOKEN_BYTES
SMALL = {"backend": "pytorch", "max_batch_size": 2, "max_num_tokens": 32}


@pytest.mark.gpu
def test_auto_takes_a_gpu_and_shutdown_gives_its_memory_back(make_llm):
    before = torch.cuda.memory_reserved()
    with make_llm(max_num_tokens=64, gpu_memory_utilization=0.25) as llm:
        assert llm.settings.backend == "pytorch"
        loaded = runtime_of(llm).loaded
        share = loaded.workers[0].needs.gpu.bytes / 4
        assert min(torch.cuda.memory_allocated(), share) > loaded.primary_tier.bytes > 1 << 30
    assert torch.cuda.memory_reserved() < before + (1 << 29)


@pytest.mark.parametrize(
    ("cache", "blocks", "limit"),
    [
        (
            {},
            int(0.9 * (64 << 20)) // BLOCK,
            "fraction = 0.9 (default) of the 64.00 MiB free on the GPU",
        ),
        ({"free_gpu_memory_fraction": 0.25}, (16 << 20) // BLOCK, "fraction = 0.25 (LLM())"),
        ({"max_gpu_total_bytes": "1MiB"}, (1 << 20) // BLOCK, "max_gpu_total_bytes = 1.00 MiB"),
        ({"max_gpu_total_bytes": "1MiB", "max_tokens": 100}, 3, "max_tokens = 100"),
        (
            {"free_gpu_memory_fraction": 1, "host_cache_size": "1MiB"},
            (64 << 20) // BLOCK - 6,
            "fraction",
        ),
    ],
)
def test_the_tightest_limit_sizes_the_first_tier(gpu, make_llm, cache, blocks, limit):
    with make_llm(kv_cache_config=cache, **SMALL) as llm:
        loaded = runtime_of(llm).loaded
        assert (loaded.primary_tier.blocks, loaded.not_applied) == (blocks, {})
        assert limit in loaded.primary_tier.limit
        assert list(gpu.pinned.values()) == [(1 << 20) // BLOCK * BLOCK] * (
            "host_cache_size" in cache
        )
    assert not gpu.pinned


@pytest.mark.parametrize(
    ("settings", "free_at_start", "mebibytes"),
    [
        ({"gpu_memory_utilization": 0.25}, 1000, 256 - 100),
        ({"gpu_memory_utilization": 0.25}, 260, 256 - 100),  # another program has most of it
        (
            {"gpu_memory_utilization": 0.25, "kv_cache_config.free_gpu_memory_fraction": 0.1},
            900,
            80,
        ),
        ({"gpu_memory_utilization": 0.25, "kv_cache_config.max_gpu_total_bytes": "3MiB"}, 900, 3),
        ({"kv_cache_memory_bytes": "99MiB"}, 200, 99),
        ({"kv_cache_memory_bytes": "99MiB", "gpu_memory_utilization": 0.9}, 200, 99),
    ],
)
def test_vllms_settings_size_the_first_tier(gpu, make_llm, settings, free_at_start, mebibytes):
    """The GPU has 1,024 MiB, of which the weights and the largest step take 100."""
    gpu.free_at_start, gpu.free_bytes = free_at_start << 20, (free_at_start - 100) << 20
    runtime = runtime_of(make_llm(**settings, **SMALL))
    assert runtime.loaded.primary_tier.blocks == (mebibytes << 20) // BLOCK
    fraction = engine_sections(runtime, "latency")["world_info"]["kv_cache_percentage"]
    assert fraction == pytest.approx(mebibytes / (free_at_start - 100), abs=1e-4)


def test_a_share_that_is_not_free_is_refused_before_the_weights_load(gpu, make_llm, monkeypatch):
    gpu.free_at_start = 500 << 20
    monkeypatch.setattr(backend, "load_weights", run_out)
    with pytest.raises(
        InputError, match=r"only 500.00 MiB of its 1.00 GiB are free; .* to 0.48 or"
    ):
        make_llm(gpu_memory_utilization=0.5, **SMALL)


def test_kv_cache_memory_bytes_also_sizes_the_first_tier_on_the_cpu(make_llm):
    loaded = runtime_of(make_llm(kv_cache_memory_bytes=7 * BLOCK, **SMALL)).loaded
    assert (loaded.primary_tier.blocks, loaded.not_applied) == (7, {})


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"kv_cache_memory_bytes": "9MiB"}, 9, 9),
        ({"kv_cache_memory_bytes": "9MiB", "gpu_memory_utilization": 0.25}, 9, 9),
        ({"gpu_memory_utilization": 0.25}, 250, 255),
    ],
)
def test_a_cache_plan_follows_vllms_settings(gpu, tiny, monkeypatch, settings, least, most):
    monkeypatch.setattr(defaults, "pytorch_sees_a_gpu", lambda: True)
    gpu.free_bytes = gpu.free_at_start - (1 << 20)
    given = {"model": str(tiny), "load_format": "dummy", **settings, **SMALL}
    config = resolve(from_mapping(given, "test"))
    sizing = tiers.Sizing(config, model := Model(config.settings), 64, None, None)
    assert (least << 20) // BLOCK <= sizing.current.primary <= (most << 20) // BLOCK
    for blocks in 5, 2 * (9 << 20) // BLOCK, sizing.primary:
        with Runtime(sizing.config_for(tiers.TierBlocks(blocks)), model) as runtime:
            assert runtime.loaded.primary_tier.blocks == blocks


def test_memory_is_measured_after_the_largest_step(gpu, make_llm, monkeypatch):
    def activate(rows, *_):
        gpu.free_bytes = min(gpu.free_bytes, (100 - len(rows)) * BLOCK)
        return rows[:, : rows.shape[1] // 2]

    monkeypatch.setattr(plain, "activate", activate)
    llm = make_llm(kv_cache_config={"free_gpu_memory_fraction": 1}, **SMALL)
    assert runtime_of(llm).loaded.primary_tier.blocks == 100 - 32


def test_settings_of_the_other_device_get_a_notice(make_torch_llm):
    on_cpu = {"num_threads": 1, "kv_cache_config.cpu_kvcache_space_bytes": "1GiB"}
    on_gpu = {
        "gpus_per_node": 1,
        "cuda_graph_config.max_batch_size": 1,
        "kv_cache_config.max_gpu_total_bytes": "1GiB",
    }
    loaded = runtime_of(make_torch_llm(kernel_target="scalar", **on_cpu, **on_gpu, **SMALL)).loaded
    assert set(loaded.not_applied) == {"kernel_target", *(on_cpu if loaded.on_gpu else on_gpu)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_config.free_gpu_memory_fraction": 0}, "on the GPU is less than one block"),
        ({"gpu_memory_utilization": 0}, "of the GPU, but the weights alone take .*; raise it"),
        ({"gpu_memory_utilization": 0.5}, "less 936.00 MiB for the weights .* less than one block"),
        ({"kv_cache_memory_bytes": "65MiB"}, "not fit in the 64.00 MiB .* to 63.36 MiB or less"),
        ({"kv_cache_config.host_cache_size": "1000TiB"}, "lower kv_cache_config.host_cache_size"),
        (
            {"max_seq_len": 1000, "kv_cache_config.max_gpu_total_bytes": BLOCK},
            "raise kv_cache_config.max_gpu_total_bytes",
        ),
        ({"quantization": "hqq"}, "cannot be 'hqq'"),
        ({"compute_precision": "half"}, "compute_precision cannot be half on the pytorch backend"),
        ({"quantization": "int4"}, "quantization cannot be int4 on the pytorch backend"),
        ({"kv_cache_dtype": "int8"}, "dtype cannot be int8 on the pytorch backend"),
        ({"kv_cache_dtype": "nvfp4"}, "cannot be 'nvfp4'"),
        (
            {"model_kwargs": {"quantization_config": {"quant_method": "hqq"}}},
            "quantised with 'hqq'",
        ),
        ({"backend": "native", "kv_cache_dtype": "bfloat16"}, "cannot be bfloat16 on the native"),
    ],
)
def test_refusals(gpu, make_llm, settings, message):
    with pytest.raises(InputError, match=message):
        make_llm(**SMALL | settings)


def run_out(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_running_out_of_memory_at_each_stage(gpu, make_llm, monkeypatch):
    def fails(owner, name, message):
        with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
            patch.setattr(owner, name, run_out)
            make_llm(**SMALL)

    fails(backend, "load_weights", r"GPU 0 \(Simulated, 1.00 GiB\) ran out .* of weights; .* --tp")
    fails(plain, "attend", "in the largest step; lower max_num_tokens, max_batch_size")
    with monkeypatch.context() as patch:
        patch.setattr(backend.TorchBackend, "warm_up", lambda self: 1 << 20)
        fails(cuda, "PinnedBlocks", "for a KV cache of .*; lower kv_cache_config.free_gpu_memory")
    monkeypatch.setattr(plain, "attend", attend := Mock(wraps=plain.attend))
    llm = make_llm(**SMALL)
    attend.side_effect = run_out
    with pytest.raises(EngineError, match="ran out of memory in a step; lower kv_cache_config"):
        llm.generate(prompt_of(9))


@pytest.mark.gpu
def test_a_model_too_large_for_the_gpu(make_llm):
    with pytest.raises(InputError, match=r"ran out of memory for .* of weights"):
        make_llm(model_kwargs={"intermediate_size": 1 << 24, "hidden_size": 6 << 10})


def test_weights_that_overflow_float16(make_llm, checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["lm_head.weight"][3, 3] = 1e6
    save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(InputError, match=r"lm_head.weight holds a NaN .* set dtype to auto"):
        make_llm(checkpoint, load_format="auto", dtype="float16", **SMALL)


def test_shutdown_cuts_a_step_short(make_llm, monkeypatch):
    entered, cancelled, calls, activate = threading.Event(), threading.Event(), [], plain.activate

    def slow(*arguments):
        calls.append(entered.set())
        cancelled.wait()
        return activate(*arguments)

    monkeypatch.setattr(plain, "activate", slow)
    cancel = Probe(llm := make_llm(**SMALL)).backend.cancel
    monkeypatch.setattr(Probe(llm).backend, "cancel", lambda: (cancel(), cancelled.set()))
    generation = llm.generate_async(prompt_of(9))
    entered.wait()
    llm.shutdown()
    assert (len(calls), generation.result().outputs[0].finish_reason) == (1, "abort")


def test_the_report_of_a_gpu(gpu, tiny, tmp_path, capsys):
    flags = "--backend=pytorch", "--load_format=dummy", "--num_requests=1", "--max_num_tokens=64"
    command = "bench", "-m", tiny, "latency", *flags, "--report_json", tmp_path / "report.json"
    assert run(list(map(str, command))) == 0
    text = capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    assert "= PYTORCH BACKEND" in text
    assert re.search(r"KV Memory Percentage: +90.00%\n.*Peak GPU Memory: +512.00 MiB", text, re.S)
    assert (report["engine"]["backend"], report["engine"]["kv_cache_dtype"]) == (
        "Pytorch",
        "bfloat16",
    )
    assert (report["machine"]["name"], report["machine"]["memory.total"]) == ("Simulated", 1)
    assert report["ranks"][0]["gpu"]["number"] == 0
    assert "backend" not in report["differing_defaults"]


def test_the_gpu_benchmark_at_a_small_scale(gpu):
    workload = benchmark.REHEARSAL
    results = [*benchmark.generation(workload, 1e9, rounds=2), *benchmark.offload(workload, 2)]
    assert [own.name for own in results] == ["Batch 1", "Batch 3", "First token at 64 tokens"]
    assert all(value > 0 for own in results for value in own.figures.values())
    assert re.search(r"% of the bandwidth limit. A step takes [0-9.]+ ms", results[0].sentence)
