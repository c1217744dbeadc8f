from collections import Counter

import numpy as np
import pytest

from tests.checkpoints import END, prompt_of, write_config
from tests.logits import LogitRecorder
from tierline import InputError, SamplingParams

PROMPT = prompt_of(10)


@pytest.fixture
def complete(make_llm):
    llm = make_llm()

    def complete(**values):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 40, **values})
        outputs = llm.generate([PROMPT], params)[0].outputs
        return outputs if "n" in values else outputs[0]

    return complete


def logprobs_of(step):
    return np.array([step[token].logprob for token in range(len(step))])


@pytest.mark.parametrize(
    "values",
    [{}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.4}, {"top_k": 8, "top_p": 0.6, "min_p": 0.05}],
    ids=str,
)
def test_draws_follow_a_plain_reference(complete, values):
    weights = np.exp(logprobs_of(complete(max_tokens=1, logprobs=-1).logprobs[0]) / 0.7)
    order = [
        t for t in np.argsort(-weights) if weights[t] >= values.get("min_p", 0) * weights.max()
    ]
    order = order[: values.get("top_k")]
    before = (np.cumsum(weights[order]) - weights[order]) / weights[order].sum()
    kept = np.array(order)[before < values.get("top_p", 1)]
    shares = dict(zip(kept, weights[kept] / weights[kept].sum(), strict=True))

    outputs = complete(n=1000, max_tokens=1, temperature=0.7, seed=5, **values)
    counts = Counter(output.token_ids[0] for output in outputs)
    assert set(counts) <= set(shares)
    for token, share in shares.items():
        assert abs(counts[token] - 1000 * share) < 4 * np.sqrt(1000 * share) + 2


@pytest.mark.parametrize(
    "values",
    [
        {"presence_penalty": 0.5},
        {"frequency_penalty": -0.2},
        {"frequency_penalty": 0.3, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_penalties_follow_their_formulas(make_llm, values):
    llm = make_llm(kv_cache_config={"max_tokens": 1024})
    rows = LogitRecorder(llm).rows
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, **values)
    tokens = llm.generate([PROMPT], params)[0].outputs[0].token_ids
    changed = 0
    for step, (_, row) in enumerate(rows):
        logits = np.frombuffer(row, np.float32).astype(float)
        changed += logits.argmax() != tokens[step]
        seen, penalty = list({*PROMPT, *tokens[:step]}), params.repetition_penalty
        logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        for token, count in Counter(tokens[:step]).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        assert logits.argmax() == tokens[step]
    assert changed


def test_seeds(complete, make_llm):
    def tokens(**values):
        return [tuple(output.token_ids) for output in complete(temperature=1, **values)]

    assert tokens(n=3, seed=1) == tokens(n=3, seed=1)
    assert tokens(n=1, seed=1) == tokens(n=3, seed=1)[:1]
    assert len({*tokens(n=3, seed=1), *tokens(n=3, seed=-2), *tokens(n=2), *tokens(n=2)}) == 10
    first, second = (make_llm(seed=3).generate([PROMPT] * 2) for _ in range(2))
    assert first == second
    assert first[0].outputs != first[1].outputs


def test_stop_tokens_and_min_tokens(complete):
    tokens = complete(ignore_eos=True).token_ids
    stop, place = tokens[3], tokens.index(tokens[3])
    output = complete(stop_token_ids=[stop], ignore_eos=True)
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (
        tokens[: place + 1],
        "stop",
        stop,
    )
    assert complete(end_id=stop).token_ids == output.token_ids
    assert complete(end_id=stop, ignore_eos=True).token_ids == tokens
    assert complete(end_id=stop, min_tokens=place).token_ids == output.token_ids
    assert stop not in complete(end_id=stop, min_tokens=20).token_ids[:20]


def test_stop_strings(complete):
    values = {"temperature": 1, "seed": 2, "ignore_eos": True}
    text = complete(**values).text
    start = next(i for i in range(3, len(text)) if text[i : i + 2].isascii())
    stop = text[start : start + 2]
    output = complete(stop=["never", stop], **values)
    assert (output.text, output.finish_reason, output.stop_reason) == (text[:start], "stop", stop)
    assert len(output.token_ids) < 40
    assert (
        complete(stop=stop, include_stop_str_in_output=True, **values).text == text[:start] + stop
    )
    assert complete(stop=stop, min_tokens=40, **values).text == text


def test_generation_config_gives_end_tokens_and_on_request_defaults(make_llm, complete, tmp_path):
    tokens = complete().token_ids
    model = write_config(tmp_path)
    (model / "generation_config.json").write_text(
        f'{{"eos_token_id": [{END}, {tokens[2]}], "top_k": 1}}'
    )
    [output] = make_llm(model, generation_config="auto").generate([PROMPT])[0].outputs
    assert output.token_ids == tokens[: tokens.index(tokens[2]) + 1]
    assert (output.finish_reason, output.stop_reason) == ("stop", None)
    [sampled] = make_llm(model).generate([PROMPT], SamplingParams(seed=1))[0].outputs
    assert sampled.token_ids != output.token_ids


def test_logprobs_list_the_token_and_the_likeliest(complete):
    output = complete(temperature=2, seed=1, logprobs=2)
    everything = complete(temperature=2, seed=1, logprobs=-1).logprobs
    for token, step, full in zip(output.token_ids, output.logprobs, everything, strict=True):
        order = list(np.argsort(-logprobs_of(full), kind="stable"))
        assert step == {t: full[t] for t in (token, *order[:2])}
        assert step[token].rank == order.index(token) + 1
        assert np.exp(logprobs_of(full)).sum() == pytest.approx(1, abs=1e-5)
    chosen = [step[t].logprob for t, step in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(chosen))


def test_prompt_logprobs_take_no_hits_and_equal_the_generated_ones(make_llm):
    llm = make_llm()
    [first] = llm.generate([PROMPT], SamplingParams(max_tokens=90, logprobs=1, ignore_eos=True))
    [scored] = llm.generate(
        [PROMPT + first.outputs[0].token_ids], SamplingParams(prompt_logprobs=1)
    )
    assert (first.prompt_logprobs, scored.prompt_logprobs[0], scored.num_cached_tokens) == (
        None,
        None,
        0,
    )
    assert scored.prompt_logprobs[len(PROMPT) :] == first.outputs[0].logprobs
    assert llm.generate([[5]], SamplingParams(prompt_logprobs=0))[0].prompt_logprobs == [None]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": -1}, "temperature cannot be -1"),
        ({"temperature": float("nan")}, "temperature cannot be nan"),
        ({"top_p": 0}, "top_p cannot be 0"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"min_tokens": 17}, "over max_tokens"),
        ({"stop": [""]}, "stop cannot be ''"),
        ({"stop": "a", "detokenize": False}, "detokenize"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"use_beam_search": True}, "beam search is not supported"),
    ],
)
def test_bad_parameters(values, message):
    with pytest.raises(InputError, match=message):
        SamplingParams(**values)
