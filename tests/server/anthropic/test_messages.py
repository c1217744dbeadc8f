import json

import anthropic
import pytest

from tests.scripted import ANSWER, PARAMETERS, SHORT_THOUGHT, THOUGHT

TOOLS = [{"name": "weather", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
ASKED = {"role": "user", "content": "Weather?"}
THINKING = {"type": "adaptive"}


def fields_of(**fields):
    return {"model": "tiny", "max_tokens": 999, "messages": [ASKED], **fields}


def create(server, **fields):
    return server.anthropic.messages.create(**fields_of(**fields))


def streamed(server, **fields):
    with server.anthropic.messages.stream(**fields_of(**fields)) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_tool_round_trip_with_thinking(agent, ask):
    common = {"tools": TOOLS, "thinking": THINKING, "system": ask.__name__}
    first = ask(agent, **common)
    anthropic.types.Message.model_validate(first.to_dict())
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (
        THOUGHT,
        "Let me look.",
        "tool_use",
    )
    assert (use.name, use.input, bool(thinking.signature)) == ("weather", {"city": "Oslo"}, True)

    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": "Rain"}],
    }
    messages = [ASKED, {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": [result]})
    second = ask(agent, **common, messages=messages)
    assert (second.content[1].text, second.stop_reason) == (ANSWER, "end_turn")
    counted = agent.anthropic.messages.count_tokens(model="tiny", messages=messages, **common)
    assert second.usage.cache_read_input_tokens > 100 and second.usage.output_tokens == 7
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert counted.input_tokens > len(THOUGHT) + len(json.dumps(PARAMETERS)) + 150


@pytest.mark.parametrize(
    ("fields", "blocks"),
    [
        ({}, [ANSWER]),
        ({"thinking": THINKING}, [SHORT_THOUGHT, ANSWER]),
        ({"thinking": THINKING | {"display": "omitted"}}, [ANSWER]),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, ["Hm, a short", ANSWER]),
        ({"messages": [ASKED, {"role": "assistant", "content": "It rains"}]}, [" in Oslo."]),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"const": 7}}}}, ["7"]),
    ],
)
def test_thinking_is_off_unless_it_is_asked_for(agent, fields, blocks):
    assert [getattr(block, block.type) for block in create(agent, **fields).content] == blocks


def test_each_way_to_stop(agent):
    def ending(**fields):
        message = streamed(agent, **fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(stop_sequences=[" Os"]) == ("It rains in", "stop_sequence", " Os")
    assert ending(max_tokens=1) == ("It rains", "max_tokens", None)
    room = 8191 - agent.anthropic.messages.count_tokens(model="tiny", messages=[ASKED]).input_tokens
    full = [{"role": "user", "content": ASKED["content"] + "a" * room}]
    assert ending(messages=full) == ("It rains", "model_context_window_exceeded", None)


def test_a_chosen_tool(agent):
    tools = [*TOOLS, {"name": "now", "input_schema": {}}]
    [use] = streamed(agent, tools=tools, tool_choice={"type": "tool", "name": "now"}).content
    assert (use.name, use.input) == ("now", {})
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.name for block in create(agent, tools=tools[1:], tool_choice=choice).content] == [
        "now"
    ]


def test_a_note_that_changes_with_each_request_does_not_spoil_the_cache(agent):
    for note in "1", "2":
        blocks = f"x-anthropic-billing-header: cch={note};", "Rules. " * 20
        usage = create(agent, system=[{"type": "text", "text": text} for text in blocks]).usage
    assert usage.cache_read_input_tokens > 128


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "'web_search_20250305'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"container": "a"}, "container is not supported"),
        ({"system": "a" * 9000}, "prompt is too long"),
    ],
)
def test_errors_have_anthropics_shape(agent, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
        create(agent, **fields)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


def test_a_wrong_key_and_an_error_in_a_stream(agent):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        agent.anthropic.with_options(api_key="wrong").messages.create(**fields_of())
    with pytest.raises(anthropic.APIStatusError, match="bans every token"):
        streamed(agent, extra_body={"min_tokens": 1, "stop_token_ids": list(range(273))})
