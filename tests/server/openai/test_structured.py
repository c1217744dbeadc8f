import json

import jsonschema
import openai
import pytest

from tests.server.running import WHOLE_CALL, eventually

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 7]}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "pattern": "^[A-Z][a-zé}]{2,5}$"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def streamed(server, **fields):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices


def test_a_random_model_follows_a_schema(server):
    fields = {"response_format": held_to(CITY), "n": 8, "seed": 0, "max_tokens": 200}
    texts = [choice.message.content for choice in server.chat(**fields).choices]
    assert len(set(texts)) == 8
    for text in texts:
        jsonschema.validate(json.loads(text), CITY)
    assert [choice.message.content for choice in streamed(server, **fields)] == texts
    body = {"prompt": ["a", "b"], "response_format": held_to({"const": [1, "é"]})}
    choices = server.ask("/v1/completions", body).json["choices"]
    assert [(json.loads(c["text"]), c["finish_reason"]) for c in choices] == [
        ([1, "é"], "stop")
    ] * 2


def test_json_object_gives_an_object(server):
    brief = {server.token(mark): 5 for mark in '"}]'}
    fields = {"n": 8, "seed": 0, "max_tokens": 2000, "logit_bias": brief}
    choices = server.chat(response_format={"type": "json_object"}, **fields).choices
    assert {type(json.loads(choice.message.content)) for choice in choices} == {dict}


def test_the_bounds_of_a_64_bit_integer_and_a_neutral_keyword_are_taken(server):
    item = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    schema = {"type": "array", "items": item, "minItems": 1, "maxItems": 1, "uniqueItems": False}
    for choice in server.chat(response_format=held_to(schema), n=8, seed=0, max_tokens=99).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_a_grammar_that_breaks_down_costs_only_its_own_request(server):
    nested = {"type": "array", "items": {"$ref": "#"}, "minItems": 1}
    schema = {"anyOf": [{"type": "null"}, *(nested | {"maxItems": n} for n in range(1, 300))]}
    fields = {"n": 128, "max_tokens": 9, "logit_bias": {server.token("["): 100}}
    with pytest.raises(openai.BadRequestError, match="cannot be followed further"):
        server.chat(response_format=held_to(schema), **fields)
    assert server.has_running(0)


def chain_of(length):
    links = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {
        "$defs": links | {f"{length}": {"type": "null"}},
        "allOf": [{"$ref": "#/$defs/0"}, {"type": "null"}],
    }


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "text"}, "text"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "no value fits the schema"),
        ({"type": "string", "pattern": "(" * 5000 + ")" * 5000}, "cannot be enforced"),
        (chain_of(1500), "cannot be enforced"),
        ({"enum": list(range(20000))}, "bytes of schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat(response_format=held_to(schema), max_tokens=5)
    assert refusal.value.param == "response_format"


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls_follow_their_schemas(server, parallel):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
    fields |= {"n": 12, "seed": 0, "max_tokens": 2000, "logit_bias": {server.token("\n"): 2}}
    choices = server.chat(**fields).choices
    assert {(c.finish_reason, c.message.content) for c in choices} == {("tool_calls", None)}
    each = list(map(calls_of, choices))
    assert (max(map(len, each)) > 1) == parallel
    calls = [call for own in each for call in own]
    assert {name for name, _ in calls} == {"weather", "now"}
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})
    assert list(map(calls_of, streamed(server, **fields))) == each


def test_a_named_call_and_its_result_go_back_into_the_prompt(server):
    named = {"type": "function", "function": {"name": "weather"}}
    reply = server.chat(tools=TOOLS, tool_choice=named, seed=1, max_tokens=100).choices[0]
    [call] = reply.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    body = {"messages": [reply.message.model_dump(), result], "tools": TOOLS}
    prompt = server.ask("/detokenize", {"tokens": server.ask("/tokenize", body).json["tokens"]})
    written = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    assert (
        f"<tool_call>{json.dumps(written, ensure_ascii=False)}</tool_call>" in prompt.json["prompt"]
    )
    assert '{"name": "now"}' in prompt.json["prompt"] and ">rain<" in prompt.json["prompt"]


def test_auto_reads_tagged_calls(server):
    fields = {"tools": TOOLS, "logit_bias": {server.token(WHOLE_CALL): 100}, "max_tokens": 2}
    call = "weather", '{"city": "Oslo"}'
    for [choice] in server.chat(**fields).choices, streamed(server, **fields):
        assert (choice.message.content, calls_of(choice)) == ("On it.\nOn it.", [call] * 2)
    [choice] = (reply := server.chat(parallel_tool_calls=False, **fields)).choices
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", [call])
    assert (choice.stop_reason, reply.usage.completion_tokens) == (None, 1)
    [choice] = server.chat(parallel_tool_calls=False, **fields | {"tools": TOOLS[1:]}).choices
    assert (choice.message.content, choice.message.tool_calls) == (WHOLE_CALL * 2, None)
    [choice] = server.chat(tool_choice="none", **fields).choices
    assert (choice.message.content, choice.message.tool_calls) == (WHOLE_CALL * 2, None)


def test_auto_holds_strict_tools_and_answers_to_their_schemas(server):
    strict = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    fields = {"tools": strict, "n": 12, "seed": 0}
    choices = server.chat(response_format=held_to({"const": 7}), max_tokens=900, **fields).choices
    assert {choice.message.content for choice in choices} == {"7", None}
    for call in (call for choice in choices for call in choice.message.tool_calls or ()):
        jsonschema.validate(json.loads(call.function.arguments), CITY)
    # The biased token is a call that lacks a required argument.
    bias = {server.token(WHOLE_CALL): 100}
    choices = server.chat(logit_bias=bias, max_tokens=3, **fields).choices
    assert not any(
        choice.message.tool_calls or "Oslo" in choice.message.content for choice in choices
    )


def test_a_template_with_another_convention_gets_forced_calls_only(own_server):
    server = own_server("--chat-template={{ tools | tojson }} {{ messages[0].content }} [CALLS]")
    with pytest.raises(openai.BadRequestError, match="tool_choice auto needs"):
        server.chat(tools=TOOLS)
    reply = server.chat("Hi", tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert calls_of(reply.choices[0]) == [("now", "{}")]
    assert reply.usage.prompt_tokens == len(f"{json.dumps(TOOLS[1:])} Hi [CALLS]")


def nested_arrays(links):
    chain = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)}
    return {"$defs": chain | {f"{links}": {}}, "$ref": "#/$defs/0"}


def workers_of(server):
    """Less the template, and the worker that is forked ahead."""
    return len(server.job.family("tierline.sandbox.template")) - 2


@pytest.mark.parametrize("links", [1100, 1500])
def test_a_schema_that_overflows_the_compilers_stack_costs_only_its_request(server, links):
    tool = {"name": "f", "parameters": nested_arrays(links)}
    for fields in (
        {"response_format": held_to(nested_arrays(links))},
        {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"},
    ):
        with pytest.raises(openai.BadRequestError, match="too deeply nested"):
            server.chat(max_tokens=5, **fields)
    assert server.chat(response_format=held_to({"const": 1})).choices[0].message.content == "1"


def test_compiling_ends_with_its_client_or_the_server_and_keeps_nobody_waiting(own_server):
    server = own_server("--shutdown-timeout=0")
    slow = {"type": "string", "pattern": f"^{'a?' * 14_000}$"}
    body = {"prompt": "a", "response_format": held_to(slow)}
    *leaving, staying = [server.open("/v1/completions", body) for _ in range(6)]
    assert eventually(lambda: workers_of(server) == 6)
    assert server.chat(response_format=held_to({"const": 1})).choices[0].message.content == "1"
    assert eventually(lambda: workers_of(server) == 6)
    for connection in leaving:
        connection.close()
    assert eventually(lambda: workers_of(server) == 1, seconds=10)
    server.job.process.terminate()
    assert staying.getresponse().status == 503
    assert server.job.wait() == 0 and server.job.leaves_no_orphans()
