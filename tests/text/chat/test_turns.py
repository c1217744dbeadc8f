"""Conversations on templates that each have the quirks of a published one."""

import json
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoints import CHAT_TEMPLATE, write_tokenizer
from tierline import InputError, SamplingParams
from tierline.config.parsers import ReasoningParser, ToolCallParser
from tierline.text.chat.conversation import Conversation, call_message, joined, tool_of
from tierline.text.chat.detection import call_formats, reasoning_format
from tierline.text.chat.formats import CALL_FORMATS, REASONING_FORMATS
from tierline.text.chat.reader import ReplyFormat, ReplyReader
from tierline.text.chat.turns import Chat
from tierline.text.chat.writer import written
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository


def template(each="", before="{{ tools | tojson }}", after=""):
    head = "{% for m in messages %}{% set last = loop.previtem or {} %}"
    return f"{before}{head}{each}|{{{{ m.role }}}}:{{{{ m.content }}}}{{% endfor %}}{after}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"


def calls(each):
    return f"{{% for c in m.tool_calls %}}{each}{{% endfor %}}"


ITEMS = "{{ c.function.name }}{% for pair in c.function.arguments | items %}{{ pair }}{% endfor %}"
TEMPLATES = {
    "never reads calls": template(after="{# <|tool_call|> #}"),
    "no tools, alternating": template(
        refuse("m.role != ('user', 'assistant')[loop.index0 % 2]"), before=""
    ),
    "one call": template(
        refuse("m.tool_calls | length > 1") + calls(ITEMS), after='{# ipython "parameters" #}'
    ),
    "short ids": template(
        refuse("m.role == 'user' and last.role in ('user', 'tool')")
        + refuse("m.role == 'system' and not loop.first")
        + refuse("m.role == 'assistant' and not (m.content or m.tool_calls)")
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + calls(refuse("c.id | length != 9") + "[TOOL_CALLS][ARGS]" + ITEMS),
        after="{# [THINK] #}",
    ),
    "first call only": template(
        refuse("m.tool_calls and m.content and m.thinking")
        + "{{ m.thinking }}{{ (m.tool_calls or [''])[0] }}",
        before="{% for t in tools or [] %}{{ '<|channel|>' + t.function.description }}{% endfor %}",
    ),
    "arguments as text": template(calls("{{ '<tool_call>' + c.function.arguments }}")),
}
TOOLS = [tool_of("weather", None, None, None)]
ASKED = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Repository(str(tiny)))


def prompt(tokenizer, source, *messages, **fields):
    return Chat(tokenizer, source).prompt(Conversation(messages=messages, **fields))


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_of_an_agents_conversation_is_dropped_or_refused(tokenizer, name):
    both = [
        call_message(f"toolu_{c}", "weather", json.dumps({"city": c})) for c in ("Oslo", "Rome")
    ]
    text = prompt(
        tokenizer,
        TEMPLATES[name],
        {"role": "system", "content": "Rule1"},
        {"role": "developer", "content": "Rule2"},
        {"role": "assistant", "content": "Welcome"},
        ASKED,
        {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": both},
        {"role": "tool", "tool_call_id": "toolu_Rome", "content": "Sun"},
        {"role": "tool", "tool_call_id": "toolu_Oslo", "content": "Rain"},
        {"role": "user", "content": "Thanks"},
        {"role": "system", "content": "Rule3"},
        tools=TOOLS,
        documents=[{"text": "Almanac"}],
    )
    words = [
        "Rule1",
        "Rule2",
        "Almanac",
        "Hi",
        "Wait",
        "Oslo",
        "Rome",
        "Sun",
        "Rain",
        "Thanks",
        "Rule3",
    ]
    assert [word for word in words if text.count(word) != 1 and word not in ("Oslo", "Rome")] == []
    assert "Oslo" in text and "Rome" in text
    if name in ("one call", "first call only"):
        assert text.index("Oslo") < text.index("Rain") < text.rindex("Rome") < text.index("Sun")


def test_a_template_that_never_reads_calls_gets_them_in_the_models_format(tokenizer):
    called = {"role": "assistant", "tool_calls": [call_message("1", "weather", "")]}
    text = prompt(tokenizer, TEMPLATES["never reads calls"], ASKED, called, tools=TOOLS)
    assert text.endswith('|assistant:<|tool_call|>[{"name": "weather", "arguments": {}}]')


@given(st.sampled_from(list(TEMPLATES)), st.integers(0, 3), st.integers(0, 200), st.booleans())
def test_every_reply_is_accepted_when_it_is_sent_back(tokenizer, name, count, cut, forced):
    chat, choice = Chat(tokenizer, TEMPLATES[name]), "required" if forced else "auto"
    asked = Conversation(messages=[ASKED], tools=TOOLS, tool_choice=choice)
    turn = chat.turn(asked, SamplingParams())
    own = [{"id": "a", "name": "weather", "arguments": {"city": "Oslo"}}] * count
    thinking = turn.reply.reasoning
    text = f"{thinking.opening}Hm{thinking.closing}" if thinking else ""
    text += written(own, turn.reply.calls[0]) + "Done"
    reply = joined(turn.reader().read(text[:cut], last=True))
    made = [call_message(f"call_{c.id}", c.name, c.arguments) for c in reply.calls]
    said = {"content": reply.content, "reasoning_content": reply.reasoning, "tool_calls": made}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": None} for call in made]
    messages = ASKED, {"role": "assistant", **said}, *results, {"role": "user", "content": "More"}
    assert "More" in prompt(tokenizer, TEMPLATES[name], *messages, tools=TOOLS)


def test_a_template_without_tools_keeps_the_released_prompt(tokenizer):
    called = {"role": "assistant", "tool_calls": [call_message("1", "weather", "{}")]}
    result = {"role": "tool", "content": "Rain"}
    assert prompt(tokenizer, CHAT_TEMPLATE, ASKED, called, result, result, tools=TOOLS) == (
        '<s>system: These functions are available, one on each line:\n{"name": "weather"}\nTo call'
        ' one, write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>, with the'
        " arguments as a JSON object. Its result comes back between <tool_response> tags.\n<s>user:"
        ' Hi\n<s>assistant: <tool_call>{"name": "weather", "arguments": {}}</tool_call>\n'
        + "<s>user: <tool_response>Rain</tool_response>\n" * 2
        + "assistant:"
    )


def test_earlier_reasoning_goes_where_the_template_wants_it(tokenizer):
    said = {"role": "assistant", "content": "Yes", "reasoning": "Hm"}
    assert "Hm|assistant:Yes" in prompt(tokenizer, template("{{ m.reasoning_content }}"), said)
    assert "[THINK]Hm[/THINK]Yes" in prompt(tokenizer, TEMPLATES["short ids"], ASKED, said)


SWITCHES = template(after="|{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}")


@pytest.mark.parametrize(
    ("sign", "fields", "values"),
    [
        ("", {}, "False False "),
        ("", {"effort": "max"}, "True True max"),
        ("<|channel|>", {"effort": "max"}, "True True high"),
        ("<|channel|>", {"effort": "none"}, "False False low"),
        ("", {"thinking": True}, "True True "),
        ("", {"thinks_unasked": False, "effort": "low"}, "True True low"),
        ("", {"thinking": False, "template_values": {"thinking": True}}, "True True "),
    ],
)
def test_a_request_beats_the_servers_template_values(tokenizer, sign, fields, values):
    chat = Chat(tokenizer, sign + SWITCHES, default_values={"enable_thinking": False})
    assert chat.prompt(Conversation(messages=[ASKED], **fields)).endswith(f"|{values}")


@pytest.mark.parametrize(
    ("end", "prefill", "is_open", "budget"),
    [
        ("{# <think> #}", None, False, 0),
        ("<think>\n\n", None, True, 0),
        ("<think></think>", None, False, None),
        ("<think>", "<think>Well, ", True, 0),
        ("<think>", "Well, ", False, None),
    ],
)
def test_the_end_of_the_prompt_says_where_a_reply_starts(tokenizer, end, prefill, is_open, budget):
    messages = [ASKED, *([{"role": "assistant", "content": prefill}] if prefill else [])]
    asked = Conversation(messages=messages, continue_final_message=bool(prefill), effort="none")
    turn = Chat(tokenizer, template(after=end)).turn(asked, SamplingParams())
    assert (turn.reply.starts_in_reasoning, turn.params.thinking_token_budget) == (is_open, budget)
    assert turn.prompt.endswith(prefill or "")


@pytest.mark.parametrize(
    ("source", "name", "variant"),
    [
        ("<tool_call>{{ call }}", "hermes", 0),
        ("<tool_call>\n<function=", "qwen3_coder", 0),
        ("<tool_call><arg_key>{{ k }}</arg_key>\n<arg_value>", "glm45", 0),
        ("<tool_call><arg_key>{{ k }}</arg_key><arg_value>", "glm47", 0),
        ("[TOOL_CALLS][CALL_ID][ARGS]", "mistral", 0),
        ("[TOOL_CALLS][ARGS]", "mistral", 1),
        ("[TOOL_CALLS]", "mistral", 2),
        ("<|tool_call>call:", "gemma4", 0),
        ("<|tool_call|>", "granite", 0),
        ("List of tools: [", "lfm2", 0),
        ("<function_calls>", "olmo3", 0),
        ('"parameters": \nipython', "llama3_json", 0),
        ("<|channel|>commentary", "openai", 0),
        (CALL_FORMATS["deepseek_v3"][0].before, "deepseek_v31", 0),
        ("```json\n" + CALL_FORMATS["deepseek_v3"][0].before, "deepseek_v3", 0),
    ],
)
def test_a_format_is_found_by_its_signs_or_by_its_name(source, name, variant):
    expected = CALL_FORMATS[name][variant]
    assert call_formats("auto", source, None)[0] == call_formats(name, source, None)[0] == expected


def test_the_settings_name_every_format():
    found = {call_formats(name, "", None) for name in get_args(ToolCallParser)}
    assert found == {(), *CALL_FORMATS.values()}
    found = {reasoning_format(name, "", None) for name in get_args(ReasoningParser)}
    assert found == {None, *(forms[0] for forms in REASONING_FORMATS.values())}


def test_a_response_template_beats_the_chat_template(tmp_path):
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {"open": ["<do>", "<run>"], "close": "</do>", "content": "json"},
    }
    path = write_tokenizer(tmp_path) / "tokenizer_config.json"
    config = {"chat_template": template(after="{# <tool_call> <think> #}")}
    path.write_text(json.dumps(config | {"response_template": {"fields": fields}}))
    chat = Chat(Tokenizer(Repository(str(tmp_path))), None)
    turn = chat.turn(Conversation(messages=[ASKED], tools=TOOLS), SamplingParams())
    reply = joined(turn.reader().read('<hm>A</hm>B<do>{"name": "weather"}</do>', last=True))
    assert (reply.reasoning, reply.content, reply.calls[0].name) == ("A", "B", "weather")


def test_a_response_templates_patterns_show_a_known_format():
    field = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "content": "json"}
    forms = call_formats("auto", "", {"fields": {"tool_calls": field}})
    assert forms == CALL_FORMATS["gemma4"]
    field = {"open": "<calls>", "close": "</calls>", "content": "python-call-list"}
    forms = call_formats("auto", "", {"fields": {"tool_calls": field}})
    reader = ReplyReader(ReplyFormat(calls=forms, functions={"f": {}}))
    assert joined(reader.read("<calls>[f(a=1)]</calls>", True)).calls[0].arguments == '{"a": 1}'


def test_a_slow_template_is_given_up(tokenizer, monkeypatch):
    monkeypatch.setattr("tierline.text.chat.template._MOST_SECONDS", 0.01)
    with pytest.raises(InputError, match="took over"):
        prompt(tokenizer, template("{% for _ in messages %}.{% endfor %}"), *[ASKED] * 9999)


def test_a_choice_needs_its_tool(tokenizer):
    asked = Conversation(messages=[ASKED], tools=TOOLS).calling("other")
    with pytest.raises(InputError, match="tools lacks"):
        Chat(tokenizer, None).turn(asked, SamplingParams())
