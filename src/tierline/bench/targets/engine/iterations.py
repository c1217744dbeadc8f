"""Records of the engine's steps: the iteration log, under trtllm-bench's keys, and the tiers."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import psutil

from tierline.bench.reports.metrics import ratio
from tierline.bench.targets.engine.decoding_report import step_decoding_stats
from tierline.bench.targets.engine.tier_report import tier_figures
from tierline.runtime import Runtime, Stats, StepRecord

SCHEMA_VERSION = 1
_MOST_STATES = 1000


class _Snapshot(NamedTuple):
    step: StepRecord
    stats: Stats
    resident_bytes: int


class IterationLog:
    """Keeps plain numbers while the run is timed, and makes JSON of them afterwards."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._snapshots: list[_Snapshot] = []
        self._process = psutil.Process()
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()

    def observe(self, step: StepRecord) -> None:
        resident_bytes = self._process.memory_info().rss
        self._snapshots.append(
            _Snapshot(step._replace(spans=()), self._runtime.stats(), resident_bytes)
        )

    def lines(self) -> Iterator[str]:
        before = None
        for number, snapshot in enumerate(self._snapshots):
            yield json.dumps(self._entry(number, snapshot, before)) + "\n"
            before = snapshot.stats

    def _entry(self, number: int, now: _Snapshot, before: Stats | None) -> dict[str, Any]:
        step, stats, counters = now.step, now.stats, now.stats.counters
        loaded = self._runtime.loaded
        settings, primary = loaded.settings, loaded.primary_tier
        started = counters.started - (before.counters.started if before else 0)
        preempted = counters.preemptions - (before.counters.preemptions if before else 0)
        reused = counters.hit_tokens // primary.block_tokens
        decoded = step.decode_requests + step.accepted_tokens
        ended = datetime.fromtimestamp((self._epoch_ns + step.ended_ns) / 1e9).astimezone()
        return {
            "schema_version": SCHEMA_VERSION,
            "timestamp": ended.isoformat(),
            "iter": number,
            "iterLatencyMS": (step.ended_ns - step.started_ns) / 1e6,
            "newActiveRequestsQueueLatencyMS": step.queued_ns / 1e6,
            "numNewActiveRequests": started,
            "numActiveRequests": stats.running + step.finished_requests,
            "numQueuedRequests": stats.waiting,
            "numCompletedRequests": step.finished_requests,
            "maxNumActiveRequests": settings.max_batch_size,
            "maxBatchSizeStatic": settings.max_batch_size,
            "maxBatchSizeTunerRecommended": None,
            "maxBatchSizeRuntime": settings.max_batch_size,
            "maxNumTokensStatic": settings.max_num_tokens,
            "maxNumTokensTunerRecommended": None,
            "maxNumTokensRuntime": settings.max_num_tokens,
            "gpuMemUsage": None,
            "cpuMemUsage": now.resident_bytes,
            "pinnedMemUsage": None,
            "kvCacheStats": {
                "maxNumBlocks": primary.blocks,
                "freeNumBlocks": primary.blocks - stats.held_blocks,
                "usedNumBlocks": stats.held_blocks,
                "tokensPerBlock": primary.block_tokens,
                "allocTotalBlocks": counters.allocated_blocks,
                "allocNewBlocks": counters.allocated_blocks,
                "reusedBlocks": reused,
                "missedBlocks": counters.missed_blocks,
                "cacheHitRate": ratio(reused, reused + counters.missed_blocks),
            },
            "kv_cache": {"tiers": tier_figures(loaded, stats)},
            "inflightBatchingStats": {
                "numScheduledRequests": step.prefill_requests + step.decode_requests,
                "numContextRequests": step.prefill_requests,
                "numGenRequests": step.decode_requests,
                "numPausedRequests": preempted,
                "numCtxTokens": step.prefill_tokens,
                "microBatchId": 0,
                "avgNumDecodedTokensPerIter": ratio(decoded, step.decode_requests) or 0,
            },
            "staticBatchingStats": None,
            "specDecodingStats": settings.speculative_config and step_decoding_stats(step),
        }


class TierHistory:
    """The tiers at evenly spread steps: never more than a chart can show, however long the run."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._states: list[tuple[int, Stats]] = []
        self._interval = self._last = 0

    def observe(self, step: StepRecord) -> None:
        self._last = step.ended_ns
        if self._states and step.ended_ns - self._states[-1][0] < self._interval:
            return
        self._states.append((step.ended_ns, self._runtime.stats()))
        if len(self._states) > _MOST_STATES:
            del self._states[1::2]
            self._interval = (step.ended_ns - self._states[0][0]) // len(self._states)

    def figures(self) -> list[tuple[int, dict[str, dict[str, Any]]]]:
        """Each after its time. The last is the state in which the run ended."""
        last = [(self._last, self._runtime.stats())] if self._states else []
        loaded = self._runtime.loaded
        return [(at, tier_figures(loaded, stats)) for at, stats in self._states + last]
