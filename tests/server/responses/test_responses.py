import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.scripted import ANSWER, PARAMETERS, SHORT_THOUGHT, THOUGHT
from tests.server.running import KEYS

TOOLS = [{"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": False}]
ASKED = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}


def create(server, input="Hi", **fields):
    return server.client.responses.create(model="tiny", input=input, **fields)


def result_of(call):
    return {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}


def test_a_tool_round_trip_by_items_by_references_and_by_id(agent):
    first = create(agent, [ASKED], tools=TOOLS, instructions="Be brief.")
    Response.model_validate(first.to_dict(), strict=False)
    reasoning, message, call = first.output
    assert (reasoning.content[0].text, message.content[0].text) == (THOUGHT, "Let me look.")
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.usage.output_tokens_details.reasoning_tokens == 2

    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        create(agent, [ASKED, *first.output, result_of(call)], tools=TOOLS),
        create(agent, [ASKED, *references, result_of(call)], tools=TOOLS),
        create(agent, [result_of(call)], tools=TOOLS, previous_response_id=first.id),
    ]
    assert {(second.output_text, second.status) for second in seconds} == {(ANSWER, "completed")}
    function = {"name": "weather", "arguments": call.arguments}
    said = {"content": "Let me look.", "reasoning": THOUGHT, "tool_calls": [{"function": function}]}
    messages = [{"role": "user", "content": "Weather?"}, {"role": "assistant", **said}]
    tools = [{"type": "function", "function": {k: v for k, v in TOOLS[0].items() if k != "type"}}]
    chat = agent.chat(messages=[*messages, {"role": "tool", "content": "Rain"}], tools=tools)
    assert {second.usage.input_tokens for second in seconds} == {chat.usage.prompt_tokens}
    assert seconds[2].usage.input_tokens_details.cached_tokens > 200


def test_a_stream_has_valid_events_in_order_and_adds_up(agent):
    with agent.client.responses.stream(model="tiny", input="Hi", tools=TOOLS) as stream:
        assert [item.type for item in stream.get_final_response().output] == [
            *("reasoning", "message", "function_call")
        ]
    events = list(create(agent, tools=TOOLS, stream=True))
    for number, event in enumerate(events):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        assert event.sequence_number == number
    kinds = [event.type.removeprefix("response.") for event in events]
    assert [kind for kind in kinds if not kind.endswith("delta")] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    deltas = [event for event in events if event.type.endswith("delta")]
    texts = ["".join(e.delta for e in deltas if e.output_index == index) for index in range(3)]
    assert texts == [THOUGHT, "Let me look.", '{"city": "Oslo"}']
    assert agent.client.responses.retrieve(events[0].response.id) == events[-1].response


def test_structured_output_effort_and_a_chosen_tool(agent):
    class Verdict(pydantic.BaseModel):
        wet: bool

    parsed = agent.client.responses.parse(model="tiny", input="Hi", text_format=Verdict)
    assert isinstance(parsed.output_parsed, Verdict)
    assert parsed.output[0].content[0].text == SHORT_THOUGHT
    tools, choice = [*TOOLS, {"type": "function", "name": "f"}], {"type": "function", "name": "f"}
    [call] = create(agent, tools=tools, tool_choice=choice, reasoning={"effort": "none"}).output
    assert (call.name, call.arguments) == ("f", "{}")


def test_a_response_that_is_cut_short_says_so_and_can_be_continued(agent):
    first = create(agent, max_output_tokens=2)
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert create(agent, previous_response_id=first.id).output_text == ANSWER


def test_the_store_is_apart_by_key_and_bounded(agent):
    first, responses = create(agent), agent.client.responses
    other = agent.client.with_options(api_key=KEYS[1]).responses
    for reach in (
        lambda: other.retrieve(first.id),
        lambda: other.delete(first.id),
        lambda: other.create(model="tiny", input="Hi", previous_response_id=first.id),
        lambda: other.create(model="tiny", input=[{"id": first.output[1].id}]),
        lambda: responses.retrieve(create(agent, store=False).id),
    ):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            reach()
    deleted = create(agent)
    responses.delete(deleted.id)
    assert agent.ask(f"/v1/responses/{deleted.id}").status == 404
    large = [create(agent, metadata={"note": "a" * 25_000}) for _ in range(2)]
    assert responses.retrieve(first.id).output_text == ANSWER
    create(agent, metadata={"note": "a" * 25_000})
    statuses = [agent.ask(f"/v1/responses/{one.id}").status for one in (first, *large)]
    assert statuses == [200, 404, 200]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' are not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' are not supported"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' are not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": [{"type": "function_call_output"}]}, "call_id is missing"),
        ({"input": []}, "input is empty"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": "a" * 9000}, "prompt is too long"),
    ],
)
def test_what_we_lack_is_refused_by_name(agent, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(agent, **fields)


def test_an_error_in_a_stream_is_raised_by_the_sdk(agent):
    banned = {"min_tokens": 1, "stop_token_ids": list(range(273))}
    with pytest.raises(openai.APIError, match="bans every token"):
        list(create(agent, stream=True, extra_body=banned))
