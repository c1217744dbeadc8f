import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tierline import SamplingParams


def test_config_shows_each_values_origin(tierline, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    Path("a.yaml").write_text(
        "max_batch_size: 1\nmax_num_tokens: 1\nmax_seq_len: 9\nattn_backend: X"
    )
    arguments = [
        "config",
        "--max_batch_size",
        "64",
        "--set",
        "max_batch_size=2",
        "--set",
        "max_num_tokens=3",
        "--config",
        "a.yaml",
    ]
    lines = re.sub(" +", " ", tierline(*arguments).out).splitlines()
    assert {
        "max_batch_size = 64 # --max_batch_size",
        "max_num_tokens = 3 # --set",
        "max_seq_len = 9 # a.yaml:3",
        "kv_cache_config.cpu_kvcache_space_bytes = 1073741824 # VLLM_CPU_KVCACHE_SPACE",
        "kv_cache_config.tokens_per_block = 32 # default",
    } <= set(lines)
    assert any(line.startswith('attn_backend = "X" # a.yaml:4; not applied') for line in lines)
    entries = json.loads(tierline(*arguments, "--json", "--all").out)
    assert entries["enable_lora"] == {"value": False, "origin": "default", "support": "refused"}
    assert "KvCacheConfig" in json.loads(tierline("config", "--schema").out)["$defs"]


def test_generate_prints_what_the_api_returns(tierline, tiny, make_llm):
    llm, params = make_llm(), SamplingParams(temperature=0, max_tokens=9)
    common = "generate", "-m", tiny, "--load-format=dummy", "--max-tokens=9"
    assert tierline(*common, "Hi").out == llm.generate("Hi", params)[0].outputs[0].text + "\n"
    [answer] = llm.chat([{"role": "user", "content": "Hi"}], params)
    assert tierline(*common, "--chat", "-p", "Hi").out == answer.outputs[0].text + "\n"


@pytest.mark.parametrize(
    "command", ["", "bench", "bench throughput", "bench prepare_dataset token-norm-dist"]
)
def test_help_needs_no_model(tierline, command):
    done = tierline(*command.split(), "--help")
    assert (done.status, done.out[:15]) == (0, "Usage: tierline")


@pytest.mark.parametrize("command", ["serve", "generate", "config", "bench throughput"])
def test_help_shows_the_tiers_and_the_choices(tierline, command):
    text = tierline(*command.split(), "--help").out
    for flag in "kv_cache_memory_bytes", "host_cache_size", "disk_cache_size":
        assert f"--{flag} SIZE" in text
    assert "--disk_cache_path PATH" in text
    assert "--dtype [auto|bfloat16|float16|float32]" in text
    assert "--quantization [int8|int4|awq|" in text


def test_the_tiers_flags_give_a_benchmark_its_tiers(bench):
    tiers = "--host-cache-size=1MiB", "--disk-cache-path=kv", "--disk-cache-size=8MiB"
    report = bench("--num_requests=1", "--output_len=1", "--warmup=0", *tiers).report
    assert report["setting_origins"]["kv_cache_config.host_cache_size"] == "--host_cache_size"
    assert report["not_applied"] == {}
    assert any(path.is_file() for path in Path("kv").rglob("*"))


def test_the_installed_command():
    command = Path(sys.executable).with_name("tierline")
    assert subprocess.check_output([command, "--version"], text=True).startswith(
        "tierline, version "
    )
