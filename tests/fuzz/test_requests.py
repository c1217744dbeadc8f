"""Request bodies with generated schemas, from their bytes to what their grammars allow."""

import asyncio
import contextlib
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoints import END, TINY
from tests.fuzz.caps import capped
from tests.text.grammar.following import Follower, for_answer
from tierline import LLM, InputError
from tierline.probe import runtime_of
from tierline.server.endpoints import ENDPOINTS
from tierline.server.errors import ApiError
from tierline.server.options import ServerOptions
from tierline.server.service import Caller, Service
from tierline.text.grammar.compiler import masks_of
from tierline.text.grammar.json_schema import enforceable

NAMES = st.sampled_from(["a", "b", "kind", "format", "not"])
SCALARS = st.sampled_from([None, True, False, 0, 1, -1, 0.5, "", "a", "b"])
COUNTS = st.integers(0, 3)
TYPES = st.sampled_from(["null", "boolean", "integer", "string", "array", "object"])
PATTERNS = st.sampled_from(["^a+$", "^[ab]{2}$", r"^(?!\.)[a.]$", r"^(?!.*\.\.)[a.]{1,4}$"])
REFERENCES = st.sampled_from(["#/$defs/a", "#/$defs/b"]).map(lambda path: {"$ref": path})


def some(always=None, **optional):
    return st.fixed_dictionaries(always or {}, optional=optional)


STRINGS = some(pattern=PATTERNS, minLength=COUNTS, maxLength=COUNTS, format=st.just("path"))
LISTED = some({"const": SCALARS}) | some({"enum": st.lists(SCALARS, min_size=1, max_size=3)})
LEAVES = st.one_of(
    some({"type": TYPES}),
    STRINGS.map(lambda own: {"type": "string", **own}),
    some({"type": st.just("integer")}, minimum=COUNTS, exclusiveMaximum=COUNTS),
    LISTED,
    st.just({"not": {}}),
)


def around(inner):
    properties = st.dictionaries(NAMES, inner, max_size=3)
    is_object = {"type": st.just("object")}
    objects = some(
        is_object,
        properties=properties,
        required=st.lists(NAMES, max_size=2, unique=True),
        additionalProperties=inner | st.just(False),
        propertyNames=STRINGS | LISTED | st.just({"type": "string"}),
    )
    tagged = some(is_object | {"properties": some({"kind": LISTED}, a=inner)})
    several = st.lists(inner | tagged, min_size=1, max_size=3)
    return st.one_of(
        objects,
        some({"type": st.just("array"), "items": inner}, minItems=COUNTS, maxItems=COUNTS),
        some({"oneOf": st.lists(tagged | REFERENCES, min_size=2, max_size=3)}),
        *(some({key: several}) for key in ("anyOf", "oneOf", "allOf")),
    )


INNER = st.recursive(LEAVES | REFERENCES, around, max_leaves=5)
# A reference that leads only to itself would send the validator round for ever.
DEFINED = INNER.map(lambda own: {"type": "object", "properties": {"kind": own}})
SCHEMAS = st.builds(lambda own, a, b: own | {"$defs": {"a": a, "b": b}}, INNER, DEFINED, DEFINED)

KEYWORDS = st.sampled_from(
    [
        "type",
        "$ref",
        "$defs",
        "$id",
        "properties",
        "propertyNames",
        "additionalProperties",
        "patternProperties",
        "required",
        "items",
        "oneOf",
        "anyOf",
        "allOf",
        "not",
        "const",
        "enum",
        "format",
        "pattern",
        "minimum",
        "minLength",
        "maxItems",
    ]
)
JUNK = st.recursive(
    SCALARS | TYPES | PATTERNS | REFERENCES | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS | NAMES, inner, max_size=4)
    ),
    max_leaves=12,
)
JUNK_SCHEMAS = st.dictionaries(KEYWORDS, JUNK | INNER, max_size=4)


@st.composite
def bodies(draw):
    schema, arguments = draw(SCHEMAS | JUNK_SCHEMAS), draw(JUNK.map(json.dumps) | st.text())
    function = {"name": "f", "strict": draw(st.booleans())}
    held = {"type": "json_schema", "schema": schema}
    asked, call = {"role": "user", "content": "a"}, {"name": "f", "arguments": arguments}
    chat = {"messages": [asked, {"role": "assistant", "tool_calls": [{"function": call}]}]}
    chat["tools"] = [{"type": "function", "function": function | {"parameters": schema}}]
    answer = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    response = {"input": [asked, {"type": "function_call", "call_id": "1", **call}]}
    response["tools"] = [{"type": "function", **function, "parameters": schema}]
    message = {"messages": [asked], "max_tokens": 1, "tools": [function | {"input_schema": schema}]}
    path, body = draw(
        st.sampled_from(
            [
                ("completions", {"prompt": "aé", "echo": True, "logprobs": 1, **answer}),
                ("chat/completions", chat | answer),
                ("chat/completions", chat | {"tool_choice": "required"}),
                ("responses", response | {"text": {"format": held}}),
                ("messages", message | {"tool_choice": {"type": "any"}}),
            ]
        )
    )
    endpoint = ENDPOINTS[f"/v1/{path}"]
    fields = st.sampled_from(endpoint.kind.__struct_fields__)
    body = body | draw(st.dictionaries(fields, JUNK, max_size=1))
    data = json.dumps(body).encode()
    if draw(st.integers(0, 4)) == 4:
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)) + data[at + draw(COUNTS) :]
    return endpoint, data


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, load_format="dummy", num_threads=1) as own:
        yield own


@pytest.fixture(scope="module", params=["auto", "qwen3_coder"])
def caller(request, tiny):
    async def service_of(llm):
        return Service(runtime_of(llm), ServerOptions(("tiny",)))

    with LLM(tiny, load_format="dummy", num_threads=1, tool_call_parser=request.param) as llm:
        service = asyncio.run(service_of(llm))
        with contextlib.closing(service.compiler):
            yield Caller(service, 0)


@pytest.fixture(scope="module")
def follower(llm):
    return Follower(llm.get_tokenizer(), TINY["vocab_size"], END)


@given(bodies())
def test_a_body_becomes_a_prepared_request_or_a_clear_refusal(caller, body):
    endpoint, data = body
    try:
        with capped():
            request = caller.service.parser.parse(data, endpoint.kind)
            prepared = endpoint.translate(caller, request).prepared
        assert prepared.prompts[0]
        if prepared.grammar:
            with contextlib.closing(prepared.grammar):
                assert any(masks_of(prepared.grammar.compile())[0])
    except (ApiError, InputError) as refusal:
        assert ApiError.of(refusal).status in (400, 404)
        # None of these is large, so one that ends its worker has met a fault of ours.
        assert "of stack" not in str(refusal)


@given(JUNK_SCHEMAS)
def test_rewriting_takes_any_json(schema):
    with capped(), contextlib.suppress(InputError):
        assert json.loads(json.dumps(enforceable(schema))).keys() >= schema.keys() & {"type"}


@given(SCHEMAS)
def test_whatever_a_grammar_allows_fits_its_schema(follower, schema):
    with capped(seconds=10), contextlib.suppress(InputError):
        follower.compile(for_answer(schema))
        for sample in follower.samples(2):
            jsonschema.Draft202012Validator(schema).validate(json.loads(sample))
