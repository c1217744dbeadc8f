"""Conversations and structured output in the Python API."""

import json
import re

import psutil
import pydantic
import pytest

from tests.checkpoints import write_config, write_tokenizer
from tests.scripted import ANSWER, SHORT_THOUGHT, THOUGHT, TOOLS
from tests.server.running import eventually
from tierline import LLM, InputError, SamplingParams, StructuredOutputsParams
from tierline.probe import runtime_of

ASKED = {"role": "user", "content": "Weather?"}
LONG = SamplingParams(max_tokens=200)


@pytest.fixture(scope="module")
def llm(scripted):
    with LLM(scripted, num_threads=1) as own:
        yield own


def test_a_tool_conversation(llm):
    [first] = llm.chat([ASKED], LONG, tools=TOOLS)[0].outputs
    [call] = first.tool_calls
    assert (first.reasoning, first.content) == (THOUGHT, "Let me look.")
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.text.startswith("<think>") and first.text.endswith("</tool_call>")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    [second] = llm.chat([ASKED, first.as_message(), result], LONG, tools=TOOLS)
    assert second.outputs[0].content == ANSWER and f"({THOUGHT})" in second.prompt

    [named] = llm.chat([ASKED], LONG, tools=TOOLS, tool_choice=TOOLS[1], reasoning_effort="none")
    assert [call.name for call in named.outputs[0].tool_calls] == ["wipe"]


def test_markers_that_are_special_tokens_are_read_but_not_shown(make_llm, tmp_path):
    folder = write_tokenizer(write_config(tmp_path / "model"))
    config = {"additional_special_tokens": ["<|tool_call|>"], "eos_token": "</s>"}
    config["chat_template"] = "{{ tools }}{{ messages }}{# <|tool_call|> #}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    fields = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    [output] = make_llm(folder).chat([ASKED], LONG, **fields)[0].outputs
    assert (output.token_ids[0], output.text) == (258, '[{"name": "wipe", "arguments": {}}]')
    assert output.tool_calls[0].name == "wipe"


class Verdict(pydantic.BaseModel):
    wet: bool


def test_each_prompt_has_its_own_structure_and_its_worker_ends_with_it(make_llm):
    def workers():
        children = psutil.Process().children(recursive=True)
        return sum(child.status() != "zombie" for child in set(children) - before)

    before, llm = set(psutil.Process().children(recursive=True)), make_llm()
    wanted = [StructuredOutputsParams(json=Verdict), {"regex": "[a-c]{3}"}] * 3
    params = [SamplingParams(max_tokens=999, n=2, structured_outputs=one) for one in wanted]
    for index, result in enumerate(llm.generate(["a"] * 6, params)):
        for output in result.outputs:
            assert re.fullmatch(
                "[a-c]{3}" if index % 2 else r'\{"wet": (true|false).*', output.text
            )
    many = [SamplingParams(structured_outputs={"choice": [f"{n}"]}) for n in range(70)]
    assert [r.outputs[0].text for r in llm.generate(["a"] * 70, many)] == list(map(str, range(70)))
    older = SamplingParams(guided_decoding={"choice": ["yes"]})
    assert llm.generate_async("a", older).result().outputs[0].text == "yes"
    with pytest.raises(InputError, match=r"request 1: .* cannot be enforced"):
        llm.generate(["a", "b"], [older, SamplingParams(structured_outputs={"regex": "("})])
    assert eventually(lambda: workers() == 2)  # the template, and one that is forked ahead
    llm.shutdown()
    assert eventually(lambda: workers() == 0)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"json": "{"}, "not a JSON schema"),
        ({"json": r'{"const": "\ud83d"}'}, "not a JSON schema"),
        ({"json": "[]"}, "an object"),
        ({"choice": []}, "list of strings"),
        ({"regex": "a", "pattern": "a"}, "structured_outputs"),
    ],
)
def test_a_bad_structure_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        SamplingParams(structured_outputs=given)


def test_a_budget_and_bad_words_hold_with_speculation(llm, scripted, make_llm, free_drafts):
    drafting = make_llm(scripted, load_format="auto", speculative_config={"decoding_type": "NGram"})
    thinking = llm.get_tokenizer().apply_chat_template([ASKED], add_generation_prompt=True)
    common = {"max_tokens": 20, "seed": 0}
    each = [SamplingParams(thinking_token_budget=budget, **common) for budget in (9, 1, 0)]
    each.append(SamplingParams(bad_words=[f"a short one.\n</think>\n\n{ANSWER}"], **common))
    expected = [llm.generate([thinking], params)[0].outputs for params in each]
    for _ in range(2):
        assert [drafting.generate([thinking], params)[0].outputs for params in each] == expected
    assert runtime_of(drafting).stats().counters.accepted_tokens > 5
    whole, cut, _, without = (outputs[0].text for outputs in expected)
    assert (SHORT_THOUGHT in whole, cut) == (True, f"<think>\nHm, a short</think>{ANSWER}")
    assert without.startswith(whole.removesuffix(" in Oslo.")) and not without.startswith(whole)


def test_the_tokenizer_applies_the_template(llm):
    tokenizer, [result] = llm.get_tokenizer(), llm.chat([ASKED])
    apply = tokenizer.apply_chat_template
    assert apply([ASKED], add_generation_prompt=True) == result.prompt_token_ids
    assert apply([[ASKED]], tokenize=False, add_generation_prompt=True) == [result.prompt]
    assert apply([ASKED], tokenize=False, continue_final_message=True) == "user: Weather?"
    text = apply([ASKED], TOOLS, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    assert text.startswith("tools: ") and text.endswith("<|call|></think>")
    with pytest.raises(InputError, match="return_tensors is not supported"):
        apply([ASKED], return_tensors="pt")


def test_default_sampling_params(make_llm, tmp_path):
    folder = write_config(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 3}')
    assert make_llm(folder).get_default_sampling_params() == SamplingParams()
    overrides = {"top_k": 4, "max_new_tokens": 2}
    llm = make_llm(folder, generation_config="auto", override_generation_config=overrides)
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.top_k, params.max_tokens) == (0.5, 4, 2)
    assert len(llm.generate([[1]], SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 2
    with pytest.raises(InputError, match="'num_beams' is not one of"):
        make_llm(folder, override_generation_config={"num_beams": 2})
