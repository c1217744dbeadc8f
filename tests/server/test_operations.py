"""The routes and flags for browsers, proxies and operators."""

import http.server
import re
import threading

import pytest
from playwright.sync_api import sync_playwright

from tests.browser import OFFLINE, chromium_path
from tests.scripted import ANSWER, SHORT_THOUGHT, TOOLS
from tests.server.running import KEYS, Server, serve

STREAM = """async ([url, key]) => {
    const headers = {"authorization": `Bearer ${key}`, "content-type": "application/json"};
    const body = JSON.stringify({messages: [{role: "user", content: "Hi"}], stream: true});
    const reply = await fetch(url, {method: "POST", headers, body}).catch(() => null);
    if (!reply?.ok) return reply?.status ?? "blocked";
    let text = "";
    for await (const piece of reply.body.pipeThrough(new TextDecoderStream())) text += piece;
    const events = text.split("\\n\\n").filter(event => event.startsWith("data: {"));
    return events.map(event => JSON.parse(event.slice(6)).choices[0].delta.content).join("");
}"""


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


@pytest.fixture
def page_port():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield pages.server_port
        pages.shutdown()


def test_only_a_page_on_an_allowed_origin_streams_a_reply(agent, scripted, start, page_port):
    allowed, other = (f"http://{host}:{page_port}" for host in ("localhost", "127.0.0.1"))
    flags = "--load-format=auto", f'--allowed-origins=["{allowed}/"]', "--api-key", KEYS[0]
    own = Server(start(*serve(scripted, *flags)))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path(), args=OFFLINE).new_page()

        def fetched(origin, server, key=KEYS[0]):
            page.goto(origin)
            return page.evaluate(STREAM, [f"{server.url}/v1/chat/completions", key])

        assert (fetched(allowed, own), fetched(allowed, own, "wrong")) == (ANSWER, 401)
        assert fetched(other, own) == fetched(allowed, agent) == "blocked"


def test_flags_for_defaults_parsers_and_strictness(scripted, start, tmp_path):
    (tmp_path / "serve.yaml").write_text(
        "default-chat-template-kwargs: {enable_thinking: false}\nstrict-requests: true\n"
    )
    flags = "--load-format=auto", "--config=serve.yaml", "--reasoning-parser=none"
    flags += "--tool-call-parser=mistral", '--override-generation-config={"max_new_tokens": 1}'
    server = Server(start(*serve(scripted, *flags)))
    assert server.chat().choices[0].message.content == "It rains"
    thinking = server.chat(enable_thinking=True, max_tokens=9).choices[0].message.content
    assert thinking == f"<think>\n{SHORT_THOUGHT}\n</think>\n\n{ANSWER}"
    assert "<tool_call>" in server.chat(tools=TOOLS, max_tokens=9).choices[0].message.content
    for fields, message in (
        ({"temprature": 1}, "unknown field 'temprature'; did you mean temperature?"),
        ({"use_cache": True}, "unknown field 'use_cache'"),
        ({"stream_options": {"usage": True}}, "unknown field 'stream_options.usage'"),
    ):
        reply = server.ask("/v1/completions", {"prompt": "a", "user": "me", **fields})
        assert reply.json["error"]["message"] == message


def test_probes_and_the_root_path(agent):
    for path in "/ping", "/health_generate", "/llm/health_generate", "/llm/v1/models/tiny":
        assert (agent.ask(path).status, agent.ask(path, authorization="").status) == (200, 401)
    assert agent.ask("/ping", {}).status == agent.ask("/llm/health", authorization="").status == 200
    assert agent.ask("/openapi.json").json["servers"] == [{"url": "/llm"}]
    connection = agent.open("/ping")
    connection.getresponse().read()
    connection.request("HEAD", "/metrics", headers={"x-api-key": KEYS[1]})
    assert connection.getresponse().status == 200
    connection.close()


def test_the_prefix_cache_is_reset(agent):
    def cached():
        return agent.complete("b" * 99, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert (cached(), cached()) == (0, 96)
    assert agent.ask("/reset_prefix_cache", b"", authorization="").status == 401
    assert (cached(), agent.ask("/reset_prefix_cache", b"").status, cached()) == (96, 200, 0)


def test_the_log_is_enough_to_debug_from_and_has_no_secret(agent):
    def logged(path, body, **headers):
        id = agent.ask(path, body, **headers).headers["x-request-id"]
        line = re.search(f"] (.*{id}.*)", agent.job.wait_for(id).output)[1]
        return re.sub(r" in \S+ s|[0-9a-f]{16,}", "", line)

    assert logged("/v1/completions", {"prompt": "secret", "max_tokens": 1}) == (
        "POST /v1/completions 200, id , cmpl-, prompt 6 (0 cached), output 1"
    )
    assert logged("/v1/v1/embeddings/secret", {}, **{"x-request-id": "mine"}) == (
        "POST /v1/v1/embeddings/* 404, id mine: Not Found; see /openapi.json"
    )
    assert logged("/v1/completions", {"prompt": "secret" * 2000}).endswith(
        ": prompt is too long (context_length_exceeded)"
    )
    for body in {"model": "secret"}, {"tool_choice": "secret"}, {"guided_regex": "secret("}:
        messages = [{"role": "user", "content": "secret"}]
        assert " 40" in logged("/v1/chat/completions", {"messages": messages, **body})
    assert logged("/v1/responses/secret", None).startswith("GET /v1/responses/{id} 404")
    assert "secret" not in agent.job.output
