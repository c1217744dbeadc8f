import json
from collections import OrderedDict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bench.sample_files import bailian_row, chats, public, trace_row, write_rows
from tests.checkpoints import TOKEN_BYTES, write_config
from tests.model.families.table import FAMILIES
from tierline.bench.planning.blocks import engine_curve, trace_curve
from tierline.bench.planning.calibration import Rates
from tierline.bench.planning.prediction import Predictor
from tierline.bench.planning.probes import fit
from tierline.bench.planning.tiers import TierBlocks
from tierline.bench.workloads.sample import Sample, TracePrompt, Vocabulary
from tierline.core.groups import FullAttention
from tierline.runtime import CacheGroups

WORDS = Vocabulary(50_000, set())
SMALL = "--load_format=dummy", "--set=kv_cache_config.max_tokens=1024", "--disk_cache_path=kv"


@pytest.fixture
def plan(tierline, tiny):
    def invoke(dataset, *flags, model=tiny):
        Path("plan.json").unlink(missing_ok=True)
        own = "plan-cache", "--dataset", dataset, "--report_json=plan.json"
        done = tierline("bench", "-m", model, *own, *flags)
        done.report = json.loads(Path("plan.json").read_text()) if done.status == 0 else None
        return done

    return invoke


def plain(block_tokens):
    return CacheGroups(block_tokens, (FullAttention(),), None)


def naive_hits(requests, capacity, order=iter):
    """Each request is its blocks, and how many of them may hit."""
    cache, hits = OrderedDict(), []
    for blocks, reusable in requests:
        hits.append(min(reusable, [*(block in cache for block in blocks), False].index(False)))
        for block in order(blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


@given(
    st.lists(st.tuples(st.lists(st.integers(-2, 9), max_size=8), st.integers(0, 2)), max_size=25)
)
def test_the_curve_is_a_naive_lru_at_every_capacity(rows):
    prompts = [
        TracePrompt(ids, n, 4 * (len(ids) + more), 4, 1, WORDS)
        for n, (ids, more) in enumerate(rows)
    ]
    requests = [([*ids, *((n, k) for k in range(more))], 99) for n, (ids, more) in enumerate(rows)]
    curve, total = trace_curve(prompts)
    assert total == sum(len(blocks) for blocks, _ in requests)
    for capacity in range(curve.distinct_blocks + 2):
        assert curve.hits_by_request(capacity).tolist() == naive_hits(requests, capacity)
    enough, most = curve.capacity_for(0.9), curve.hits(10**9)
    assert curve.hits(enough) >= 0.9 * most and (not enough or curve.hits(enough - 1) < 0.9 * most)


ROW = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=5), st.integers(-11, 9), st.integers(1, 9)
)


@given(st.lists(ROW, max_size=15), st.sampled_from([12, 13, 16]))
def test_the_engines_curve_is_a_naive_lru_of_its_tokens(rows, block):
    samples = [
        Sample(TracePrompt(ids, n, len(ids) * block + more, block, 1, WORDS), outputs, "")
        for n, (ids, more, outputs) in enumerate(rows)
    ]
    requests = []
    for n, sample in enumerate(samples):
        tokens = (*sample.tokens, *[~n] * (sample.output_tokens - 1))
        blocks = [tokens[:end] for end in range(4, len(tokens) + 1, 4)]
        requests.append((blocks, (sample.input_tokens - 1) // 4))
    as_tokens = [Sample(sample.tokens, sample.output_tokens, "") for sample in samples]
    for curve in engine_curve(samples, plain(4)), engine_curve(as_tokens, plain(4)):
        for capacity in range(0, curve.distinct_blocks + 3, 3):
            assert curve.hits_by_request(capacity).tolist() == naive_hits(
                requests, capacity, reversed
            )


def test_the_reference_values_come_from_a_config_alone(plan, tmp_path):
    hits = {1000: 12831, 10000: 60921, 30000: 93967, 50000: 102290, 100000: 104924, 182790: 105710}
    blocks = "--blocks=1000,10000,30000,50000,100000,unlimited"
    report = plan(
        public("mooncake_conversation.jsonl"), blocks, model=write_config(tmp_path / "bare")
    ).report
    assert report["hit_curve"] == [
        {"blocks": b, "hit_blocks": h, "total_blocks": 288500} for b, h in hits.items()
    ]
    assert report["dataset"]["num_requests"] + report["dataset"]["num_skipped_rows"] == 12031


def test_a_block_that_is_hashed_alone_hits_only_after_the_same_prefix(plan):
    ids = [1, 2], [3, 4], [1, 4], [1, 4]
    rows = write_rows([bailian_row(n, n, 32, own) for n, own in enumerate(ids)])
    report = plan(rows, "--blocks=unlimited").report
    assert report["hit_curve"] == [{"blocks": 5, "hit_blocks": 3, "total_blocks": 8}]
    assert report["trace_block_size"] == 16


def test_the_engine_hits_what_is_predicted_for_a_scaled_mooncake_trace(plan, tmp_path):
    model = write_config(tmp_path / "long", max_position_embeddings=4096)
    flags = "--length_scale=0.015625", "--num_requests=500", "--max_host_size=8MiB", "--verify"
    report = plan(
        public("mooncake_conversation.jsonl"),
        *flags,
        *SMALL,
        "--blocks=1000,4000,8000",
        model=model,
    ).report
    rows = report["capacities"]
    assert [bool(row["tier_blocks"]["disk"]) for row in rows] == [False, False, True]
    assert rows[0]["measured_hit_rate"] + 0.05 < rows[2]["measured_hit_rate"]
    for row in rows:
        assert row["measured_hit_rate"] == pytest.approx(row["predicted_hit_rate"], abs=0.02)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_model_with_windows_or_states_hits_what_is_predicted(plan, tmp_path, family):
    model, rows = write_config(tmp_path / "model", **FAMILIES[family]), write_rows(chats(80))
    flags = "--trace_block_size=64", "--verify", "--blocks=30,unlimited"
    report = plan(rows, *flags, *SMALL, model=model).report
    small, unlimited = report["capacities"]
    assert small["measured_hit_rate"] + 0.05 < unlimited["measured_hit_rate"]
    for row in small, unlimited, report["recommended"]:
        assert row["measured_hit_rate"] == pytest.approx(row["predicted_hit_rate"], abs=0.025)


def test_the_recommended_yaml_gets_the_predicted_hits(plan, bench):
    rows, block = write_rows(chats(80)), "--trace_block_size=64"
    done = plan(rows, block, *SMALL, "--output_yaml=plan.yaml", "--verify", "--blocks=1")
    report, chosen = done.report, done.report["recommended"]
    assert (
        report["block_bytes"] == 32 * TOKEN_BYTES
        and "measured_seconds" not in report["capacities"][0]
    )
    assert (
        report["current"]["predicted_hit_rate"]
        < 0.95 * report["best_hit_rate"]
        <= chosen["predicted_hit_rate"]
    )
    assert isinstance(chosen["predicted_seconds_saved"], float) and "Measured hits" in done.out
    run = bench("--dataset", rows, block, "--config=plan.yaml", "--concurrency=1").report
    assert run["kv_cache"]["tiers"]["host"]["bytes"] == report["enough"]["host_bytes"] > 0
    assert run["request_info"]["cache_hit_rate"] == chosen["measured_hit_rate"]
    assert chosen["measured_hit_rate"] == pytest.approx(chosen["predicted_hit_rate"], abs=0.02)
    assert not list(Path().glob("kv*")) + list(Path().glob(".*"))


def test_turns_are_predicted_too(plan, bench):
    rows = write_rows({"turns": [f"{n}" * 70, "b", "c"], "output_tokens": 40} for n in (1, 2, 1))
    predicted = plan(rows).report["recommended"]["predicted_hit_rate"]
    # An answer is taken to be new, but at temperature 0 the third conversation repeats the first.
    first_two = plan(rows, "--num_requests=2").report["recommended"]["predicted_hit_rate"]
    run = bench("--dataset", rows, "--num_requests=2", "--concurrency=1").report
    assert 0 < first_two == run["request_info"]["cache_hit_rate"] < predicted


def test_a_workload_without_sharing_needs_no_lower_tier(plan):
    for rows in [trace_row(100)] * 3, [trace_row(5000)]:
        report = (done := plan(write_rows(rows), "--report_html=page.html")).report
        assert "only in a key hash_ids" in done.out
        assert (report["enough"]["host_bytes"], report["enough"]["disk_bytes"]) == (0, 0)
        assert {point["hit_blocks"] for point in report["hit_curve"]} == {0}
    assert "counts of blocks" in plan("rows.jsonl", "--blocks=1,000").err
    assert "is off" in plan("rows.jsonl", "--set=enable_prefix_caching=false").err


def test_a_scale_that_costs_sharing_is_named(plan, caplog):
    rows = write_rows([trace_row(600, 2, [1, 2])] * 2)
    assert plan(rows, "--length_scale=0.0625").report["best_hit_rate"] > 0.4
    assert "short prefixes will miss" not in caplog.text
    assert plan(rows, "--length_scale=0.03125").report["best_hit_rate"] == 0
    assert "stands for 16 tokens, but only whole blocks of 32" in caplog.text


@pytest.mark.parametrize(
    "flags", [[], ["--backend=pytorch"], ["--set=kv_cache_dtype=int8"], ["--dtype=float32"]]
)
def test_a_block_is_as_large_as_the_backend_makes_it(plan, bench, flags):
    rows = write_rows([trace_row(5)])
    ran = bench("--dataset", rows, *flags).report["kv_cache"]["block_bytes"]
    assert plan(rows, *flags).report["block_bytes"] == ran


def test_a_hit_saves_the_time_of_its_tokens():
    prompts = (TracePrompt([1, 2], row, 10, 8, 1, WORDS) for row in range(3))
    predictor = Predictor([Sample(prompt, 1, "") for prompt in prompts], plain(4))
    predictor.rates = Rates(0, 1, *[0] * 6, probe_tokens=1)
    cached = predictor.predict(TierBlocks(99))
    assert (cached["predicted_seconds"], cached["predicted_seconds_saved"]) == (10 + 2 + 2, 8 + 8)


def test_each_new_block_costs_a_write_to_the_disk():
    prompts = (TracePrompt([1], row, 10, 8, 1, WORDS) for row in range(3))
    predictor = Predictor([Sample(prompt, 3, "") for prompt in prompts], plain(4))
    predictor.rates = Rates(*[0] * 7, disk_write=1, probe_tokens=1)
    assert predictor.predict(TierBlocks(99))["predicted_seconds"] == 0
    on_disk = predictor.predict(TierBlocks(3, 0, 99))
    assert (on_disk["predicted_seconds"], on_disk["predicted_seconds_saved"]) == (5, -5)


def test_costs_are_fitted_and_never_negative():
    terms = [(1, n, n * n / 2) for n in (10, 100, 500, 2000)]
    assert fit(terms, [a * 5e-3 + b * 1e-3 + c * 2e-7 for a, b, c in terms]) == pytest.approx(
        [5e-3, 1e-3, 2e-7]
    )
    assert fit([(1, 10), (1, 100)], [2, 1]) == pytest.approx([1.2, 0])


@given(st.lists(st.floats(1e-5, 100), min_size=1, max_size=5))
def test_any_timings_can_be_fitted(seconds):
    costs = fit([(1, n, n * n / 2) for n in (7, 29, 116, 232, 464)[: len(seconds)]], seconds)
    assert min(costs) >= 0 < max(costs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_the_hits_under_concurrency_are_the_real_engines(plan, tierline, tmp_path, family):
    model, rows = write_config(tmp_path / "model", **FAMILIES[family]), write_rows(chats(120))
    flags = "--trace_block_size=64", "--concurrency=12", "--load_format=dummy"
    flags += "--set=kv_cache_config.max_tokens=3072", "--max_num_tokens=256"
    predicted = plan(rows, *flags, "--blocks=1", model=model).report
    tierline(
        "bench", "-m", model, "throughput", f"--dataset={rows}", *flags, "--report_json=r.json"
    )
    measured = json.loads(Path("r.json").read_text())["request_info"]["cache_hit_rate"]
    assert predicted["current"]["predicted_hit_rate"] == pytest.approx(measured, abs=0.002)
    assert predicted["capacities"][0]["predicted_hit_rate"] is None
    alone = plan(rows, *flags, "--concurrency=1", model=model).report
    assert abs(alone["current"]["predicted_hit_rate"] - measured) > 0.01
    assert alone["hit_curve"][-1]["total_blocks"] == predicted["hit_curve"][-1]["total_blocks"]


def test_a_concurrent_plan_is_verified_at_its_concurrency(plan):
    flags = "--trace_block_size=64", "--concurrency=6", "--verify", "--report_html=page.html"
    report = plan(write_rows(chats(60)), *flags, *SMALL).report
    chosen = report["recommended"]
    assert report["concurrency"] == 6 and chosen["predicted_seconds"] > 0
    assert chosen["measured_hit_rate"] == pytest.approx(chosen["predicted_hit_rate"], abs=0.01)
    assert chosen["predicted_hit_rate"] >= 0.95 * report["best_hit_rate"]


def test_the_first_tier_shrinks_to_what_is_enough_for_the_open_requests(plan):
    rows = write_rows([trace_row(120, 8, [1])] * 20)
    one, eight = (plan(rows, "--trace_block_size=64", f"--concurrency={n}").report for n in (1, 8))
    for report, blocks in (one, 4), (eight, 32):
        size = report["recommended"]["settings"]["kv_cache_config.cpu_kvcache_space_bytes"]
        assert size == report["enough"]["primary_bytes"] == blocks * 32 * TOKEN_BYTES
        assert report["recommended"]["predicted_hit_rate"] == report["best_hit_rate"]
