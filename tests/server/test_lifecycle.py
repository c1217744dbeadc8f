"""Keys, load, clients that leave, signals and ranks that die."""

import http.client
import json
import socket
import ssl
import subprocess
import time
from pathlib import Path

import openai
import pytest

from tests.checkpoints import prompt_of
from tests.cluster.processes import MPIEXEC
from tests.server.openai.test_structured import CITY, held_to
from tests.server.running import ENDLESS, eventually
from tierline.cli.main import run
from tierline.cli.root import root
from tierline.cli.serve import serve

LAUNCH = [*MPIEXEC, "-n", 2, "tierline", "launch", "--"]
KEY = "key-that-stays-secret"


def endless_stream(server):
    stream = server.complete(**ENDLESS, stream=True)
    next(stream)
    return stream


def test_a_key_guards_all_but_health_and_stays_out_of_the_log(own_server):
    server = own_server(
        "--log-level=debug", "--served-model-name", "a", "b", key=KEY, TIERLINE_API_KEY=KEY
    )
    assert [card.id for card in server.client.models.list()] == ["tiny", "a", "b"]
    paths = {*server.ask("/openapi.json").json["paths"], "/openapi.json", "/x"} - {"/health"}
    for header in "", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é":
        assert {server.ask(path, authorization=header).status for path in paths} == {401}
    assert server.ask("/health", authorization="").status == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    server.chat("a secret prompt", max_tokens=1, cache_salt="a secret salt")
    server.ask(f"/secret?key={KEY}", {})
    server.ask("/v1/completions", {"prompt": ["a secret prompt", 1]})
    server.job.wait_for("POST /v1/completions 400")
    assert "secret" not in server.job.output + server.ask("/metrics").text


def test_https_with_open_metrics_from_a_file(own_server, tmp_path):
    pair = "-keyout", "key.pem", "-out", "cert.pem", "-addext", "subjectAltName=IP:127.0.0.1"
    command = "openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", *pair
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "serve.yaml").write_text(
        "api-key: [one, '2']\npublic_metrics: yes\nport: 1\nmax-model-len: 1k\n"
        "log_level: info\nenable-auto-tool-choice: true\ncompilation-config: {level: 3}\n"
        "ssl_certfile: cert.pem\nssl_keyfile: key.pem\nguided_decoding_backend: xgrammar\n"
    )
    server = own_server("--config=serve.yaml", "--trust-remote-code", "--swap-space=4")
    trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")

    def get(path, **headers):
        connection = http.client.HTTPSConnection(*server.address, context=trust)
        connection.request("GET", path, headers=headers)
        return connection.getresponse()

    assert (get("/metrics").status, get("/version").status) == (200, 401)
    assert (
        json.load(get("/v1/models", authorization="Bearer 2"))["data"][0]["max_model_len"] == 1000
    )
    assert server.address[1] != 1 and server.job.output.count("is not applied") == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--enable-lora"], "LoRA is not supported"),
        (["--data-parallel-size=2", "--api-key=a"], "cannot apply --api_key"),
        (["-dp", "2", "-O3", "-q", "int8", "--task=generate", "--root-path=a"], "a proxy in front"),
        (["-q", "int3"], "quantization cannot be 'int3'"),
        (["-q=int3"], "quantization cannot be 'int3'"),
        (["--tool-call-parser=other"], "'mistral'"),
        (["--allowed-origins=example.com"], "like https://example.com"),
        (["--root-path=a b"], "a path such as"),
        (["--default-chat-template-kwargs=[]"], "JSON object"),
        (["--tp_size=2", "-tp", "4"], "both set tensor_parallel_size"),
        (["--max-model-len=1"], "--max_model_len: max_seq_len cannot be"),
        (["--max-model-length=9"], "did you mean --max_model_len"),
        (["--max-model-len=1M"], "1048576"),
        (["--api-key="], "--api_key is empty"),
        (["--chat-template=none.jinja"], "none.jinja"),
        (["--chat-template={{ messages"], "not a chat template"),
        (["--ssl-certfile=none.pem"], "--ssl-certfile"),
        ([], "Address already in use"),
    ],
)
def test_a_bad_flag_is_refused_before_serving(tiny, capsys, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if not flags else 0
        assert run(["serve", str(tiny), "--load_format=dummy", f"--port={port}", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "--port 1 m --api-key a b",
        "--model=m --api_key a b",
        "m --api-key=a b",
        "--api-key a --api-key b m",
    ],
)
def test_a_flag_takes_several_values_once_the_model_is_named(line):
    given = serve.make_context(
        "serve", line.split(), root.make_context("tierline", ["serve"])
    ).params
    assert (given["name"] or given["model"], given["api_key"]) == ("m", ("a", "b"))


@pytest.mark.parametrize("value", ["", "[]", "0123"])
def test_a_key_that_yaml_loses_never_opens_the_server(tierline, tiny, value):
    Path("serve.yaml").write_text(f"api_key: {value}")
    assert (
        "serve.yaml:1: api_key is empty or not text"
        in tierline("serve", tiny, "--config=serve.yaml").err
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_blocks(server, stream):
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    connection = server.open("/v1/completions", {**ENDLESS, "n": 3, "stream": stream})
    assert server.has_running(3) and server.metric("vllm:kv_cache_usage_perc") > 0
    connection.close()
    assert eventually(
        lambda: server.metric("vllm:request_success_total", finished_reason="abort") == before + 3
    )
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_clients_that_neither_read_nor_send_lose_their_places(own_server):
    server = own_server("--max-num-seqs=2", "--max-queued-requests=1", "--client-timeout=1")
    wordy = {**ENDLESS, "stream": True, "logprobs": 20}
    deaf = server.open("/v1/completions", wordy, receive_buffer=1024)
    assert eventually(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))
    deaf.close()
    assert server.ask("/v1/completions", b"{", **{"content-length": 9}).status == 408

    held = [server.open("/v1/completions", ENDLESS) for _ in range(3)]
    assert eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
    with pytest.raises(openai.RateLimitError) as refusal:
        server.complete()
    assert refusal.value.response.headers["retry-after"] == "1"
    assert server.ask("/health").status == 200
    for connection in held:
        connection.close()
    assert eventually(lambda: server.ask("/v1/completions", {"prompt": "a", "n": 3}).status == 200)
    assert server.ask("/v1/completions", {"prompt": "a", "n": 4}).status == 400


def test_sigterm_drains_and_flushes_the_disk_tier(own_server):
    disk = "--set=kv_cache_config={disk_cache_path: kv, disk_cache_size: 1GiB}"
    server = own_server(disk, "--max-num-seqs=1", "--shutdown-timeout=600")
    ahead = endless_stream(server)
    queued = server.open("/v1/completions", {"prompt": prompt_of(999), "ignore_eos": True})
    assert eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
    server.job.process.terminate()
    assert eventually(lambda: server.ask("/health").status == 503)
    assert "shutting down" in server.ask("/v1/completions", {"prompt": "a"}).text
    ahead.close()
    assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 16
    assert server.job.wait() == 0

    server = own_server(disk, "--shutdown-timeout=0.2")
    assert server.complete(prompt_of(999)).usage.prompt_tokens_details.cached_tokens == 992
    stream = endless_stream(server)
    server.job.process.terminate()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert server.job.wait() == 0 and "Traceback" not in server.job.output


def test_launched_ranks_answer_as_one_does_and_drain(server, own_server):
    spread = own_server("--tp_size=2", launcher=LAUNCH)
    fields = {"response_format": held_to(CITY), "logprobs": True, "seed": 2, "n": 3}
    assert spread.chat(**fields).choices == server.chat(**fields).choices
    stream = endless_stream(spread)
    spread.job.rank(1).terminate()
    assert eventually(lambda: spread.ask("/health").status == 503)
    next(stream)
    stream.close()
    assert spread.job.wait() == 0 and spread.job.leaves_no_orphans()


def test_own_ranks_drain_when_every_process_is_signalled_as_systemd_does(own_server):
    disk = "--set=kv_cache_config={disk_cache_path: kv, disk_cache_size: 1GiB}"
    server = own_server("--tp=2", disk, "--max-num-seqs=1", "--shutdown-timeout=600")
    ahead = endless_stream(server)
    queued = server.open("/v1/completions", {"prompt": prompt_of(999), "ignore_eos": True})
    assert eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
    for process in server.job.family():
        process.terminate()
    time.sleep(5)  # until the server has heard of the ranks' signals too
    ahead.close()
    assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 16
    assert server.job.wait() == 0 and server.job.leaves_no_orphans()

    server = own_server("--tp=2", disk)
    assert server.complete(prompt_of(999)).usage.prompt_tokens_details.cached_tokens == 992
    server.job.rank(1).terminate()
    assert server.job.wait() == 0 and server.job.leaves_no_orphans()


@pytest.mark.parametrize("launcher", [(), LAUNCH], ids=["own ranks", "launched"])
def test_a_stalled_rank_fails_health_and_a_dead_one_ends_the_server(own_server, launcher):
    server = own_server("--tensor-parallel-size=2", "--stall-timeout=0.5", launcher=launcher)
    leaving = endless_stream(server)
    server.job.rank(1).suspend()
    assert eventually(lambda: server.ask("/health").status == 503)
    # While the engine stands still, the steps that follow a disconnect can be counted exactly.
    leaving.close()
    assert server.metric("vllm:kv_cache_usage_perc") > 0
    steps = server.metric("vllm:iteration_tokens_total_count")
    server.job.rank(1).resume()
    assert server.has_running(0) and server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("vllm:iteration_tokens_total_count") <= steps + 2
    assert server.ask("/health").status == 200

    stream, whole = endless_stream(server), server.open("/v1/completions", ENDLESS)
    assert server.has_running(2)
    server.job.rank(1).kill()
    with pytest.raises(openai.APIError, match="rank"):
        list(stream)
    assert whole.getresponse().status == 503
    assert server.job.wait() != 0 and server.job.leaves_no_orphans()
