import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.chat.replies import WRITTEN, decoded, read, reply_format
from tierline.text.chat.conversation import CallPiece, Reasoning, Text
from tierline.text.chat.reader import ReplyReader
from tierline.text.chat.writer import written

OSLO = '{"city": "Oslo", "days": 3}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
NOW = '{"name": "now", "arguments": {}}'
BOTH = [("weather", {"city": "Oslo", "days": 3}), ("now", {})]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


# As the models write them. None of these comes from the formats that read them.
REPLIES = [
    ("hermes", "qwen3", f"<think>\nHm.\n</think>\n\nYes.\n<tool_call>\n{CALL}\n</tool_call>\n"
     f"<tool_call>\n{NOW}\n</tool_call>", "Yes.", BOTH),
    ("qwen3_coder", "qwen3", "<think>Hm.</think>Yes.\n\n<tool_call>\n<function=weather>\n"
     "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n"
     "</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>", "Yes.", BOTH),
    ("glm45", "qwen3", "\n<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n"
     "<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"
     "<tool_call>now</tool_call>", "", BOTH),
    ("gemma4", "gemma4", '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo'
     '<|"|>,days:3}<tool_call|><|tool_call>call:now{}<tool_call|>', "", BOTH),
    ("openai", "openai_gptoss", f"{ANALYSIS}<|channel|>final<|message|>Yes.", "Yes.", []),
    ("openai", "openai_gptoss", f"{ANALYSIS}<|channel|>commentary to=functions.weather "
     f"<|constrain|>json<|message|>{OSLO}", "", BOTH[:1]),
    ("openai", "openai_gptoss", f"{ANALYSIS}<|channel|>commentary<|message|>Yes.<|end|><|start|>"
     f"assistant to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
     "Yes.", BOTH[:1]),
    ("mistral", "mistral", f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now"
     "[CALL_ID]a1b2c3d4e[ARGS]{}", "", BOTH),
    ("mistral", None, f"[TOOL_CALLS] [{CALL}, {NOW}] Done.", "Done.", BOTH),
    ("llama3_json", None, f'{{"name": "weather", "parameters": {OSLO}}}', "", BOTH[:1]),
    ("llama3_json", None, f"<|python_tag|>{CALL}; {NOW}", "", BOTH),
    ("pythonic", None, "[weather(city='Oslo', days=3), now()]", "", BOTH),
    ("lfm2", None, '<|tool_call_start|>[weather(city="Oslo", days=3,), now()]<|tool_call_end|>Yes.',
     "Yes.", BOTH),
    ("olmo3", None, '<function_calls>weather(city="Oslo", days=3)\nnow()</function_calls>',
     "", BOTH),
    ("granite", None, f"<|tool_call|>[{CALL},\n{NOW}]", "", BOTH),
    ("granite", "granite", "<think>Hm.</think><response>Yes.</response>", "Yes.", []),
    ("nemotron_json", None, f"<TOOLCALL>[{CALL}, {NOW}]</TOOLCALL>", "", BOTH),
    ("phi4_mini_json", None, f"functools[{CALL}, {NOW}]", "", BOTH),
    ("deepseek_v31", None, deepseek(f"Yes.<|tool_calls_begin|><|tool_call_begin|>weather"
     f"<|tool_sep|>{OSLO}<|tool_call_end|><|tool_calls_end|>"), "Yes.", BOTH[:1]),
    ("deepseek_v3", None, deepseek("<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>"
     f"weather\n```json\n{OSLO}\n```<|tool_call_end|><|tool_calls_end|>"), "", BOTH[:1]),
]  # fmt: skip


def read_in_all_ways(form, text):
    whole = read(form, text)
    assert read(form, text, range(len(text) + 1)) == whole
    assert all(read(form, text, [cut]) == whole for cut in range(len(text)))
    return whole


@pytest.mark.parametrize(("calls", "reasoning", "text", "content", "called"), REPLIES)
def test_each_family(calls, reasoning, text, content, called):
    said, thought, found = read_in_all_ways(reply_format(calls, reasoning), text)
    assert (said, thought, decoded(found)) == (content, "Hm." if reasoning else "", called)


def test_a_call_that_is_only_considered_is_no_call():
    thought = f"I could <tool_call>{NOW}</tool_call>, but no."
    text = f"{thought}</think><tool_call>{CALL}</tool_call>"
    expected = "", thought, [("weather", OSLO)]
    assert read_in_all_ways(reply_format(reasoning="qwen3"), f"<think>{text}") == expected
    assert read(reply_format(reasoning="qwen3", starts_in_reasoning=True), text) == expected


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ("hermes", '<tool_call>{"name": "other"}</tool_call> a <tool'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", " 1 < 2 \n"),
        ("hermes", "Models write <think> and <response> tags."),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"),
        ("llama3_json", '{"city": "Oslo"}'),
        ("llama3_json", '{"name": "now", "age": 3}'),
        ("llama3_json", f"A call looks like {CALL}"),
        ("pythonic", "[1, 2] and [now()]"),
        ("pythonic", "[weather(city=__import__('os'))]"),
        ("pythonic", r"[weather(city='\ud800')]"),
        ("pythonic", f"[weather(more={'[' * 40}{']' * 40})]"),
    ],
)
def test_what_is_no_call_stays_text(calls, text):
    assert read_in_all_ways(reply_format(calls, "granite"), text) == (text, "", [])


def test_json_is_read_leniently():
    quoted = json.dumps({"arguments": json.dumps({"city": '"</tool_call>'}), "name": "weather"})
    text = f'<tool_call>"</tool_call>\n<tool_call>{quoted}</tool_call><tool_call>{{"name": "now"}}'
    content, _, calls = read_in_all_ways(reply_format(), text)
    assert content == '<tool_call>"</tool_call>'
    assert decoded(calls) == [("weather", {"city": '"</tool_call>'}), ("now", {})]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("city", "1", "1"),
        ("city", "null", "null"),
        ("city", '"a"', '"a"'),
        ("city", "  a\n</tool_call>\n", "  a\n</tool_call>\n"),
        ("zip", "0150", "0150"),
        ("zip", "None", None),
        ("days", "1", 1),
        ("days", "many", "many"),
        ("metric", "True", True),
        ("more", '{"a": "</parameter>"}', {"a": "</parameter>"}),
        ("unlisted", "[1]", [1]),
    ],
)
def test_the_schema_tells_what_a_bare_value_is(key, text, value):
    call = f"<tool_call><function=weather><parameter={key}>\n{text}\n</parameter></function>"
    assert decoded(read_in_all_ways(reply_format("qwen3_coder"), call)[2]) == [
        ("weather", {key: value})
    ]


def test_python_and_gemma_values():
    expected = [("weather", {"city": "a'\"\n\xe9\\d", "more": {"a": [1.5, None, [True]]}})]
    python = r"""[weather(city='a\'"\n\xe9\d', more={'a': [1.5, None, (True,)]})]"""
    assert decoded(read_in_all_ways(reply_format("pythonic"), python)[2]) == expected
    gemma = '<|tool_call>call:weather{city:<|"|>a\'"\né\\d<|"|>,more:{a:[1.5,null,[true]]}}'
    assert decoded(read_in_all_ways(reply_format("gemma4"), gemma)[2]) == expected


def test_events_come_as_soon_as_they_are_certain():
    reader = ReplyReader(reply_format(reasoning="qwen3"))
    pieces = "<thi", "nk>\nA ", "b</", "think>\nC <", "3 <tool_call>", NOW, "</tool_call>"
    assert [reader.read(piece, False) for piece in pieces] == [
        [],
        [Reasoning("A")],
        [Reasoning(" b")],
        [Text("C")],
        [Text(" <"), Text("3")],
        [],
        [CallPiece("now", "{}")],
    ]


def test_forced_arguments_stream_and_may_be_cut_short():
    reader = ReplyReader(reply_format(forced=True))
    pieces = '<tool_call>\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "O'
    assert [reader.read(piece, piece is pieces[-1]) for piece in pieces] == [
        [],
        [CallPiece("weather", '{"ci')],
        [CallPiece(None, 'ty": "O')],
    ]


def test_a_single_call_ends_the_reply_even_within_a_list():
    reader = ReplyReader(reply_format("granite", single=True))
    assert [reader.ends_with(piece) for piece in ("<|tool_call|>[", CALL)] == [False, True]
    text = f"<|tool_call|>[{CALL}, {NOW}] More."
    assert read(reply_format("granite", single=True), text) == ("", "", [("weather", OSLO)])


WORDS = st.text("ab <>\"'\\\n{}[](),=:é1", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "city": WORDS,
        "zip": st.none() | WORDS,
        "days": st.integers(-99, 99),
        "metric": st.booleans(),
        "more": st.dictionaries(WORDS, VALUES, max_size=2),
    },
)


@settings(max_examples=300)
@given(
    st.sampled_from(list(WRITTEN.values())),
    st.lists(ARGUMENTS, min_size=1, max_size=3),
    st.lists(st.integers(0, 300), max_size=20),
    st.booleans(),
)
def test_what_is_written_reads_back(form, each, cuts, forced):
    text = written([{"id": "a1", "name": "weather", "arguments": one} for one in each], form)
    content, _, calls = read(reply_format((form,), forced=forced), text, cuts)
    assert (content, decoded(calls)) == ("", [("weather", one) for one in each])
