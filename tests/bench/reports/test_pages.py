"""The pages, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.bench.mock_server import stream
from tests.bench.sample_files import chats, write_rows
from tests.browser import OFFLINE, chromium_path
from tests.server.running import eventually

HOSTILE = "<a href=x>a<img src=x onerror=alert(1)>\"'&amp;{{1}}"
TRACE = "--dataset=rows.jsonl", "--trace_block_size=64", "--report_html=page.html"


@pytest.fixture
def look():
    """Opens page.html, and returns its text and the number of traces in each chart."""
    path = chromium_path()

    def open_page():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
            page, url = (
                browser.new_context(offline=True).new_page(),
                Path("page.html").absolute().as_uri(),
            )
            seen = []
            for kind in "console", "pageerror", "dialog":
                page.on(kind, seen.append)
            page.on("request", lambda request: seen.append(request.url))
            page.goto(url)
            charts = {}
            for figure in page.locator("figure").all():
                figure.locator(".trace").first.wait_for(state="attached")
                charts[figure.locator("h2").inner_text()] = figure.locator(".trace").count()
            assert seen == [url]
            assert page.locator("main img, main a[href], svg a").count() == 0
            page.set_viewport_size({"width": 400, "height": 800})
            assert eventually(lambda: page.evaluate("document.documentElement.scrollWidth") <= 400)
            return page.locator("main").inner_text(), charts

    return open_page


@pytest.fixture
def hostile(tierline, tiny):
    write_rows(chats(20))
    shutil.copytree(tiny, HOSTILE)
    return lambda command, *flags: tierline("bench", "-m", HOSTILE, command, *TRACE, *flags)


def test_a_run(hostile, look):
    tiers = "--set=kv_cache_config={max_tokens: 1024, host_cache_size: 1MiB}"
    assert hostile("throughput", "--load_format=dummy", "--streaming", tiers).status == 0
    text, charts = look()
    assert HOSTILE in text and charts == {
        "Request timeline": 3,
        "Latency distribution": 2,
        "Time between tokens": 2,
        "Tier occupancy": 2,
        "Cache hits": 2,
    }


def test_a_servers_replies_stay_text(hostile, look, mock):
    mock.answer = lambda body: stream(2) if len(mock.requests) % 2 else (500, f"</script>{HOSTILE}")
    assert hostile("throughput", "--endpoint", mock.url, "--concurrency=1").status == 1
    text, charts = look()
    assert f"</script>{HOSTILE}" in text and "10 requests failed" in text
    assert list(charts) == ["Request timeline", "Latency distribution"]


def test_a_sweep(hostile, look):
    Path("<a href=x>b").write_text(Path("rows.jsonl").read_text())
    varied = "--vary=concurrency=1,4", "--vary=dataset=rows.jsonl,<a href=x>b", "--repeats=2"
    assert hostile("sweep", "--load_format=dummy", "--num_requests=3", *varied).status == 0
    text, charts = look()
    assert charts["Throughput-latency frontier"] == charts["Output tokens/s"] == 2
    assert "4, <a href=x>b" in text


def test_a_plan(hostile, look):
    assert (
        hostile("plan-cache", "--load_format=dummy", "--verify", "--disk_cache_path=kv").status == 0
    )
    text, charts = look()
    assert charts == {"Hit curve": 5, "Run time": 2} and "cpu_kvcache_space_bytes" in text


def test_a_capacity_plan(hostile, look):
    calibration = Path(__file__).parents[1] / "planning/calibration_v1.json"
    flags = "--request_rate=4", "--slo=ttft_p90=1s,tpot_p90=50ms", "--prices=replica=1"
    assert hostile("plan-capacity", f"--calibration={calibration}", *flags).status == 0
    text, charts = look()
    assert charts.pop("Cost frontier") >= 4 and HOSTILE in text and "Per million tokens" in text
    assert charts == {"ttft_p90 against load": 3, "tpot_p90 against load": 3}
