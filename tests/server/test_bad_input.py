import json
import subprocess

import pytest

from tests.cluster.processes import BIN
from tests.server.running import ENDLESS

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
TEXT = {"prompt": "Hi", "max_tokens": 1}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def neighbour(server):
    """A stream that has to outlive every bad request."""
    connection = server.open("/v1/completions", ENDLESS)
    assert server.has_running(1)
    yield
    assert server.has_running(1)
    connection.close()
    assert server.has_running(0)


def message_of(reply, status):
    assert reply.status == status, reply.text
    assert set(reply.json["error"]) == {"message", "type", "param", "code"}
    return reply.json["error"]["message"]


def tool(name, **parameters):
    return [{"type": "function", "function": {"name": name, "parameters": parameters}}]


def called(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


REFUSED = [
    ({}, "prompt is missing"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": [1, 259]}, "prompt[1] is 259"),
    ({"prompt": [1, True]}, "prompt[1]"),
    ({"prompt": ["a", 1]}, "mixes"),
    ({"prompt": [0] * 200_000}, "over max_seq_len"),
    ({**TEXT, "metadata": [[]] * (1 << 18)}, "more than 262144 arrays and objects"),
    ({**TEXT, "max_tokens": 1 << 17}, "over max_seq_len"),
    ({**TEXT, "max_tokens": 0}, "echo"),
    ({**TEXT, "n": 129}, "<= 128"),
    ({"prompt": ["a"] * 9, "n": 128}, "over 1024"),
    ({**TEXT, "logprobs": 21}, "at most 20"),
    ({**TEXT, "logprobs": 20, "n": 128, "max_tokens": 9000}, "lower max_tokens or n"),
    ({**TEXT, "temperature": "hot"}, "temperature"),
    ({**TEXT, "guided_regex": "a+", **JSON}, "both constrain"),
    ({**TEXT, "guided_regex": "(?=a)"}, "guided_regex cannot be enforced"),
    ({**TEXT, "guided_grammar": "start: nothing"}, "guided_grammar cannot be enforced"),
    ({**TEXT, "guided_grammar": "root ::= ("}, "neither Lark nor GBNF"),
    ({**TEXT, "guided_choice": []}, "list of strings"),
    ({**TEXT, "structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
    ({**TEXT, "allowed_token_ids": [1]}, "allowed_token_ids is not supported"),
    ({**TEXT, "bad_words": ["a"] * 1025}, "bad_words"),
    ({**TEXT, "prompt_logprobs": 21}, "at most 20"),
    ({**TEXT, "prompt_logprobs": 1, "stream": True}, "in a stream"),
    ({**CHAT, "tools": [{"type": "custom"}]}, "'custom' are not supported"),
    ({**TEXT, "logit_bias": {"259": 1}}, "logit_bias"),
    ({**TEXT, "logit_bias": {"x": 1}}, "logit_bias"),
    ({**TEXT, "logit_bias": {"1": 101}}, "logit_bias"),
    ({**TEXT, "stop": ["a"] * 33}, "stop"),
    ({**TEXT, "stream_options": {}}, "needs stream"),
    ({**TEXT, "best_of": 2}, "best_of is not supported"),
    ({**TEXT, "suffix": "end"}, "suffix is not supported"),
    ({**TEXT, "min_tokens": 2}, "min_tokens"),
    ({**TEXT, "min_tokens": 1, "stop_token_ids": list(range(259))}, "bans every token"),
    ({**CHAT, "messages": []}, "messages"),
    ({**CHAT, "messages": IMAGE}, "only text parts"),
    ({**CHAT, "messages": [{"role": "user"}]}, "content"),
    ({**CHAT, "chat_template": "{{ 1 }}"}, "--chat-template"),
    ({**CHAT, "chat_template_kwargs": {"messages": []}}, "as a field"),
    ({**CHAT, "max_completion_tokens": 2}, "differ"),
    ({**CHAT, "top_logprobs": 2}, "needs logprobs"),
    ({**CHAT, "tool_choice": "required"}, "tools lacks"),
    ({**CHAT, "response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ({**CHAT, **JSON, "ignore_eos": True}, "ignore_eos"),
    ({**CHAT, **JSON, "tools": tool("f"), "tool_choice": "required"}, "no answer"),
    ({**CHAT, "tools": tool("f\n")}, "line break"),
    ({**CHAT, "tools": tool("f", type="string")}, "an object"),
    ({**CHAT, "tools": tool("f", const=[10**19 + 1]), "tool_choice": "required"}, "rounded"),
    ({**CHAT, "tools": tool("f", minimum=2**53 + 1), "tool_choice": "required"}, "over 2^53"),
    ({**CHAT, **JSON, "include_stop_str_in_output": True}, "end token"),
    ({"messages": [called("[" * 957 + "]" * 957)]}, "arguments are nested"),
    ({"messages": [{"role": "user", "content": "a", "images": ["a"]}]}, "images"),
    (b"", "not JSON"),
    (b"[]", "JSON object"),
    (b'{"prompt": "\xff"}', "UTF-8"),
    (b'{"prompt": "\\ud800"}', "not JSON"),
    (b'{"prompt": "a", "temperature": NaN}', "not JSON"),
    (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), "not JSON"),
    (b'{"user": "\\\\", "prompt": %b' % (b"[" * 1_000_000), "nested more than 64"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_request_gets_a_400_that_names_the_cause(server, neighbour, body, cause):
    chat = isinstance(body, dict) and "messages" in body
    assert cause in message_of(server.ask(f"/v1/{'chat/' * chat}completions", body), 400)


def test_other_refusals_have_the_same_shape(server, neighbour):
    assert "use tiny" in message_of(server.ask("/v1/completions", {**TEXT, "model": "x"}), 404)
    assert "Not Found" in message_of(server.ask("/v1/embeddings", {}), 404)
    assert "Not Allowed" in message_of(server.ask("/v1/completions"), 405)
    # Only the header is sent, so the reply cannot have waited for the body.
    announced = server.ask("/v1/completions", b"", **{"content-length": 5 << 20})
    assert "4194304 bytes" in message_of(announced, 413)
    assert message_of(server.ask("/v1/completions", (b" " * (1 << 20) for _ in range(5))), 413)


def test_brackets_in_text_are_not_nesting(server):
    body = json.dumps({"prompt": '\\"[{' * 100, "max_tokens": 1}).encode("utf-8-sig")
    assert server.ask("/v1/completions", body).json["usage"]["prompt_tokens"] == 400


def test_odd_replies_of_the_model_can_be_sent_back(server):
    for message in called('"\\ud800"'), called("{"), {"role": "assistant", "content": None}:
        assert server.ask("/v1/chat/completions", {**CHAT, "messages": [message]}).status == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_declined_and_keeps_the_body(server, chunked):
    data, offer = json.dumps(TEXT).encode(), {"connection": "Upgrade", "upgrade": "h2c"}
    connection = server.open("/v1/completions", iter([data]) if chunked else data, **offer)
    for _ in range(2):
        assert json.load(connection.getresponse())["usage"]["prompt_tokens"] == 2
        connection.request("POST", "/v1/completions", data, offer)
    connection.close()


def test_schemathesis_finds_no_server_error(own_server, tmp_path):
    server = own_server("--max-model-len=160")
    options = (
        "--checks=not_a_server_error",
        "--seed=1",
        "--max-examples=15",
        "--phases=coverage,fuzzing",
    )
    command = BIN / "schemathesis", "run", f"{server.url}/openapi.json", *options
    done = subprocess.run(
        [*command, "--suppress-health-check=all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    for path in "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages":
        assert server.metric("http_requests_total", handler=path, status="4xx")
        assert server.metric("http_requests_total", handler=path, status="2xx") > 20
    assert "5xx" not in server.ask("/metrics").text
