import json
import random
from pathlib import Path

import pytest
import yaml

from tests.bench.sample_files import trace_row, write_rows
from tests.checkpoints import TOKEN_BYTES, write_config
from tests.stores import server_program
from tierline import machine
from tierline.bench.planning.capacity import trials
from tierline.bench.reports.metrics import summarise
from tierline.config.resolve import from_file, from_text, resolve

STORED = json.loads(Path(__file__).with_name("calibration_v1.json").read_text())
SLO = "--slo=ttft_p95=600ms,tpot_p95=60ms"
STEPS = "--max_batch_size=64", "--max_num_tokens=2048", "--max_step_time=5x"
SHORT = "--max_seq_len=416"
BLOCK, GIB = 32 * TOKEN_BYTES, 1 << 30


def documents(count=150, shared=12, outputs=8):
    """Questions about a few documents of 384 tokens."""
    rng = random.Random(0)
    ids = (
        [10 * document + n for n in range(6)] for document in rng.choices(range(shared), k=count)
    )
    return [trace_row(400, outputs, own, 100 * n) for n, own in enumerate(ids)]


@pytest.fixture
def plan(tierline, tiny):
    write_rows(documents())

    def invoke(*flags, slo=SLO, model=tiny, calibration=STORED):
        Path("costs.json").write_text(json.dumps(calibration))
        Path("plan.json").unlink(missing_ok=True)
        own = "--dataset=rows.jsonl", "--trace_block_size=64", "--calibration=costs.json"
        own += "--report_json=plan.json", "--output_yaml=plan.yaml", slo
        done = tierline("bench", "-m", model, "plan-capacity", *own, *flags)
        if Path("plan.json").exists():
            done.report = json.loads(Path("plan.json").read_text())
            done.plan = done.report["plan"]
        return done

    return invoke


def changed(**parts):
    return STORED | {name: STORED[name] | values for name, values in parts.items()}


def test_no_fewer_replicas_and_no_smaller_cache_would_pass(plan):
    load = "--request_rate=12", "--remote_cache_size=0", *STEPS
    done = plan(*load)
    chosen, limit = done.plan, done.report["limit"]
    assert done.status == 0 and chosen["passed"] and chosen["replicas"] > 1
    assert chosen["policy"] == "cache_aware" and chosen["prediction"]["cache_hit_rate"] > 0.5
    assert (
        12 <= limit["highest_passing"] < limit["lowest_failing"] <= 1.03 * limit["highest_passing"]
    )
    assert plan(*load, f"--max_replicas={chosen['replicas'] - 1}").status == 1
    smaller = f"--kv_cache_memory_bytes={chosen['primary_bytes'] // 2}"
    failed = plan(*load, f"--replicas={chosen['replicas']}", smaller)
    assert failed.status == 1 and failed.report["limit"]["resource"] == "cache"
    assert "NO SETUP PASSES" in failed.out and "the size of the cache" in failed.err


def test_lower_tiers_are_used_where_memory_is_short_and_they_save_replicas(plan):
    tight = "--request_rate=8", f"--max_memory={GIB + 30 * BLOCK}", *STEPS
    alone, shared = plan(*tight, "--max_remote_size=0").plan, plan(*tight).plan
    on_disk = plan(*tight, "--max_remote_size=0", "--max_disk_size=1GiB", "--disk_cache_path=kv")
    assert max(shared["replicas"], on_disk.plan["replicas"]) < alone["replicas"]
    assert shared["prediction"]["hit_tokens"]["remote"] and not alone["remote_bytes"]
    assert on_disk.report["settings"]["kv_cache_config.disk_cache_path"] == "kv"
    assert not plan(*tight, "--network_speed=0.001").plan["remote_bytes"]


def test_prices_trade_replicas_against_memory(plan):
    write_rows(documents(shared=30))
    load = "--request_rate=8", "--remote_cache_size=0", SHORT, *STEPS
    cheap, dear = (plan(*load, f"--prices=replica=$2, memory={n}").report for n in (1, 10**5))
    assert cheap["plan"]["replicas"] < dear["plan"]["replicas"]
    assert cheap["plan"]["primary_bytes"] > dear["plan"]["primary_bytes"]
    chosen, cost = dear["plan"], dear["cost"]
    hourly = chosen["replicas"] * (2 + 10**5 * chosen["primary_bytes"] / GIB)
    assert cost["per_hour"] == pytest.approx(hourly)
    assert cost["per_hour"] == min(one["cost_per_hour"] for one in dear["tried"] if one["passed"])
    hours = 150 / chosen["prediction"]["requests_s"] / 3600
    assert cost["per_million_output_tokens"] == pytest.approx(hourly * hours / (150 * 8e-6))
    assert cost["per_million_tokens"] == pytest.approx(hourly * hours / (150 * 408e-6))


def test_limits_on_a_step_are_tuned_to_save_a_replica(plan):
    write_rows(documents(80, shared=1000, outputs=30))
    load, slo = ("--request_rate=1", "--remote_cache_size=0"), "--slo=tpot_p95=25ms,ttft_p95=5s"
    fixed, tuned = plan(*load, *STEPS, slo=slo).plan, plan(*load, slo=slo).plan
    assert tuned["replicas"] == 1 < fixed["replicas"] and tuned["max_step_time"] == "2x"


@pytest.mark.parametrize(
    ("rows", "flags", "objective", "resource"),
    [
        (documents(60, 1000), ["--request_rate=3"], "ttft_p95=1s", "prefill"),
        (documents(60, 1, 200), ["--request_rate=9"], "tpot_p95=15ms", "decode"),
        (
            documents(60, 1, 99),
            ["--users=9", "--max_batch_size=2"],
            "ttft_p95=1s",
            "max_batch_size",
        ),
        (documents(60, 1000), ["--request_rate=0.1"], "ttft_p50=50ms", "speed"),
    ],
)
def test_the_limit_is_named(plan, rows, flags, objective, resource):
    write_rows(rows)
    done = plan("--replicas=1", *STEPS, *flags, slo=f"--slo={objective}")
    limit = done.report["limit"]
    assert (limit["objective"], limit["resource"]) == (objective.partition("=")[0], resource)
    assert done.status == 1 and not Path("plan.yaml").exists()


def test_a_router_that_crowds_one_replica_is_the_limit(plan):
    write_rows(documents(60, 1, 200))
    fixed = "--replicas=8", "--policy=cache_aware", "--request_rate=4"
    assert plan(*fixed, *STEPS, slo="--slo=tpot_p95=15ms").report["limit"]["resource"] == "policy"


def test_a_short_workload_gets_the_median_of_the_routers_draws(plan, monkeypatch):
    write_rows(documents(60, shared=30))
    simulate, draws = trials.simulate, {}

    def noted(layout, *others):
        run = simulate(layout, *others)
        latencies = summarise((m.latency for m in run.results.measurements), 1e-6)
        draws.setdefault(layout.seed, latencies["p95"])  # the planned load comes first
        return run

    monkeypatch.setattr(trials, "simulate", noted)
    fixed = "--replicas=3", "--policy=cache_aware", "--remote_cache_size=0", "--request_rate=8"
    done = plan(*fixed, "--kv_cache_memory_bytes=1MiB", *STEPS, slo="--slo=ttft_p95=60s")
    assert done.status == 0, done.err
    predicted = done.plan["prediction"]["percentiles_ms"]["e2e_p95"]
    assert len(draws) == 5 and predicted == sorted(draws.values())[2] != draws[0]


def test_a_load_that_ends_before_its_queue_can_show_does_not_pass(plan):
    done = plan("--request_rate=1000", "--max_replicas=2", *STEPS, slo="--slo=ttft_p95=60s")
    assert done.status == 1 and "too short to judge this load" in done.err
    burst = plan("--time_scale=0", "--max_replicas=2", *STEPS, slo="--slo=ttft_p95=60s")
    assert burst.status == 0 and "too short to tell" in burst.out


def test_the_cache_holds_the_models_context_and_no_load_has_more_users_than_sessions(plan):
    write_rows(documents(9))
    whole, short = (plan("--users=4", *f, slo="--slo=e2e_p50=60s").report for f in ([], [SHORT]))
    assert (whole["plan"]["max_seq_len"], whole["plan"]["primary_bytes"]) == (1024, 32 * BLOCK)
    assert (short["plan"]["max_seq_len"], short["plan"]["primary_bytes"]) == (416, 13 * BLOCK)
    assert whole["limit"]["highest_passing"] == 8


def test_a_traces_own_times_are_the_load(plan):
    slow, fast = (plan(*STEPS, "--replicas=3", f"--time_scale={n}").report for n in (8, 4))
    assert slow["load"] == {"kind": "speed", "value": 1}
    assert fast["plan"]["prediction"]["requests_s"] == pytest.approx(2.5, rel=0.03)
    assert slow["plan"]["prediction"]["requests_s"] == pytest.approx(1.25, rel=0.03)
    assert "needs a load" in plan("--arrivals=closed").err


def test_a_gpu_is_planned_for_from_here(plan):
    gpu = {"gpu": "Made-up", "gpu_cache_bytes": 30 * BLOCK}
    calibration = changed(machine=gpu, settings={"backend": "pytorch", "quantization": None})
    done = plan("--request_rate=8", "--remote_cache_size=0", *STEPS, calibration=calibration)
    assert (
        done.plan["primary_bytes"] == 30 * BLOCK and done.plan["prediction"]["hit_tokens"]["host"]
    )
    written = yaml.safe_load(Path("plan.yaml").read_text())
    assert written["deploy"]["gpus"] and written["backend"] == "pytorch"
    assert written["kv_cache_config"].keys() == {"max_gpu_total_bytes", "host_cache_size"}


def test_the_file_is_a_config_and_becomes_a_manifest(plan, tierline, bench, caplog):
    chosen = plan("--request_rate=8", f"--max_memory={GIB + 30 * BLOCK}", *STEPS).plan
    run = bench("--config=plan.yaml", "--num_requests=1").report
    assert run["kv_cache"]["tiers"]["primary"]["bytes"] == chosen["primary_bytes"]
    assert run["engine"]["quantization"] == "int8" and "deploy" in run["not_applied"]

    def stack(*flags):
        done = tierline("deploy", "stack", "--plan=plan.yaml", *flags, "--", "tierline", "serve")
        assert done.status == 0, done.err
        kinds = (one for one in yaml.safe_load_all(done.out) if one["kind"] == "Deployment")
        return {one["metadata"]["name"]: one["spec"] for one in kinds}

    specs = stack()
    [replica], [router], [cache] = (
        spec["template"]["spec"]["containers"] for spec in specs.values()
    )
    assert specs["tierline"]["replicas"] == chosen["replicas"]
    assert replica["resources"]["limits"]["memory"] == "1025Mi"
    assert f"--policy={chosen['policy']}" in router["args"] and cache["args"][1] == str(64 << 20)
    texts = [word.removeprefix("--set=") for word in replica["command"] if "--set=" in word]
    planned = resolve(from_file(Path("plan.yaml"))).settings.model_copy(update={"deploy": None})
    assert resolve(one for text in texts for one in from_text(text)).settings == planned
    assert stack("--replicas=9")["tierline"]["replicas"] == 9

    text, disk = (
        Path("plan.yaml").read_text(),
        "disk_cache_path: /kv\n  disk_cache_size: 1GiB\n  cpu_",
    )
    Path("plan.yaml").write_text(text.replace("cpu_", disk))
    other = tierline("deploy", "stack", "--plan=plan.yaml", "tierline", "serve", "other")
    assert "--set=model" not in other.out and "The plan was made for" in caplog.text
    assert "on no --volume" in caplog.text
    for broken, cause in (text.replace("version: 1", "version: 2"), "version"), ("{}", "no deploy"):
        Path("plan.yaml").write_text(broken)
        assert cause in tierline("deploy", "stack", "--plan=plan.yaml", "tierline", "serve").err


@pytest.mark.parametrize(
    ("flags", "calibration", "cause"),
    [
        (["--quantization=int4"], STORED, "the calibration was made with 'int8'"),
        (["--pp=2"], STORED, "cannot time pipeline_parallel_size"),
        (["--remote_cache_url=redis://localhost"], STORED, "a remote tier of its own"),
        (["--replicas=2", "--max_replicas=3"], STORED, "nothing to bound"),
        (["--prices=memory=1"], STORED, "a replica's price"),
        (["--prices=replica=1,gpu=2"], STORED, "'gpu=2' is not"),
        (["--max_memory=1GiB"], STORED, "a replica takes 1.00 GiB"),
        (["--kv_cache_memory_bytes=8GiB"], STORED, "raise --max_memory"),
        (["--kv_cache_memory_bytes=8KiB"], STORED, "the longest request needs"),
        (["--quantization=none"], STORED, "the calibration was made with 'int8'"),
        (["--max_seq_len=2000"], STORED, "the model's context is 1024"),
        (["--users=151"], STORED, "only 150 sessions"),
        (["--concurrency=2"], STORED, "would hold back"),
        (["--disk_cache_path=kv"], STORED, "needs --max_disk_size"),
        (["--remote_cache_size=1KiB"], STORED, "less than one block"),
        (["--disable_chunked_context", "--max_num_tokens=99"], STORED, "over max_num_tokens"),
        ([], changed(shape={"layers": 3}), "another model"),
        ([], {"kind": "plan"}, "not a calibration"),
        ([], STORED | {"schema_version": 2}, "upgrade Tierline"),
        ([], changed(costs={"request": "a"}), "costs.request"),
        ([], changed(costs={"request": -1}), "negative"),
        (
            [],
            changed(costs={"step": STORED["costs"]["step"] | {"tokens": [[1, 1]]}}),
            "two or more",
        ),
        ([], changed(settings={"model": "x"}), "not a setting that is timed"),
    ],
)
def test_a_refusal_names_its_cause(plan, flags, calibration, cause):
    done = plan(*flags, calibration=calibration)
    assert done.status == 2 and cause in done.err


def test_an_objective_is_needed_but_no_weights_and_no_tokenizer(plan, tmp_path):
    assert "needs an objective" in plan(slo="--slo=ttft=1s").err
    assert plan("--replicas=9", *STEPS, model=write_config(tmp_path / "bare")).status == 0


def test_short_hash_ids_are_judged_by_the_calibrations_blocks(plan, caplog):
    flags = "--length_scale=0.125", "--replicas=9", *STEPS
    small = changed(settings={"kv_cache_config.tokens_per_block": 8})
    assert plan(*flags, calibration=small).status == 0 and "only whole blocks" not in caplog.text
    assert plan(*flags).status == 0 and "only whole blocks of 32" in caplog.text


def test_a_calibration_and_two_real_replicas_with_a_remote_tier(plan, tierline, tiny):
    server_program()
    if len(machine.processors().cores) < 2:
        pytest.skip("needs two cores")
    own = "--load_format=dummy", "--num_threads=1"
    done = tierline("bench", "-m", tiny, "calibrate", *own, "--output=made.json")
    made = json.loads(Path("made.json").read_text())
    assert done.status == 0 and made["costs"].keys() == {
        *STORED["costs"],
        "fresh_block",
        "request_share",
    }
    assert made["costs"]["fresh_block"] > 0
    assert made["machine"].keys() == STORED["machine"].keys() and made["shape"] == STORED["shape"]

    write_rows(documents(24, shared=3))
    fleet = "--replicas=2", "--policy=round_robin", "--remote_cache_size=64MiB", *STEPS
    fleet += "--kv_cache_memory_bytes=1MiB", "--users=1", "--verify"
    done = plan(*own, *fleet, slo="--slo=ttft_p50=60s", calibration=made)
    checked = done.report["verification"]
    assert done.status == 0 and checked["replicas"] == 2 and "Measured" in done.out
    # So small a model may compute a prefix sooner than load it, once on each replica.
    rates = (checked[key]["cache_hit_rate"] for key in ("predicted", "measured"))
    assert {round(24 * (1 - rate / 0.96)) for rate in rates} <= {3, 4, 5, 6}
    assert checked["measured"]["objectives"]["passed"]
