import json

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.running import WHOLE_CALL
from tierline.server.tool_calls import CallLines, TaggedCalls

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
        ({"$ref": "#"}, "cannot be enforced"),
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
        assert (choice.message.content, calls_of(choice)) == ("On it.On it.", [call] * 2)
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


def read_in_pieces(reader, text, cuts):
    content, calls, ends = "", [], [*sorted(cuts), None]
    for start, end in zip([0, *ends], ends, strict=False):
        more, pieces = reader.read(text[start:end], end is None)
        content += more
        for name, arguments in pieces:
            calls.append((name, arguments) if name else (calls[-1][0], calls.pop()[1] + arguments))
    return content, calls


CALL = '{"name": "f", "arguments": {"a": {"b": "}"}}}'
QUOTED = json.dumps({"name": "f", "arguments": {"a": '"</tool_call>'}})
PARSED = "f", '{"a": {"b": "}"}}'
CUTS = st.lists(st.integers(0, 150), max_size=30)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Hi\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "Hi", [PARSED] * 2),
        ('<tool_call>{"name": "g"}</tool_call> a <tool', None, []),
        ('<tool_call>{"name": "f", "arguments": {', None, []),
        (" 1 < 2 \n", None, []),
        (f"<tool_call>{QUOTED}</tool_call>", "", [("f", '{"a": "\\"</tool_call>"}')]),
        (f'<tool_call>"</tool_call>\n<tool_call>{CALL}', '<tool_call>"</tool_call>', [PARSED]),
    ],
)
@given(cuts=CUTS)
def test_tags_around_anything_but_a_call_stay_text(text, content, calls, cuts):
    assert read_in_pieces(TaggedCalls({"f"}), text, cuts) == (
        text if content is None else content,
        calls,
    )


PARTS = st.lists(st.sampled_from(["<tool_call>", "</tool_call>", CALL, QUOTED, *' \n<a"\\']))


@given(PARTS, CUTS, st.booleans())
def test_tagged_calls_do_not_depend_on_the_chunks(parts, cuts, single):
    text = "".join(parts)
    whole = read_in_pieces(TaggedCalls({"f"}, single), text, [])
    assert read_in_pieces(TaggedCalls({"f"}, single), text, cuts) == whole


@given(CUTS, st.integers(0, 4))
def test_forced_calls_do_not_depend_on_the_chunks(cuts, lost):
    text = f"{CALL}\n{CALL[: len(CALL) - lost]}"
    last = "f", PARSED[1][: len(PARSED[1]) - max(0, lost - 1)]
    assert read_in_pieces(CallLines(), text, cuts) == ("", [PARSED, last])
