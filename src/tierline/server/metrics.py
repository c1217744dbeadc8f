"""Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tierline.outputs import FinishReason
from tierline.runtime import Runtime, Stats, StepRecord

_LABELS = "model_name", "engine"
_SECONDS = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)
]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From entering the queue to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's output tokens.",
    "iteration_tokens_total": "Tokens computed in a step.",
}
_TIER_METRICS = {
    "blocks": (GaugeMetricFamily, "capacity_blocks", "Blocks that the tier can hold."),
    "bytes": (GaugeMetricFamily, "capacity_bytes", "Bytes that the tier can hold, on one rank."),
    "used_blocks": (GaugeMetricFamily, "used_blocks", "Blocks that are in use or cached."),
    "used_bytes": (GaugeMetricFamily, "used_bytes", "Their bytes, on one rank."),
    "hit_tokens": (CounterMetricFamily, "hit_tokens", "Tokens found in the tier."),
    "evictions": (CounterMetricFamily, "evictions", "Blocks evicted from the tier."),
    "errors": (CounterMetricFamily, "errors", "Failed reads and writes."),
    "bytes_read": (CounterMetricFamily, "read_bytes", "Copied from the tier, on all ranks."),
    "bytes_written": (CounterMetricFamily, "written_bytes", "Copied to the tier, on all ranks."),
}


class _EngineState(Collector):
    """Reads plain numbers while the engine runs, so that a stalled one is scraped too."""

    def __init__(self, runtime: Runtime, labels: Sequence[str]) -> None:
        self._runtime, self._labels = runtime, labels
        self.generated_tokens = 0

    def collect(self) -> Iterator[Metric]:
        stats = self._runtime.stats()
        counters, lower = stats.counters, stats.counters.hit_tokens - stats.primary.hit_tokens
        has_lower = stats.host.blocks or stats.disk.blocks or self._runtime.loaded.remote_url
        # Hits after a preemption count too, so the lookups are all hits and all that was computed.
        queries = counters.hit_tokens + counters.computed_prompt_tokens
        beyond = queries - stats.primary.hit_tokens if has_lower else 0
        usage = stats.held_blocks / stats.primary.blocks
        gauges = [
            ("num_requests_running", "Choices in the batch.", stats.running),
            ("num_requests_waiting", "Choices in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The first tier's share in use.", usage),
            ("gpu_cache_usage_perc", "The same, by its older name.", usage),
        ]
        totals = [
            ("prompt_tokens", "Prompt tokens of started requests.", counters.prompt_tokens),
            ("generation_tokens", "Output tokens.", self.generated_tokens),
            ("num_preemptions", "Pauses for lack of blocks.", counters.preemptions),
            ("prefix_cache_queries", "Tokens looked up.", queries),
            ("prefix_cache_hits", "Tokens found in the first tier.", counters.primary_hit_tokens),
            ("external_prefix_cache_queries", "Tokens looked up in lower tiers.", beyond),
            ("external_prefix_cache_hits", "Tokens found in lower tiers.", lower),
            ("prompt_tokens_cached", "Tokens found in any tier.", counters.hit_tokens),
        ]
        if speculation := self._runtime.loaded.settings.speculative_config:
            totals += [
                ("spec_decode_num_drafts", "Steps of a choice that had a draft.", counters.drafts),
                ("spec_decode_num_draft_tokens", "Tokens in those drafts.", counters.draft_tokens),
                (
                    "spec_decode_num_accepted_tokens",
                    "Those that were right.",
                    counters.accepted_tokens,
                ),
            ]
            yield self._accepted(counters.accepted_by_position, speculation.longest_draft)
        for kind, rows in (GaugeMetricFamily, gauges), (CounterMetricFamily, totals):
            for name, meaning, value in rows:
                family = kind(f"vllm:{name}", meaning, labels=_LABELS)
                family.add_metric(self._labels, value)
                yield family
        meaning = "Tokens that matched, but were computed again for want of a window or a state."
        missed = CounterMetricFamily("tierline:state_miss_tokens", meaning, labels=_LABELS)
        missed.add_metric(self._labels, counters.state_miss_tokens)
        yield missed
        yield self._cache_config(stats)
        yield from self._tiers(stats)

    def _accepted(self, counts: Sequence[int], longest: int) -> Metric:
        name, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", [*_LABELS, "position"]
        family = CounterMetricFamily(
            name, "Accepted tokens, by their place in the draft.", labels=labels
        )
        for position, count in zip_longest(range(longest), counts, fillvalue=0):
            family.add_metric([*self._labels, str(position)], count)
        return family

    def _cache_config(self, stats: Stats) -> Metric:
        loaded = self._runtime.loaded
        cache = loaded.settings.kv_cache_config
        facts = {
            "engine": self._labels[1],
            "block_size": cache.tokens_per_block,
            "cache_dtype": loaded.cache_dtype,
            "enable_prefix_caching": cache.enable_block_reuse,
            "num_gpu_blocks": stats.primary.blocks,
            "num_cpu_blocks": stats.host.blocks,
        }
        family = GaugeMetricFamily("vllm:cache_config_info", "The cache.", labels=list(facts))
        family.add_metric(list(map(str, facts.values())), 1)
        return family

    def _tiers(self, stats: Stats) -> Iterator[Metric]:
        size = self._runtime.loaded.primary_tier.block_bytes
        tiers = {name: tier._asdict() for name, tier in stats.tiers.items()}
        for tier in tiers.values():
            tier |= {"bytes": tier["blocks"] * size, "used_bytes": tier["used_blocks"] * size}
        for key, (kind, name, meaning) in _TIER_METRICS.items():
            family = kind(f"tierline:kv_tier_{name}", meaning, labels=[*_LABELS, "tier"])
            for tier_name, tier in tiers.items():
                family.add_metric([*self._labels, tier_name], tier[key])
            yield family


class Metrics:
    def __init__(self, runtime: Runtime, model_name: str) -> None:
        labels, registry = (model_name, "0"), CollectorRegistry()
        self._registry, self.state = registry, _EngineState(runtime, labels)
        registry.register(self.state)
        ProcessCollector(registry=registry)
        self.observe = {
            name: Histogram(
                f"vllm:{name}",
                meaning,
                _LABELS,
                registry=registry,
                buckets=_SECONDS if name.endswith("seconds") else _TOKENS,
            )
            .labels(*labels)
            .observe
            for name, meaning in _HISTOGRAMS.items()
        }
        names = *_LABELS, "finished_reason"
        ended = Counter("vllm:request_success", "Choices that ended.", names, registry=registry)
        self.ended = {r: ended.labels(*labels, r) for r in ("stop", "length", "abort", "error")}
        self._responses = Counter(
            "http_requests", "Responses.", ("method", "handler", "status"), registry=registry
        )
        runtime.observe_steps(self._on_step)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_response(self, method: str, path: str, status: int) -> None:
        method = method if method in ("GET", "HEAD", "POST") else "other"
        self._responses.labels(method, path, f"{status // 100}xx").inc()

    def _on_step(self, step: StepRecord) -> None:
        tokens = step.prefill_tokens + step.decode_requests + step.accepted_tokens
        self.observe["iteration_tokens_total"](tokens)


class ChoiceTimer:
    """Times one choice on the engine's thread, whatever its client does."""

    def __init__(self, metrics: Metrics, prompt_tokens: int, arrived_ns: int) -> None:
        self._metrics, self._prompt_tokens, self._arrived = metrics, prompt_tokens, arrived_ns
        self._first = self._last = self._tokens = 0

    def on_token(self) -> None:
        metrics, now = self._metrics, time.perf_counter_ns()
        if self._tokens:
            metrics.observe["inter_token_latency_seconds"]((now - self._last) / 1e9)
        else:
            self._first = now
            metrics.observe["time_to_first_token_seconds"]((now - self._arrived) / 1e9)
        self._last, self._tokens = now, self._tokens + 1
        metrics.state.generated_tokens += 1

    def on_finish(self, reason: FinishReason, queued_ns: int, started_ns: int | None) -> None:
        observe = self._metrics.observe
        self._metrics.ended[reason].inc()
        if reason not in ("stop", "length") or started_ns is None:
            return
        spans = {
            "e2e_request_latency_seconds": self._last - self._arrived,
            "request_queue_time_seconds": started_ns - queued_ns,
            "request_prefill_time_seconds": self._first - started_ns,
            "request_decode_time_seconds": self._last - self._first,
            "request_inference_time_seconds": self._last - started_ns,
        }
        for name, nanoseconds in spans.items():
            observe[name](nanoseconds / 1e9)
        if self._tokens > 1:
            per_token = (self._last - self._first) / (self._tokens - 1)
            observe["request_time_per_output_token_seconds"](per_token / 1e9)
        observe["request_prompt_tokens"](self._prompt_tokens)
        observe["request_generation_tokens"](self._tokens)
