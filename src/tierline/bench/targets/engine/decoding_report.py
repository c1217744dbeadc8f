"""What speculation gained, by trtllm-bench's formulas and by the engine's own counts."""

from collections.abc import Sequence
from typing import Any

from tierline.bench.reports.metrics import Measurement, ratio, summarise
from tierline.runtime import Runtime, StepRecord

_MODES = {"NGram": "NGRAM", "SA": "SA", "Draft_Target": "DRAFT_TARGET", "Self": "SELF"}


def decoding_sections(runtime: Runtime, done: Sequence[Measurement]) -> dict[str, Any]:
    """Those formulas count the longest draft for every step, whatever was proposed."""
    if (speculation := runtime.loaded.settings.speculative_config) is None:
        return {}
    longest, counters = speculation.longest_draft, runtime.stats().counters
    each = [
        (len(tokens), steps) for m in done for tokens, steps in zip(m.outputs, m.steps, strict=True)
    ]
    all_tokens, all_steps = sum(n for n, _ in each), sum(steps for _, steps in each)
    rates = summarise(ratio(n - steps, longest * steps) for n, steps in each)
    lengths = summarise(ratio(n, steps) for n, steps in each)
    stats = {
        "mode": _MODES[str(speculation.mode)],
        "num_draft_tokens_percentiles": summarise(longest * steps for _, steps in each),
        "num_accepted_draft_tokens_percentiles": summarise(n - steps for n, steps in each),
        "draft_acceptance_rate_percentiles": rates
        | {"average": ratio(all_tokens - all_steps, longest * all_steps)},
        "acceptance_length_percentiles": lengths | {"average": ratio(all_tokens, all_steps)},
        "drafts": counters.drafts,
        "proposed_tokens": counters.draft_tokens,
        "accepted_tokens": counters.accepted_tokens,
    }
    return {"decoding_stats": stats}


def step_decoding_stats(step: StepRecord) -> dict[str, Any]:
    drafts = step.drafted_requests
    return {
        "numDraftTokens": step.draft_tokens,
        "numAcceptedTokens": step.accepted_tokens,
        "numRequestsWithDraftTokens": drafts,
        "acceptanceLength": ratio(step.accepted_tokens + drafts, drafts) or 0.0,
        "iterLatencyMS": step.drafting_ns / 1e6,
        "draftOverhead": step.drafting_ns / (step.ended_ns - step.started_ns),
    }
