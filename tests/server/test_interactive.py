"""Speculation and scheduling, through a real server."""

import openai
import pytest

from tests.server.running import ENDLESS

LOOKUP = '{"method": "ngram", "num_speculative_tokens": 3}'


def test_drafts_priorities_and_bounded_steps(server, own_server):
    flags = (
        "--scheduling-policy=priority",
        "--long-prefill-token-threshold=300",
        "--print-iter-log",
    )
    fast = own_server("--speculative-config", LOOKUP, *flags)
    fields = {"max_tokens": 200, "temperature": 0, "logprobs": 1, "logit_bias": {"65": 99}}
    assert fast.complete(**fields).choices == server.complete(**fields).choices
    accepted = fast.metric("vllm:spec_decode_num_accepted_tokens_total")
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert (
        accepted
        == fast.metric("vllm:spec_decode_num_draft_tokens_total")
        == fast.metric(by_position)
    )
    assert (
        fast.metric(by_position, position="0")
        == fast.metric("vllm:spec_decode_num_drafts_total")
        > 0
    )

    assert fast.ask("/v1/completions", {"prompt": [1] * 2000, "priority": -3}).status == 200
    assert " 300 prompt tokens" in fast.job.output
    with pytest.raises(openai.BadRequestError, match="needs scheduling_policy"):
        server.client.completions.create(model="tiny", prompt="a", extra_body={"priority": 1})


def test_by_default_a_short_request_passes_a_long_prompt(server):
    stream = server.open("/v1/completions", ENDLESS | {"stream": True})
    stream.getresponse().read(1)
    long_one = server.open("/v1/completions", {"prompt": [2] * 120_000, "max_tokens": 1})
    server.has_running(2)
    server.complete(max_tokens=1)
    assert server.metric("vllm:num_requests_running") == 2
    stream.close(), long_one.close()
    server.has_running(0)
