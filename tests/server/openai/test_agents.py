"""Reasoning and calls through /v1/chat/completions, and the fields that clients send."""

import json
import re

import openai
import pytest

from tests.scripted import ANSWER, SHORT_THOUGHT, THOUGHT, TOOLS
from tests.server.openai.test_structured import calls_of, held_to, streamed

ASKED = {"role": "user", "content": "Weather?"}
CALL = "weather", '{"city": "Oslo"}'


def test_a_tool_conversation_in_which_a_call_is_only_considered(agent):
    reply = agent.chat(tools=TOOLS, messages=[ASKED])
    for [choice] in reply.choices, streamed(agent, tools=TOOLS):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == (THOUGHT, THOUGHT)
        assert (message.content, calls_of(choice)) == ("Let me look.", [CALL])
        assert choice.finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    messages = [ASKED, reply.choices[0].message.model_dump(), result]
    [choice] = agent.chat(tools=TOOLS, messages=messages).choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert f"({THOUGHT}) Let me look." in agent.prompt(messages=messages)


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"reasoning_effort": "high"}, SHORT_THOUGHT),
        ({"reasoning_effort": "none"}, None),
        ({"enable_thinking": False}, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"include_reasoning": False}, None),
        ({"thinking_token_budget": 1}, "Hm, a short"),
        ({"thinking_token_budget": 0}, "Hm,"),
    ],
)
def test_how_much_the_model_thinks(agent, fields, reasoning):
    message = agent.chat(**fields).choices[0].message
    assert (getattr(message, "reasoning", None), message.content) == (reasoning, ANSWER)


@pytest.mark.parametrize("budget", [None, 1])
def test_a_grammar_starts_after_the_reasoning(agent, budget):
    fields = {"response_format": held_to({"const": 7}), "thinking_token_budget": budget}
    message = agent.chat(**fields).choices[0].message
    assert (message.reasoning, message.content) == ("Hm, a short" if budget else SHORT_THOUGHT, "7")


def test_forced_and_allowed_calls_follow_the_reasoning(agent):
    wipe = {"type": "function", "function": {"name": "wipe"}}
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [wipe]}}
    for choice in wipe, only:
        [made] = agent.chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices
        assert (made.message.reasoning, calls_of(made)) == (THOUGHT, [("wipe", "{}")])


def test_a_message_is_continued(agent):
    started = {"role": "assistant", "content": "It rains"}
    for fields in (
        {"messages": [ASKED, started], "continue_final_message": True},
        {"messages": [ASKED, started | {"prefix": True}]},
    ):
        assert agent.chat(**fields).choices[0].message.content == " in Oslo."
    with pytest.raises(openai.BadRequestError, match="exclude each other"):
        agent.chat(**fields, add_generation_prompt=True)


def test_what_clients_put_in_messages(agent):
    messages = [
        ASKED,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "reasoning": "Hm"},
        {"role": "tool", "content": None, "tool_call_id": "1"},
    ]
    tools = [TOOLS[0] | {"cache_control": {"type": "ephemeral"}}]
    assert (
        agent.chat(messages=messages, tools=tools, stop=[""]).choices[0].message.content == ANSWER
    )
    prompt = agent.prompt(messages=messages, tools=tools, documents=[{"text": "Almanac"}])
    assert "(Hm) No;" in prompt and "Almanac" in prompt and "ephemeral" not in prompt


def test_hints_and_unknown_fields_change_nothing(agent):
    hints = {"verbosity": "low", "store": True, "prompt_cache_retention": "24h", "priority": 0}
    hints |= {"prediction": {"type": "content", "content": "a"}, "service_tier": "flex"}
    for _ in range(2):
        reply = agent.chat(**hints, temprature=0, **{"a secret prompt": 1})
        assert reply.choices[0].message.content == ANSWER
    assert sorted(re.findall("The unknown field (.*)", agent.job.output))[::-1] == [
        "temprature is ignored; did you mean temperature?",
        "* is ignored",
    ]


@pytest.mark.parametrize(
    ("kind", "wanted", "pattern"),
    [
        ("json", {"enum": [1, 2]}, "[12]"),
        ("json", json.dumps({"type": "boolean"}), "true|false"),
        ("regex", "[a-c]{3}", "[a-c]{3}"),
        ("choice", ["yes", "no"], "yes|no"),
        ("grammar", 'root ::= "x" [0-9]', "x[0-9]"),
    ],
)
def test_structured_outputs_by_both_names(server, kind, wanted, pattern):
    chat = server.chat(structured_outputs={kind: wanted}, n=4)
    texts = [choice.message.content for choice in chat.choices]
    texts += [choice.text for choice in server.complete(**{f"guided_{kind}": wanted}, n=4).choices]
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_a_stop_string_ends_a_grammars_output(server):
    [choice] = server.complete(guided_regex="ab,cd", stop=",").choices
    assert (choice.text, choice.stop_reason) == ("ab", ",")


def test_bad_words_are_not_written(server):
    fields = {"guided_regex": "[abc]{40}", "max_tokens": 50, "seed": 0}
    assert re.search("c.*ab", server.complete(**fields).choices[0].text)
    text = server.complete(**fields, bad_words=["ab", "c"]).choices[0].text
    assert re.fullmatch("b*a+", text)


def test_prompt_logprobs_have_vllms_shape(server):
    [choice] = server.complete("abc", prompt_logprobs=1, max_tokens=1).choices
    [echoed] = server.complete("abc", echo=True, logprobs=1, max_tokens=0).choices
    first, _, last = choice.prompt_logprobs
    scored = last[str(server.token("c"))]
    assert (first, scored["decoded_token"], choice.logprobs) == (None, "c", None)
    assert scored["logprob"] == echoed.logprobs.token_logprobs[2]
    reply = server.chat(prompt_logprobs=0, max_tokens=1)
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens


def test_a_long_prompt_has_the_words_that_clients_look_for(agent):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
        agent.chat("a" * 9000)
    assert refusal.value.code == "context_length_exceeded"
