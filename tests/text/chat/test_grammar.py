"""Grammars, followed over a vocabulary of bytes and markers."""

import json
import random

import jsonschema
import pytest
import tokenizers

from tests.checkpoints import END, write_tokenizer
from tests.text.chat.replies import WRITTEN, decoded, read, reply_format
from tests.text.grammar.following import Follower
from tierline import InputError, StructuredOutputsParams
from tierline.text.chat.formats import CALL_FORMATS, REASONING_FORMATS, parts_of
from tierline.text.chat.grammar import reply_grammar
from tierline.text.chat.writer import written
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository

PLAN = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "unit": {"enum": ["C", "1"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "zip": {"type": ["string", "null"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "metric": {"type": "boolean"},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
FUNCTIONS = {"plan": PLAN, "plan_none": {}}
GOOD, BAD = {"note": "a <b> c", "unit": "1", "days": [2]}, {"unit": "F", "days": [2]}
SEVEN = StructuredOutputsParams(json={"const": 7})
FORMS = [form for table in (CALL_FORMATS, REASONING_FORMATS) for v in table.values() for form in v]
PARTS = {part for form in FORMS for text in form.literals() for part in parts_of(text)}
MARKERS = sorted(part for part in PARTS if len(part) > 2 and part[0] + part[-1] in ("<>", "[]"))


class Grammars:
    def __init__(self, folder, special):
        made = tokenizers.Tokenizer.from_file(str(write_tokenizer(folder) / "tokenizer.json"))
        (made.add_special_tokens if special else made.add_tokens)(MARKERS)
        made.save(str(folder / "tokenizer.json"))
        self._tokenizer = Tokenizer(Repository(str(folder)))
        self._special = {marker: made.token_to_id(marker) for marker in MARKERS if special}
        self._follower = Follower(self._tokenizer, made.get_vocab_size(), END)

    def compile(self, form, answer=None, strict=FUNCTIONS):
        self._follower.compile(reply_grammar(form, strict, answer, True, self._special))

    def accepts(self, text):
        return self._follower.accepts(self._tokenizer.encode(text, False))

    def samples(self, count):
        """They lean to markers and quotes, so that strings end."""
        generator, tokens = random.Random(0), self._follower.table.tokens

        def choose(allowed):
            weights = [
                4 if t > 255 else 0.01 + tokens[t].isascii() + 20 * (tokens[t] == b'"')
                for t in allowed
            ]
            return generator.choices(allowed, weights)[0]

        return list(filter(None, (self._follower.write(choose, 600) for _ in range(count))))


@pytest.fixture(scope="module", params=[False, True], ids=["text markers", "special markers"])
def grammars(request, tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("markers"), request.param)


def call(form, *each):
    return written([{"id": "a1b2c3d4e", "name": "plan", "arguments": one} for one in each], form)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_forced_call_is_the_models_own_and_reads_back_within_its_schema(grammars, name):
    form = reply_format((WRITTEN[name],), functions=FUNCTIONS, forced=True)
    grammars.compile(form)
    assert grammars.accepts(call(form.calls[0], GOOD))
    assert grammars.accepts(call(form.calls[0], GOOD, GOOD)) == form.calls[0].several
    assert not any(map(grammars.accepts, [call(form.calls[0], BAD), "Hello", ""]))
    samples = grammars.samples(8)
    assert len(samples) > 2
    for text in samples:
        content, _, calls = read(form, text)
        assert calls and not content, text
        for function, arguments in decoded(calls):
            jsonschema.validate(arguments, PLAN if function == "plan" else {"const": {}})


@pytest.mark.parametrize("name", WRITTEN)
def test_a_strict_call_is_held_to_its_schema_only_after_the_reasoning(grammars, name):
    reasoning = "openai_gptoss" if name.startswith("openai") else "qwen3"
    form = reply_format((WRITTEN[name],), reasoning, functions=FUNCTIONS)
    [own], thinking = form.calls, form.reasoning
    grammars.compile(form)
    assert grammars.accepts(f"{thinking.answer}Hello") and grammars.accepts(call(own, GOOD))
    thought = f"{thinking.opening}Hm{thinking.closing}{thinking.after or chr(10) * 2}"
    assert grammars.accepts(thought + call(own, GOOD))
    assert not grammars.accepts(thought + call(own, BAD)) and not grammars.accepts(call(own, BAD))
    grammars.compile(form, strict=["plan_none"])
    assert grammars.accepts(call(own, {"any": "thing", "more": "yet"}))


def test_a_bad_call_may_be_considered(tmp_path):
    grammars, form = Grammars(tmp_path, False), reply_format("hermes", "qwen3", functions=FUNCTIONS)
    grammars.compile(form)
    assert grammars.accepts(f"<think>{call(form.calls[0], BAD)}</think>No.")


@pytest.mark.parametrize("name", REASONING_FORMATS)
@pytest.mark.parametrize("is_open", [False, True])
def test_an_answer_follows_free_reasoning(grammars, name, is_open):
    form = reply_format((), name, starts_in_reasoning=is_open)
    grammars.compile(form, SEVEN)
    own = form.reasoning
    text = f"{'' if is_open else own.opening}8?\n{own.closing}{own.after}{own.answer}7"
    assert grammars.accepts(text) and read(form, text) == ("7", "8?", [])
    assert not grammars.accepts(f"{text[:-1]}8")
    assert grammars.accepts(f"{own.answer}7") != is_open


@pytest.mark.parametrize(
    ("wanted", "good", "bad"),
    [
        ({"regex": r"a/\d+\n?"}, "a/12\n", "a/"),
        ({"regex": 'a\n"b'}, 'a\n"b', "ab"),
        ({"choice": ["yes", 'y"\x7fé', ""]}, 'y"\x7fé', "y"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, "((x))", "((x)"),
        ({"grammar": 'start: "(" start ")" | /x+/'}, "(xx)", "()"),
        ({"json": json.dumps({"type": "boolean"})}, "true", "1"),
        ({"json_object": True}, '{"a": 1}', "[]"),
    ],
)
def test_each_kind_of_answer(grammars, wanted, good, bad):
    grammars.compile(reply_format((), "qwen3"), StructuredOutputsParams(**wanted))
    assert grammars.accepts(good) and grammars.accepts(f"<think>a</think>{good}")
    assert not grammars.accepts(bad)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"minProperties": 1}, "minProperties"), ({"properties": {"a b": {}}}, "named 'a b'")],
)
def test_what_a_format_cannot_hold_is_refused(grammars, parameters, cause):
    with pytest.raises(InputError, match=cause):
        grammars.compile(reply_format("lfm2", functions={"plan": parameters}))
