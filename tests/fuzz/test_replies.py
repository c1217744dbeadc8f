"""The reader of replies, on texts that are made of each format's own pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.caps import capped
from tests.text.chat.replies import read, reply_format
from tierline.text.chat.formats import CALL_FORMATS, REASONING_FORMATS, parts_of
from tierline.text.chat.writer import written

CALLS = [{"id": "a", "name": "weather", "arguments": {"city": 'a"<', "more": {"b": [1]}}}]


@st.composite
def replies(draw):
    form = reply_format(
        draw(st.sampled_from(list(CALL_FORMATS))),
        draw(st.sampled_from([None, *REASONING_FORMATS])),
        single=draw(st.booleans()),
        forced=draw(st.booleans()),
    )
    forms = filter(None, (form.reasoning, *form.calls))
    parts = [part for one in forms for text in one.literals() for part in parts_of(text)]
    whole = st.sampled_from([written(CALLS, one) for one in form.calls])
    cut = st.builds(lambda text, end: text[:end], whole, st.integers(0, 120))
    pieces = whole | cut | st.sampled_from([*parts, *"{}[]\"' \n\\<é"]) | st.text(max_size=3)
    return form, "".join(draw(st.lists(pieces, max_size=12)))


@given(replies(), st.lists(st.integers(0, 400), max_size=60))
def test_any_split_reads_like_the_whole_and_no_text_is_lost(reply, cuts):
    form, text = reply
    with capped():
        content, _, calls = whole = read(form, text)
        assert read(form, text, cuts) == read(form, text, range(len(text))) == whole
    if not form.forced:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
        assert calls or form.reasoning or content == text


HEAD = '<tool_call>{"name": "weather", "arguments": '
XML = "<tool_call><function=weather>"


@pytest.mark.parametrize("size", [8, 1 << 30], ids=["in pieces", "at once"])
@pytest.mark.parametrize(
    ("calls", "start", "repeated"),
    [
        ("hermes", HEAD + '{"a": "', "word"),
        ("hermes", "<tool_call>[", '"a",'),
        ("hermes", '<tool_call>"', '</tool_call><tool_call>\\"'),
        ("hermes", HEAD, "["),
        ("hermes", "", HEAD),
        ("hermes", "a", " "),
        ("hermes", "", "<"),
        ("mistral", "", "[TOOL_CALLS]weather[ARGS]{"),
        ("openai", "", " to=functions.weather"),
        ("qwen3_coder", XML, '<parameter=more>["</parameter>'),
        ("qwen3_coder", XML, "<parameter=city>a long value</parameter>"),
        ("qwen3_coder", "", f"{XML}<parameter=city>"),
        ("lfm2", "", "<|tool_call_start|>[weather(city='"),
    ],
)
def test_a_long_reply_is_read_within_the_caps(calls, start, repeated, size):
    """Reading the text so far again for each piece would take minutes."""
    text = start + repeated * (100_000 // len(repeated))
    with capped(seconds=10):
        assert read(reply_format(calls), text, range(size, len(text), size)) == (text, "", [])
