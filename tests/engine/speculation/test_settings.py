import json

import pytest

from tests.checkpoints import write_config, write_sentencepiece_tokenizer
from tierline import InputError
from tierline.config.resolve import from_mapping, resolve


def config_of(**settings):
    return resolve(from_mapping(settings, "test"))


@pytest.mark.parametrize(
    ("given", "mode", "longest"),
    [
        ({"decoding_type": "NGram", "max_draft_len": 4, "max_matching_ngram_size": 2}, "NGram", 4),
        ({"decoding_type": "SA", "max_draft_len": 4, "max_matching_ngram_size": -1}, "SA", 4),
        ({"decoding_type": "DraftTarget", "speculative_model_dir": "a/b"}, "Draft_Target", 8),
        ({"decoding_type": "AUTO"}, "NGram", 16),
        ({"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}, "NGram", 5),
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 24}, "SA", 16),
        (
            {"model": "a/b", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1},
            "Draft_Target",
            3,
        ),
        ({"model": "ngram"}, "NGram", 16),
    ],
)
def test_other_engines_settings_apply_in_full(given, mode, longest):
    config = config_of(speculative_config=given)
    chosen = config.settings.speculative_config
    assert (chosen.mode, chosen.longest_draft, config.not_applied()) == (mode, longest, {})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"decoding_type": "Eagle3", "speculative_model": "a/b"}, "'Eagle3': that method is not"),
        ({"decoding_type": "MTP", "num_nextn_predict_layers": 1}, "'MTP': that method is not"),
        ({"method": "medusa"}, "'medusa': that method is not"),
        ({"max_draft_len": 3}, "needs a decoding_type"),
        ({"decoding_type": "Draft_Target"}, "needs speculative_config.speculative_model"),
        ({"decoding_type": "SA", "max_draft_len": 0}, "max_draft_len cannot be 0"),
        ("ngram", "must be a block of settings"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(InputError, match=message):
        config_of(speculative_config=given)


def test_keys_of_another_drafter_get_a_notice():
    given = {"decoding_type": "NGram", "quantization": "int4", "is_keep_all": True}
    assert len(config_of(speculative_config=given).not_applied()) == 2


def test_limits_by_batch_size():
    given = {"decoding_type": "SA", "max_draft_len": 4, "draft_len_schedule": {1: 4, 8: 2}}
    limit = config_of(speculative_config=given).settings.speculative_config.longest_draft_for
    assert [limit(batch) for batch in (1, 2, 8, 9)] == [4, 2, 2, 0]
    given = {"decoding_type": "SA", "max_concurrency": 2}
    limit = config_of(speculative_config=given).settings.speculative_config.longest_draft_for
    assert [limit(2), limit(3)] == [16, 0]


def test_a_draft_model_must_be_of_use(make_llm, tmp_path):
    write_sentencepiece_tokenizer(write_config(tmp_path))
    with pytest.raises(InputError, match=r"speculative_config: .* has another vocabulary"):
        make_llm(speculative_config={"model": str(tmp_path)})
    with pytest.raises(InputError, match="Self needs smaller weights"):
        make_llm(quantization="int4", speculative_config={"decoding_type": "Self"})


@pytest.mark.parametrize("text", ["1x", "0ms", "100", "soon", 5, True])
def test_bad_step_times(text):
    with pytest.raises(InputError, match="max_step_time cannot be"):
        config_of(max_step_time=text)


def test_a_priority_needs_its_policy(make_llm):
    with pytest.raises(InputError, match="needs scheduling_policy"):
        make_llm().generate("a", priority=1)


def test_reports(bench, free_drafts, tmp_path):
    flags = "--num_requests=3", "--request_json=requests.json", "--iteration_log=steps.jsonl"
    plain = bench(*flags).report
    done = bench(*flags, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}')
    assert "decoding_stats" not in plain and done.report["output_digest"] == plain["output_digest"]
    stats, requests = (
        done.report["decoding_stats"],
        json.loads((tmp_path / "requests.json").read_text()),
    )
    tokens = sum(request["num_total_output_tokens"] for request in requests)
    steps = sum(request["decode_iteration"] + 1 for request in requests)
    assert stats["accepted_tokens"] == tokens - steps > 0
    assert stats["acceptance_length_percentiles"]["average"] == tokens / steps
    assert stats["num_draft_tokens_percentiles"]["average"] == pytest.approx(4 * steps / 3)
    lines = map(json.loads, (tmp_path / "steps.jsonl").read_text().splitlines())
    assert (
        sum(line["specDecodingStats"]["numDraftTokens"] for line in lines)
        == stats["proposed_tokens"]
    )
    assert (
        "DECODING STATISTICS (NGRAM)" in done.out
        and f"[AL] AVERAGE: {tokens / steps:.2f}" in done.out
    )
