import csv
import json
import random
import threading
import time

import pytest

from tests.bench.mock_server import stream
from tierline import InputError
from tierline.bench.load import Failure, Results
from tierline.bench.reports.metrics import Measurement
from tierline.bench.reports.overload import is_overloaded
from tierline.bench.reports.slo import parse_slo, slo_sections
from tierline.bench.studies.find_rate import Trial, search

EASY, HARD = "--slo=ttft_p50=100s", "--slo=ttft_p50=0.0001ms"
SMALL = "--num_requests=4", "--output_len=2", "--load_format=dummy", "--warmup=0"


def results_of(milliseconds, failures=0):
    done = [
        Measurement(n, 1, 0, [[1]], 0, ms * 10**6, ms * 10**6) for n, ms in enumerate(milliseconds)
    ]
    return Results(done, {-n - 1: Failure("engine", "") for n in range(failures)})


def test_limits_and_objectives_are_read_together():
    limits = parse_slo(["TTFT_p95=1s, tpot_p99.9=100ms", "ttft=2s"])
    assert limits == {"ttft_p95": 1000, "tpot_p99.9": 100, "ttft": 2000}
    assert slo_sections(results_of([1]), limits, True)["goodput"]["slo_ms"] == {"ttft": 2000}


@pytest.mark.parametrize("text", ["ttft_p100=1s", "ttft_p0=1s", "ttft_p=1s", "e2e_p5=1,e2e_p5=2"])
def test_bad_objectives(text):
    with pytest.raises(InputError, match="--slo"):
        parse_slo([text])


@pytest.mark.parametrize(
    ("failures", "value", "attainment", "passed"),
    [(0, 91, 0.95, True), (10, 100, 95 / 110, False), (20, None, 95 / 120, False)],
)
def test_failed_requests_take_for_ever(failures, value, attainment, passed):
    found = slo_sections(results_of(range(1, 101), failures), {"ttft_p90": 95}, True)["objectives"]
    one = found["each"]["ttft_p90"]
    assert (one["value_ms"], one["attainment"], found["passed"]) == (value, attainment, passed)


def test_an_overloaded_run_fails_whatever_its_times():
    assert not slo_sections(results_of([1]), {"e2e_p50": 5}, False)["objectives"]["passed"]


def queue_at(utilisation, count, seed):
    """Random arrivals at one server that takes 1,000 for each."""
    generator, now, free, spans = random.Random(seed), 0, 0, []
    for _ in range(count):
        now += round(generator.expovariate(utilisation / 1000))
        spans.append((now, free := max(free, now) + 1000))
    return spans


def test_a_growing_queue_is_told_from_a_busy_one():
    assert not any(is_overloaded(queue_at(0.8, 300, seed)) for seed in range(50))
    assert all(is_overloaded(queue_at(1.5, 300, seed)) for seed in range(50))
    assert is_overloaded(queue_at(1.5, 10, 0)) is None
    assert is_overloaded([(n, n + 1000) for n in range(100)]) is None  # still filling up


def test_a_report_in_all_its_forms(bench, tmp_path):
    done = bench(*SMALL, EASY, "--slo=e2e_p99=0.0001ms", "--report_html=page.html")
    found = done.report["objectives"]
    assert [one["attainment"] for one in found["each"].values()] == [1, 0]
    assert not found["passed"] and "goodput" not in done.report and "FAIL" in done.out
    assert "<td>e2e_p99</td>" in (tmp_path / "page.html").read_text()


def test_sweeps_and_comparisons(tierline, tiny, tmp_path):
    sweep = "bench", "-m", tiny, "sweep", *SMALL, "--repeats=2", "--vary=users=1,2"
    assert "pass" in tierline(*sweep, EASY, "--output_dir=a", "--report_html=a.html").out
    assert "ttft_p50 (ms)" in (tmp_path / "a.html").read_text()
    rows = csv.DictReader((tmp_path / "a/sweep.csv").read_text().splitlines())
    cells = [(row["objective_ttft_p50_attainment"], row["objectives_passed"]) for row in rows]
    assert cells == [("1.0", "True")] * 2
    assert tierline("bench", "compare", "a", "a", HARD).out.count("FAIL") == 4
    assert "no ttft_p75" in tierline("bench", "compare", "a", "a", "--slo=ttft_p75=1s").err

    report = json.loads((tmp_path / "a/point-0/run-0.json").read_text())
    report["objectives"]["each"]["ttft_p50"]["value_ms"] = None
    (tmp_path / "b.json").write_text(json.dumps(report))
    done = tierline("bench", "compare", "a/point-0/run-0.json", "b.json", "--fail_on_regression")
    assert done.status == 1 and "in objectives" in done.err


@pytest.mark.parametrize("start", [1, 37, 1000])
@pytest.mark.parametrize("whole", [False, True])
def test_the_search_closes_in_on_the_limit(start, whole):
    tried = []
    search(lambda load: tried.append(load) or Trial(load <= 12.5), start, 0.05, whole)
    best = max(load for load in tried if load <= 12.5)
    assert (best == 12 if whole else best >= 12.5 / 1.05) and len(set(tried)) == len(tried) < 14


@pytest.fixture
def find_rate(tierline, tiny, tmp_path):
    def invoke(*flags):
        done = tierline("bench", "-m", tiny, "find-rate", *flags, "--report_json=found.json")
        done.report = done.status != 2 and json.loads((tmp_path / "found.json").read_text())
        return done

    return invoke


def test_find_rate_says_when_the_workload_cannot_show_the_limit(find_rate):
    done = find_rate(*SMALL, EASY)
    assert done.status == 0 and done.report["lowest_failing"] is None and "too small" in done.out
    done = find_rate(*SMALL, HARD)
    assert done.status == 1 and done.report["highest_passing"] is None
    assert "needs an objective" in find_rate(*SMALL, "--slo=ttft=1s").err
    assert "sets --request_rate itself" in find_rate(*SMALL, EASY, "--request_rate=1").err


def test_find_rate_finds_how_many_users_an_endpoint_takes(find_rate, mock):
    """The server refuses a request that finds three others open."""
    places = threading.Semaphore(3)

    def answer(body):
        if not places.acquire(blocking=False):
            return 429, {}
        time.sleep(0.15)
        places.release()
        return stream(body["max_tokens"])

    mock.answer = answer
    flags = f"--endpoint={mock.url}", "--num_requests=5", "--warmup=0", "--slo=e2e_p99=100s"
    report = find_rate(*flags, "--search=users", "--start=2").report
    assert (report["highest_passing"], report["lowest_failing"]) == (3, 4)
