"""A run's results as JSON, under trtllm-bench's keys with ours beside them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tierline.bench.load import Load, Results
from tierline.bench.reports import metrics
from tierline.bench.reports.metrics import Measurement, ratio, summarise
from tierline.bench.reports.overload import conversation_spans, is_overloaded
from tierline.bench.reports.slo import slo_sections
from tierline.bench.targets.interface import Target
from tierline.bench.workloads.dataset import Workload
from tierline.bench.workloads.sample import Sample, conversations_of

SCHEMA_VERSION = 1
_MS, _PER_SECOND = 1e-6, 1e9  # from nanoseconds, and from a rate per nanosecond


@dataclass
class Run:
    """All that a report is made from."""

    command: str
    model_name: str
    model_path: str | None
    workload: Workload
    load: Load
    warmup: int
    slo: Mapping[str, float]
    cache_state: str
    target: Target
    not_applied: dict[str, str]
    results: Results = field(default_factory=Results)
    partial: bool = False


def _workload_digest(samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        shape = sample.history_tokens, sample.input_tokens, sample.output_tokens
        digest.update(b"%d %d %d " % shape + sample.tokens.tobytes())
    return digest.hexdigest()


def skipped_rows(workload: Workload) -> dict[str, Any]:
    return {
        "num_skipped_rows": len(workload.skipped),
        "skipped_rows": [row._asdict() for row in workload.skipped],
    }


def dataset_details(workload: Workload) -> dict[str, Any]:
    samples, path = workload.samples, workload.path
    inputs = summarise(sample.input_tokens for sample in samples)
    outputs = summarise(sample.output_tokens for sample in samples)
    lengths = summarise(sample.length for sample in samples)
    by_suffix = {"isl": inputs, "osl": outputs, "sequence_length": lengths}
    return {
        "isl_stats": inputs,
        "osl_stats": outputs,
        "seq_len_stats": lengths,
        "num_requests": len(samples),
        "num_conversations": len(conversations_of(samples)),
        "dataset_path": str(path.absolute()) if path else None,
        **{f"max_{suffix}": stats["maximum"] for suffix, stats in by_suffix.items()},
        **{f"avg_{suffix}": int(stats["average"] or 0) for suffix, stats in by_suffix.items()},
        "format": workload.format,
        **skipped_rows(workload),
    }


def _performance(run: Run) -> dict[str, Any]:
    done, ranks, batch_size = run.results.measurements, run.target.ranks, run.target.batch_size
    wall = run.results.wall_time
    outputs = sum(m.output_tokens for m in done)
    inputs = sum(m.input_tokens for m in done)
    latencies = summarise((m.latency for m in done), _MS)
    per_user = summarise((m.output_rate for m in done), _PER_SECOND)
    return {
        "total_latency_ms": wall and wall * _MS,
        "avg_request_latency_ms": latencies["average"],
        "request_throughput_req_s": ratio(len(done) * _PER_SECOND, wall),
        "system_output_throughput_tok_s": ratio(outputs * _PER_SECOND, wall),
        "system_total_throughput_tok_s": ratio((inputs + outputs) * _PER_SECOND, wall),
        "output_throughput_per_user_tok_s": per_user["average"],
        "output_throughput_per_gpu_tok_s": ratio(ratio(outputs * _PER_SECOND, ranks), wall),
        "request_latency_percentiles_ms": latencies,
        "batch_full_output_throughput_tok_s": batch_size
        and metrics.batch_full_throughput(done, batch_size),
    }


def _streaming(done: Sequence[Measurement]) -> dict[str, Any]:
    first = summarise((m.time_to_first_token for m in done), _MS)
    later = summarise((m.time_per_output_token for m in done), _MS)
    speed = summarise((m.generation_rate for m in done), _PER_SECOND)
    gaps = summarise((gap for m in done for gap in m.gaps), _MS)
    return {
        "token_output_speed_tok_s": speed["average"],
        "avg_ttft_ms": first["average"],
        "avg_tpot_ms": later["average"],
        "tpot_percentiles": later,
        "ttft_percentiles": first,
        "gen_tps_percentiles": speed,
        "avg_itl_ms": gaps["average"],
        "itl_percentiles": gaps,
    }


def _unsupported(run: Run) -> dict[str, list[str]]:
    done = run.results.measurements
    counts = {"request_latency_percentiles_ms": len(done)}
    if run.load.streaming:
        longer = sum(m.time_per_output_token is not None for m in done)
        counts |= {"ttft_percentiles": len(done), "tpot_percentiles": longer}
        counts |= {"gen_tps_percentiles": longer, "itl_percentiles": sum(len(m.gaps) for m in done)}
    return {key: names for key, count in counts.items() if (names := metrics.unsupported(count))}


def _arrivals(run: Run) -> dict[str, Any]:
    load, samples = run.load, run.workload.samples
    lags = (m.lag for m in run.results.measurements if not samples[m.index].history_tokens)
    # JSON has no infinity.
    burstiness = "inf" if load.burstiness == float("inf") else load.burstiness
    return {
        "kind": load.arrivals,
        "request_rate": load.request_rate,
        "burstiness": burstiness if load.request_rate else None,
        "trace_seconds": run.workload.seconds if load.arrivals == "trace" else None,
        "sender_lag_ms": None if load.arrivals == "closed" else summarise(lags, _MS),
        "overloaded": None
        if load.arrivals == "closed"
        else is_overloaded(conversation_spans(run.results.measurements, samples)),
    }


def _mean(values: Iterable[int]) -> float | None:
    return summarise(values)["average"]


def build_report(run: Run) -> dict[str, Any]:
    done, failures, samples = run.results.measurements, run.results.failures, run.workload.samples
    sections, ordered = run.target.sections(done, samples), sorted(done, key=lambda m: m.index)
    # As the server sent them, before any key is hidden.
    texts = [run.target.text_of(m) if m.text is None else m.text for m in ordered]
    text_digest = None if None in texts else metrics.text_digest(map(str, texts))
    wall, arrivals = run.results.wall_time, _arrivals(run)
    cached = sections.get("endpoint", {}).get("cached_tokens", sum(m.cached_tokens for m in done))
    return {
        "schema_version": SCHEMA_VERSION,
        "partial": run.partial,
        **sections,
        "engine": {
            "model": run.model_name,
            "model_path": str(run.model_path),
            **sections["engine"],
        },
        "world_info": {**sections["world_info"], "issue_rate": metrics.issue_rate(done)},
        "request_info": {
            "num_requests": len(done),
            "avg_num_concurrent_requests": ratio(sum(m.latency for m in done), wall),
            "avg_input_length": _mean(m.input_tokens for m in done),
            "avg_output_length": _mean(m.output_tokens for m in done),
            "cache_hit_rate": ratio(cached, sum(m.input_tokens for m in done)),
        },
        "performance": _performance(run),
        **({"streaming_metrics": _streaming(done)} if run.load.streaming else {}),
        **slo_sections(run.results, run.slo, not (run.partial or arrivals["overloaded"])),
        "unsupported_percentiles": _unsupported(run),
        "arrivals": arrivals,
        "dataset": dataset_details(run.workload) | {"digest": _workload_digest(samples)},
        "output_digest": text_digest if "endpoint" in sections else metrics.output_digest(done),
        "text_digest": text_digest,
        "failures_by_cause": dict(Counter(failure.cause for failure in failures.values())),
        "failed_requests": [
            {"id": index, "place": samples[index].place, "cause": cause, "error": message}
            for index, (cause, message) in sorted(failures.items())
        ],
        "benchmark": {
            "command": run.command,
            "concurrency": run.load.concurrency,
            "streaming": run.load.streaming,
            "duration_s": run.load.duration,
            "warmup": run.warmup,
            "cache_state": run.cache_state,
            "sampling": run.load.params.model_dump(exclude={"max_tokens"}),
        },
        "not_applied": run.not_applied,
    }


def build_outputs(run: Run) -> dict[int, str | None]:
    ordered = sorted(run.results.measurements, key=lambda m: m.index)
    return {m.index: run.target.text_of(m) for m in ordered}


def build_requests(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "id": m.index,
            "num_input_tokens": m.input_tokens,
            "num_cached_tokens": m.cached_tokens,
            "error_tokens": 0,
            "start_timestamp": m.start,
            "sent_timestamp": m.start + m.lag,
            "first_token_timestamp": m.first_token,
            "end_timestamp": m.end,
            "decode_iteration": max(m.steps or map(len, m.outputs), default=m.output_tokens) - 1,
            "num_total_output_tokens": m.output_tokens,
            "num_generated_tokens": m.output_tokens - 1,
            "generation_time": m.generation_time,
            "time_to_first_token": m.time_to_first_token,
            "intertoken_latency": m.time_per_output_token,
            "end_to_end_latency": m.latency,
            "output_token_throughput": m.output_rate,
            "generation_token_throughput": m.generation_rate,
            "output": run.target.text_of(m),
            "output_tokens": [token for tokens in m.outputs for token in tokens] or None,
        }
        for m in run.results.measurements
    ]
