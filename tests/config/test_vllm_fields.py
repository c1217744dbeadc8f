"""vLLM's arguments mean the same as keywords, in a file and as flags of `serve`."""

import json
from pathlib import Path

import pytest

from tierline import InputError
from tierline.config.fields import Support, off_values_of, support_of
from tierline.config.resolve import from_file, from_mapping, resolve
from tierline.config.vllm import VllmFields
from tierline.probe import runtime_of

NOTICED = {
    "swap_space": 4,
    "disable_log_stats": True,
    "distributed_executor_backend": "ray",
    "device": "cpu",
    "cpu_offload_gb": 1.5,
    "enable_expert_parallel": True,
    "compilation_config": {"level": 3},
    "hf_token": "hf_secret",
}
OFF = {"task": "generate", "enable_auto_tool_choice": True}


@pytest.fixture
def served(tierline, monkeypatch):
    """What `serve` would start with."""
    started = []
    monkeypatch.setattr("tierline.server.lifecycle.serve", lambda *given: started.append(given))

    def serve(*flags):
        done = tierline("serve", "a/b", *flags)
        assert done.status == 0, done.err
        return started.pop()[0]

    return serve


def as_flag(name, value):
    text = value if isinstance(value, str) else json.dumps(value)
    return f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}")


def test_each_way_of_giving_them_has_the_same_notices(served, make_llm, caplog):
    given = NOTICED | OFF
    expected = runtime_of(make_llm(**given)).loaded.not_applied
    assert set(expected) == set(NOTICED)
    assert caplog.text.count("is not applied") == len(NOTICED)
    Path("a.yaml").write_text(json.dumps(given))
    for config in (
        resolve(from_file(Path("a.yaml"))),
        served("--config=a.yaml"),
        served(*(as_flag(*item) for item in given.items())),
    ):
        assert config.not_applied() == expected
        assert "hf_secret" not in json.dumps(config.as_json()) + caplog.text


def test_off_values_pass_in_silence():
    for name, field in VllmFields.model_fields.items():
        for off in None, *off_values_of(field):
            assert resolve(from_mapping({name: off}, "here")).not_applied() == {}, name


def test_every_other_value_is_noticed_or_refused():
    for name, field in VllmFields.model_fields.items():
        is_switch = field.annotation in (bool, bool | None)
        given = from_mapping({name: not field.default if is_switch else 7}, "here")
        if support_of(field) is Support.REFUSED:
            with pytest.raises(InputError, match=f"{name} cannot be .*; remove it"):
                resolve(given)
        else:
            assert list(resolve(given).not_applied()) == [name]


@pytest.mark.parametrize(
    "given", [{"task": "embed"}, {"rope_theta": 1e6}, {"logprobs_mode": "processed_logits"}]
)
def test_what_would_change_answers_is_refused(make_llm, given):
    with pytest.raises(InputError, match=f"{next(iter(given))} cannot be"):
        make_llm(**given)


def test_an_object_that_is_not_applied_still_fits_a_report():
    config = resolve(from_mapping({"device": Ellipsis}, "here"))
    assert config.as_json()["device"] == "Ellipsis"


def test_the_tiers_have_flags(served):
    flags = "--host-cache-size=1GiB", "--disk-cache-path=kv", "--disk-cache-size=2MB"
    cache = served(*flags, "--kv-cache-memory-bytes=4KiB").settings.kv_cache_config
    assert (cache.host_cache_size, cache.cpu_kvcache_space_bytes) == (1 << 30, 4096)
    assert (cache.disk_cache_path, cache.disk_cache_size) == ("kv", 2_000_000)


def test_the_servers_own_options_join_the_list_of_errors(tierline):
    Path("a.yaml").write_text("port: high\nflavour: mint\ntask: embed\n")
    error = tierline("serve", "a/b", "--config=a.yaml").err
    assert [line.split()[:2] for line in error.splitlines()[1:]] == [
        ["a.yaml:1:", "port:"],
        ["a.yaml:2:", "unknown"],
        ["a.yaml:3:", "task"],
    ]
