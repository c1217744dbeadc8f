import json

import pytest

from tests.bench.mock_server import MockServer


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def remote(tierline, tiny, mock, tmp_path):
    """Benchmarks the mock server."""

    def invoke(*arguments, url=None, streaming=True):
        own = "--report_json=report.json", "--request_json=requests.json", "--warmup=0"
        flags = *own, f"--endpoint={url or mock.url}", *["--streaming"] * streaming
        done = tierline("bench", "-m", tiny, "throughput", *flags, *arguments)
        if done.status != 2:
            done.report = json.loads((tmp_path / "report.json").read_text())
            done.requests = json.loads((tmp_path / "requests.json").read_text())
        return done

    return invoke
