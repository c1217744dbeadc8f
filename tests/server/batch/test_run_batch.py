import fcntl
import json
import signal
from pathlib import Path

import pytest

from tests.scripted import ANSWER, TOOLS
from tests.server.running import eventually

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def request(id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body})


def results(path="out.jsonl"):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.fixture
def run(tierline, scripted):
    def invoke(*lines, encoding="utf-8"):
        Path("in.jsonl").write_text("\r\n".join(lines), encoding)
        return tierline("run-batch", "--model", scripted, "-i", "in.jsonl", "-o", "out.jsonl")

    return invoke


def test_each_route_and_a_refusal_in_the_order_of_the_requests(run):
    done = run(
        request("long", "/v1/completions", prompt="a", max_tokens=99, ignore_eos=True),
        request("chat", **CHAT, tools=TOOLS),
        "",
        request("bad", **CHAT, n=0),
        request("responses", "/v1/responses", input="Hi"),
        request("messages", "/v1/messages", **CHAT, max_tokens=9),
        encoding="utf-16",
    )
    assert done.status == 0
    long, chat, bad, responses, messages = (row["response"] for row in results())
    assert long["body"]["usage"]["completion_tokens"] == 99
    assert chat["body"]["choices"][0]["finish_reason"] == "tool_calls"
    assert (bad["status_code"], results()[2]["error"]["param"]) == (400, "n")
    assert responses["body"]["output"][1]["content"][0]["text"] == ANSWER
    assert messages["body"]["content"][0]["text"] == ANSWER


def test_a_result_is_one_line_to_every_reader(run):
    text = "a\x85\u2028\u2029"
    assert run(request(text, "/v1/completions", prompt=text, max_tokens=1, echo=True)).status == 0
    [row] = results()
    assert row["custom_id"] == text and row["response"]["body"]["choices"][0]["text"][:4] == text


def test_an_interrupted_run_resumes_and_keeps_what_it_had(tiny, start, tierline, tmp_path):
    body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
    lines = [request(f"{n}", "/v1/completions", **body) for n in range(40)]
    Path("in.jsonl").write_text("\n".join(lines))
    command = "run-batch", tiny, "--load-format=dummy", "-i", "in.jsonl", "-o", "out.jsonl"
    job = start("tierline", *command, "--max-num-seqs=1", "--num-threads=1")
    assert eventually(lambda: Path("out.jsonl").exists() and Path("out.jsonl").stat().st_size)
    job.process.send_signal(signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM and "Traceback" not in job.output
    assert 0 < len(kept := results()) < 40
    with Path("out.jsonl").open("a") as file:
        file.write('{"id":"batch_req_v1_12')
    assert tierline(*command, "--num-threads=1").status == 0
    assert [row["custom_id"] for row in results()] == [f"{n}" for n in range(40)]
    assert all(row in results() for row in kept)


def test_an_output_that_is_not_ours_to_add_to_is_left_alone(run):
    assert run(request("a", **CHAT)).status == 0
    for text in Path("out.jsonl").read_text(), "Notes":
        Path("out.jsonl").write_text(text)
        assert "out.jsonl:1: this is no result" in run(request("a", **CHAT, seed=1)).err
        assert Path("out.jsonl").read_text() == text
    with Path("out.jsonl").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in run(request("a", **CHAT)).err


def test_a_results_id_keeps_its_value(tierline, tmp_path):
    """Outputs of earlier releases are resumed by it."""
    Path("in.jsonl").write_text(request("a", **CHAT))
    row = {"id": "batch_req_v1_4bba4d4f081c21b467b809cb6b326ca8", "custom_id": "a", "error": None}
    Path("out.jsonl").write_text(json.dumps(row))
    assert tierline("run-batch", "a/b", "-i", "in.jsonl", "-o", "out.jsonl").status == 0


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "has no requests"),
        ([request("a", **CHAT), "{"], "in.jsonl:2: "),
        ([request("a", **CHAT)] * 2, "line 1 has the custom_id 'a' too"),
        ([request("a", "/v1/embeddings")], "/v1/embeddings' cannot be run"),
        ([request("a", **CHAT, stream=True)], "cannot stream"),
        (['{"url": "/v1/completions"}'], "custom_id"),
        ([request("a", **CHAT, model="other")], "--served-model-name"),
        (["[" * 99], "nested more than 64"),
        (["a" * (5 << 20)], "over --max-body-size"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(run, lines, cause):
    done = run(*lines)
    assert done.status == 2 and cause in done.err and not Path("out.jsonl").exists()
