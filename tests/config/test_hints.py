"""A hint is close to the mistaken name, or is our word for it, and it has an effect."""

import re

import pytest

from tierline import InputError, SamplingParams
from tierline.config.fields import close_name, has_effect
from tierline.config.names import FIELDS, meant_setting
from tierline.config.resolve import from_mapping, resolve


def hint_in(message):
    found = re.search(r"[dD]id you mean (.*)\?", str(message))
    return found and found[1]


@pytest.mark.parametrize(
    ("name", "close"),
    [
        ("max_tokesn", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("topk", "top_k"),
        ("min_tokens", None),
        ("top_a", None),
        ("guided_regex", None),
        ("", None),
        ("é" * 10_000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_close_names(name, close):
    assert close_name(name, ["ignore_eos", "max_tokens", "top_k"]) == close


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("max_num_seq", "max_batch_size"),
        ("tensor_parallel", "tensor_parallel_size"),
        ("dtpye", "dtype"),
        ("kv_cache_config.dtpye", "kv_cache_config.dtype"),
        ("kv_cache_config.max_batch_size", "max_batch_size"),
        ("kv_cache_confg", "kv_cache_config"),
        ("kv_cache_confg.max_tokens", "kv_cache_config.max_tokens"),
        ("n_ctx", "max_seq_len"),
        ("kv_cache_config.flavour", None),
        ("draft.model", None),
        ("devices", None),
        ("use_uvn", None),
        ("sleep_confg", None),
        ("encoder_max_batch_siz", None),
        ("num_prompts", None),
    ],
)
def test_settings(name, hint):
    with pytest.raises(InputError, match="unknown setting") as failure:
        resolve(from_mapping({name: 1}, "LLM()"))
    assert hint_in(failure.value) == hint


def test_a_dropped_letter_is_found_where_the_setting_has_an_effect():
    for name, field in list(FIELDS.items())[::5]:
        assert meant_setting(name[:-2] + name[-1]) == (name if has_effect(field) else None)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("num_return_sequences", "n"),
        ("frequence_penalty", "frequency_penalty"),
        ("use_beam_serch", None),
        ("length_penalty", None),
        ("logits_processors", None),
    ],
)
def test_sampling_parameters(name, hint):
    with pytest.raises(InputError, match="unknown setting") as failure:
        SamplingParams(**{name: 1})
    assert hint_in(failure.value) == hint


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("generate --system", None),
        ("generate --temp", "--temperature"),
        ("generate --num-prompts", None),
        ("generate --top-a", None),
        ("generate --format", None),
        ("serve --slo", None),
        ("serve --chat-template-kwargs", None),
        ("serve --swap-spac", None),
        ("serve --context-length", "--max_seq_len"),
        ("serve --enforce-eagre", "--enforce_eager"),
        ("serve --kv-cache-config.max-tokens", "--set kv_cache_config.max_tokens=VALUE"),
        ("bench throughput --base-url", "--endpoint"),
        ("bench throughput --num-prompts", "--num_requests"),
        ("bench throughput --goodput", "--slo"),
        ("bench throughput --max-model-len", "--max_seq_len"),
        ("bench throughput --stream-interval", "--set stream_interval=VALUE"),
        ("bench throughput --kv_host_cache_bytes", "--host_cache_size"),
        ("bench throughput --engine-dirs", None),
        ("bench throughput --swap-space", None),
        ("bench --device", None),
        ("bench --modle", "--model"),
        ("cache stats --jsno", "--json"),
        ("--verbose", None),
        ("--verison", "'--version'"),
    ],
)
def test_flags(tierline, line, hint):
    done = tierline(*line.split(), "1")
    assert done.status == 2 and "no such option" in done.err.lower()
    assert hint_in(done.err) == hint


def test_a_flag_before_its_subcommand(tierline):
    assert "put it after the subcommand" in tierline("bench", "--tp=2", "throughput").err
