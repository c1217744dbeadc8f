"""Sampling on the device against the native sampler, from the same seeds."""

import random

import numpy as np
import pytest
import torch

from tests.backends.pytorch.agreement import FLOAT32, TOLERANCES, tokens_of
from tests.checkpoints import prompt_of
from tierline import SamplingParams
from tierline.backends.interface import ADJUSTMENT, Draw
from tierline.backends.pytorch.device import Cpu
from tierline.backends.pytorch.sampler import Sampling

CHOICES = {
    "temperature": [0, 1e-30, 0.5, 1, 3],
    "top_k": [0, 0, 1, 7, 10**6],
    "top_p": [1, 1, 1e-9, 0.5, 0.95],
    "min_p": [0, 0, 0.3, 1],
    "repetition_penalty": [1, 1, 0.5, 1.5],
    "presence_penalty": [0, 0, -2, 1],
    "frequency_penalty": [0, 0, 0.5],
    "logit_bias": [{}, {}, {3: 5, 250: 4.5}],
    "min_tokens": [0, 4],
    "stop_token_ids": [[], list(range(200))],
    "logprobs": [None, 0, 3],
    "prompt_logprobs": [None, 0, 2],
}


def test_every_rule_gives_the_native_tokens_and_scores(make_torch_llm, make_llm):
    rng = random.Random(0)
    prompts = [prompt_of(rng.randint(1, 9), seed) for seed in range(150)]
    params = [
        SamplingParams(seed=seed, max_tokens=6, **{k: rng.choice(v) for k, v in CHOICES.items()})
        for seed in range(len(prompts))
    ]
    found = make_torch_llm(**FLOAT32, cuda_graph_config=None).generate(prompts, params)
    expected = make_llm(**FLOAT32, backend="native").generate(prompts, params)
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))

    def scores(results):
        steps = (
            s for r in results for s in (r.prompt_logprobs or []) + (r.outputs[0].logprobs or [])
        )
        return [(t, own.rank, own.logprob) for step in steps for t, own in (step or {}).items()]

    np.testing.assert_allclose(scores(found), scores(expected), 0, TOLERANCES["float32"])


def outcomes(rows, *draws):
    logits = torch.tensor(rows).expand(len(draws), -1).clone()
    return Sampling(Cpu(), logits, draws, np.arange(len(draws))).outcomes()


def test_a_mask_bans_tokens_in_its_own_row():
    masks = b"\x04\x02", None, b"\x00\x02", b"\x00\x00"
    draws = [Draw(0, mask=mask) for mask in masks]
    draws.append(Draw(0, temperature=100, mask=b"\x20\x00"))
    found = outcomes([[-float(token) for token in range(10)]], *draws)
    assert [token for token, _ in found] == [2, 0, 9, -1, 5]


def test_ties_go_to_the_lower_token():
    draws = Draw(0, logprobs=3), Draw(0, known_token=3, logprobs=0), Draw(0, top_k=1, temperature=1)
    greedy, known, filtered = outcomes([[0.0, 2, 2, 2]], *draws)
    assert [(token, rank) for token, _, rank in greedy[1]] == [(1, 1), (1, 1), (2, 2), (3, 3)]
    assert (greedy[0], known[0], known[1][0][2], filtered[0]) == (1, 3, 3, 1)


@pytest.mark.parametrize(
    "draw", [Draw(0, logprobs=1), Draw(0, temperature=1), Draw(0, temperature=1, top_p=0.5)]
)
def test_a_row_without_a_usable_token_fails_alone(draw):
    banned = draw._replace(adjustments=np.array([(t, 1, -np.inf) for t in (0, 1)], ADJUSTMENT))
    rows = [[0, torch.nan], [torch.inf, 0], [0, 0], [0, 99]]
    assert [token for token, _ in outcomes(rows, draw, draw, banned, draw)] == [-1, -1, -1, 1]
