"""Schemas in the forms that pydantic and zod write them."""

import enum
import functools
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.checkpoints import END, TINY
from tests.text.grammar.following import Follower, for_answer
from tierline.errors import InputError
from tierline.text.grammar import matcher
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["long"] = "long"


class Sphynx(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["none"] = "none"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog", "pup"] = "dog"
    chases: "Pet | None" = None


AnyCat = Annotated[Cat | Sphynx, pydantic.Field(discriminator="coat")]
Pet = Annotated[AnyCat | Dog, pydantic.Field(discriminator="kind")]
Dog.model_rebuild()


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def record(**names):
    values = {"type": "boolean"}
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def optional(never, **definitions):
    item = {"anyOf": [{"not": never}, {"type": "boolean"}]}
    return {"type": "array", "items": item, "definitions": definitions}


def text(pattern):
    return {"type": "string", "pattern": pattern}


ANY = {"type": ["string", "number", "integer", "boolean", "array", "null"]}
ID = str(uuid.UUID(int=7))
CAT = {"kind": "cat", "coat": "none"}
# A schema, a value that must be possible, and one that must not.
CASES = {
    "path": (of(pathlib.Path), "/a b", 1),
    "unknown format with a pattern": (text("^c[0-9]$") | {"format": "cuid"}, "c1", "c"),
    "known format": (of(uuid.UUID), ID, "a"),
    "any names": (record(type="string"), {"a": True}, {"a": 1}),
    "listed names": (of(dict[Literal["a", "b"], bool]), {"b": True}, {"c": True}),
    "names by reference": (of(dict[Colour, bool]), {"red": True}, {"green": True}),
    "required names": (record(enum=["a", "b"]) | {"required": ["b"]}, {"b": True}, {"a": True}),
    "names of a pattern": (record(type="string", pattern="^a+$"), {"aa": True}, {"b": True}),
    "names of a length": (record(minLength=1, maxLength=2), {"é": True}, {"abc": True}),
    "names that are ids": (of(dict[uuid.UUID, bool]), {ID: True}, {"a": True}),
    "not anything": (optional({}), [True], [None]),
    "not any type": (optional({"$ref": "#/definitions/any"}, any=ANY), [True], [None]),
    "a property that is never": (
        {"type": "object", "properties": {"a": {"not": {}}}},
        {},
        {"a": 1},
    ),
    "tags with defaults": (of(AnyCat), {"coat": "none"}, {}),
    "nested and recursive unions": (of(Pet), {"kind": "pup", "chases": CAT}, {"kind": "cat"}),
    "a decimal": (text(r"^(?!^[-+.]*$)[+-]?\d*\.?\d{0,3}$"), "-.5", "-."),
    "an email": (text(r"^(?!\.)(?!.*\.\.)[a.]{1,6}@b$"), "a.a@b", "a..a@b"),
    "keywords as names": (
        {"type": "object", "properties": {"format": {"const": {"format": "x"}}, "not": {}}},
        {"format": {"format": "x"}, "not": 1},
        {"format": {}},
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Repository(str(tiny)))


@pytest.fixture
def follower(tokenizer):
    return Follower(tokenizer, TINY["vocab_size"], END)


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_a_generated_schema_is_enforced(follower, tokenizer, schema, good, bad):
    follower.compile(for_answer(schema))
    for value, is_possible in (good, True), (bad, False):
        tokens = tokenizer.encode(json.dumps(value, ensure_ascii=False))
        assert follower.accepts(tokens) == is_possible
    samples = follower.samples(10)
    assert samples
    for sample in samples:
        jsonschema.validate(json.loads(sample), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "no value fits the schema"),
        (text("^[ab]*a[ab]{400}c$") | {"maxLength": 300}, "pattern .* too complex"),
        (text("^a$") | {"allOf": [{"pattern": "^b$"}]}, "no string fits|no value fits"),
        (text(r"a\bb"), "elsewhere than at its ends"),
        (text("^(?=a)b"), "looks ahead"),
        (text("a" * 500 + "["), "unclosed character class"),
        (of(set[int]), 'keyword "uniqueItems" is not supported'),
        (record(pattern="^a", minLength=2), 'keyword "propertyNames"'),
        ({"not": {"type": "null"}}, 'keyword "not"'),
        ({"oneOf": [of(Cat), of(Cat)]}, "may overlap"),
        # {} fits both, which requiring the inner union's tag would hide.
        (
            {"oneOf": [{"type": "object", "additionalProperties": False}, {"oneOf": [of(Cat)]}]},
            "may overlap",
        ),
    ],
)
def test_a_refusal_speaks_of_the_schema(follower, schema, cause):
    with pytest.raises(InputError, match=cause):
        follower.compile(for_answer(schema))


def test_a_pattern_that_uses_up_the_compilers_budget(follower, monkeypatch):
    """The real budget lasts for seconds."""
    limits = functools.partial(matcher.LLParserLimits, initial_lexer_fuel=100)
    monkeypatch.setattr(matcher, "LLParserLimits", limits)
    with pytest.raises(InputError, match=r"^a pattern or a length limit is too complex$"):
        follower.compile(for_answer(text("a?b" * 100)))
