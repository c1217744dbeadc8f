"""Real routers in front of real servers."""

import json
import re
import sys
import urllib.request

import openai
import pytest

from tests.scripted import ANSWER, THOUGHT, TOOLS
from tests.server.running import Server, eventually, serve
from tests.stores import free_port
from tierline import InputError
from tierline.config.resolve import from_mapping, resolve
from tierline.machine import Core, Processors
from tierline.server.replicas import shares_of


def get(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
    except OSError:
        return b""


@pytest.mark.parametrize("router", ["vllm_router", "sglang_router"])
def test_a_router_fronts_a_strict_server_unchanged(scripted, start, router):
    server = Server(start(*serve(scripted, "--load-format=auto", "--strict-requests")))
    flags = "--host=127.0.0.1", f"--port={(port := free_port())}", "--prometheus-host=127.0.0.1"
    flags += f"--prometheus-port={free_port()}", "--worker-urls", server.url
    start(sys.executable, "-m", f"{router}.launch_router", *flags)
    url = f"http://127.0.0.1:{port}"
    assert eventually(lambda: b'"ready"' in get(f"{url}/readiness"))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    assert [card.id for card in client.models.list()] == ["tiny"]
    asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    message = client.chat.completions.create(**asked, tools=TOOLS[:1]).choices[0].message
    assert (message.reasoning, message.tool_calls[0].function.name) == (THOUGHT, "weather")
    chunks = client.chat.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWER
    assert client.completions.create(model="tiny", prompt="It rains").choices[0].text == " in Oslo."
    assert client.responses.create(model="tiny", input="Hi").output_text == ANSWER
    assert get(f"{url}/get_loads") and client.post("/../flush_cache", cast_to=object)
    assert not re.search(r" [45]\d\d in ", server.job.output)


def test_a_request_renders_to_the_tokens_that_it_would_run(agent):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    rendered = agent.ask("/v1/chat/completions/render", {**chat, "tool_choice": "required"}).json
    assert rendered["token_ids"] == agent.ask("/tokenize", chat).json["tokens"]
    texts = agent.ask("/v1/completions/render", {"prompt": [[1, 2], [3]]}).text
    assert [one["token_ids"] for one in json.loads(texts)] == [[1, 2], [3]]


def test_replicas_behind_one_port_share_a_store_and_the_benchmark_sees_them(
    tiny, start, make_store, bench, tmp_path
):
    job = start(*serve(tiny, "-dp", "2", f"--remote-cache-url={make_store().url}"))
    url = re.search(r"Routing to 2 replicas on (\S+)", job.wait_for("Routing").output)[1]
    replicas = re.findall(r"Serving tiny on (\S+)", job.output)
    cpus = [set(process.cpu_affinity()) for process in job.family("--data-parallel-size=1")]
    assert len(cpus) == 2 and (cpus[0].isdisjoint(cpus[1]) or len(cpus[0] | cpus[1]) < 4)

    flags = "--num_requests=8", "--output_len=4", "--warmup=0", "--concurrency=1"
    bench("--endpoint", replicas[0], *flags)
    second = bench("--endpoint", replicas[1], *flags).report["fleet"]
    assert [one["url"] for one in second["replicas"]] == [replicas[1]]
    assert second["hit_tokens"]["remote"] > 0 == second["hit_tokens"]["primary"]

    done = bench("--endpoint", url, *flags, "--report_html=page.html")
    fleet, info = done.report["fleet"], done.report["request_info"]
    assert {one["url"] for one in fleet["replicas"]} == set(replicas) and fleet["requests"] == 8
    assert fleet["cache_hit_rate"] == info["cache_hit_rate"] > 0.5
    assert fleet["imbalance"]["requests"] == max(one["requests"] for one in fleet["replicas"]) / 4
    assert "= FLEET" in done.out and replicas[0] in (tmp_path / "page.html").read_text()
    absent = f"http://127.0.0.1:{free_port()}"
    named = bench("--endpoint", url, *flags, "--replica", replicas[0], "--replica", absent)
    assert (
        list(named.report["fleet"]["unread"]) == [absent] and "Left out of the fleet" in named.out
    )

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    fields = {"max_tokens": 900, "stream": True, "extra_body": {"ignore_eos": True}}
    next(stream := client.completions.create(model="tiny", prompt="a", **fields))
    job.process.terminate()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert job.wait() == 0 and job.leaves_no_orphans()


def test_a_policy_needs_a_router(tierline, tiny):
    assert (
        "needs --data_parallel_size" in tierline("serve", tiny, "--router-policy=round_robin").err
    )


def test_a_replica_that_fails_ends_them_all(tiny, start):
    job = start(*serve(tiny, "-dp", "2", "--max-model-len=1M"))
    assert job.wait() == 2 and "replica" in job.output.splitlines()[-1] and job.leaves_no_orphans()


def test_each_replica_gets_its_own_cores_or_gpus():
    cores = tuple(Core(cpus=(n, n + 8), node=n // 4) for n in range(8))
    processors, config = Processors(cores, None, ""), resolve(from_mapping({"tp_size": 2}, ""))
    first, second = shares_of(processors, None, config, 2)
    assert (first.threads, sorted(second.cpus)) == (2, [4, 5, 6, 7, 12, 13, 14, 15])
    assert first.variables == {"VLLM_CPU_OMP_THREADS_BIND": "0,1,8,9|2,3,10,11"}
    shares = shares_of(processors, list("abcd"), config, 2)
    assert [share.variables["CUDA_VISIBLE_DEVICES"] for share in shares] == ["a,b", "c,d"]
    with pytest.raises(InputError, match="need 6 GPUs"):
        shares_of(processors, list("abcd"), config, 3)
