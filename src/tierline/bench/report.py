"""A run's results as JSON, under trtllm-bench's keys with ours beside them."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tierline import __version__, machine
from tierline.backends.interface import Gpu
from tierline.bench import metrics
from tierline.bench.dataset import Sample
from tierline.bench.load import Load
from tierline.bench.metrics import Measurement, ratio, summarise
from tierline.bench.tier_report import kv_cache_report
from tierline.config.resolve import CACHE_BYTES, DEFAULT
from tierline.config.sizes import GIB
from tierline.runtime.assembly import Runtime

SCHEMA_VERSION = 1
_MS, _PER_SECOND = 1e-6, 1e9  # from nanoseconds, and from a rate per nanosecond

_TRTLLM_DEFAULTS = {
    "backend": "pytorch",
    "kv_cache_config.enable_block_reuse": False,
    "scheduler_config.capacity_scheduler_policy": "GUARANTEED_NO_EVICT",
    CACHE_BYTES: "90% of free GPU memory",
    "max_num_tokens": "a heuristic",
}
_TRTLLM_DEFAULTS_BY_COMMAND: dict[str, dict[str, Any]] = {
    "throughput": {"max_batch_size": "a heuristic"},
    "latency": {"enable_chunked_prefill": False},
}


@dataclass
class Run:
    """All that a report is made from."""

    command: str
    model_name: str
    model_path: str | None
    dataset: Path | None
    samples: Sequence[Sample]
    load: Load
    warmup: int
    runtime: Runtime
    not_applied: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    partial: bool = False
    scratch_tier: bool = False
    profile: list[dict[str, Any]] | None = None


def dataset_details(samples: Sequence[Sample], path: Path | None) -> dict[str, Any]:
    inputs = summarise(len(sample.tokens) for sample in samples)
    outputs = summarise(sample.output_tokens for sample in samples)
    lengths = summarise(sample.length for sample in samples)
    by_suffix = {"isl": inputs, "osl": outputs, "sequence_length": lengths}
    return {
        "isl_stats": inputs,
        "osl_stats": outputs,
        "seq_len_stats": lengths,
        "num_requests": len(samples),
        "dataset_path": str(path.absolute()) if path else None,
        **{f"max_{suffix}": stats["maximum"] for suffix, stats in by_suffix.items()},
        **{f"avg_{suffix}": int(stats["average"] or 0) for suffix, stats in by_suffix.items()},
    }


def _performance(run: Run) -> dict[str, Any]:
    done, wall = run.measurements, metrics.wall_time(run.measurements)
    outputs = sum(m.output_tokens for m in done)
    inputs = sum(m.input_tokens for m in done)
    latencies = summarise((m.latency for m in done), _MS)
    per_user = summarise((m.output_rate for m in done), _PER_SECOND)
    batch_size = run.runtime.config.settings.max_batch_size
    return {
        "total_latency_ms": wall and wall * _MS,
        "avg_request_latency_ms": latencies["average"],
        "request_throughput_req_s": ratio(len(done) * _PER_SECOND, wall),
        "system_output_throughput_tok_s": ratio(outputs * _PER_SECOND, wall),
        "system_total_throughput_tok_s": ratio((inputs + outputs) * _PER_SECOND, wall),
        "output_throughput_per_user_tok_s": per_user["average"],
        "output_throughput_per_gpu_tok_s": ratio(
            outputs * _PER_SECOND / run.runtime.layout.size, wall
        ),
        "request_latency_percentiles_ms": latencies,
        "batch_full_output_throughput_tok_s": metrics.batch_full_throughput(done, batch_size),
    }


def _streaming(done: Sequence[Measurement]) -> dict[str, Any]:
    first = summarise((m.time_to_first_token for m in done), _MS)
    later = summarise((m.time_per_output_token for m in done), _MS)
    speed = summarise((m.generation_rate for m in done), _PER_SECOND)
    return {
        "token_output_speed_tok_s": speed["average"],
        "avg_ttft_ms": first["average"],
        "avg_tpot_ms": later["average"],
        "tpot_percentiles": later,
        "ttft_percentiles": first,
        "gen_tps_percentiles": speed,
    }


def _ranks(runtime: Runtime) -> list[dict[str, Any]]:
    each = zip(runtime.surveys, runtime.placements, runtime.ranks.statuses(), strict=True)
    return [
        {
            "rank": rank,
            "host": survey.host,
            "layers": runtime.layout.stage_layers[runtime.layout.place(rank).stage],
            "kernel_target": survey.needs.kernels,
            "gpu": gpu._asdict() if (gpu := survey.needs.gpu) else None,
            "threads": placement.threads,
            "cpus": list(placement.cpus) or None,
            "weight_bytes": survey.needs.weight_bytes,
            "block_bytes": survey.needs.block_bytes,
            "peak_bytes": status.peak_bytes,
            "gpu_peak_bytes": status.device_peak_bytes if gpu else None,
        }
        for rank, (survey, placement, status) in enumerate(each)
    ]


def _machine(gpu: Gpu | None) -> dict[str, Any]:
    return {
        "name": gpu.name if gpu else machine.processor_name(),
        "memory.total": (gpu.bytes if gpu else psutil.virtual_memory().total) / GIB,
        "clocks.mem": None,
        "architecture": platform.machine(),
        "cpus": len(machine.allowed_cpus()),
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
    }


def _differing_defaults(run: Run) -> dict[str, Any]:
    config = run.runtime.config
    return {
        name: {"tierline": config.value(name), "trtllm_bench": theirs}
        for name, theirs in (_TRTLLM_DEFAULTS | _TRTLLM_DEFAULTS_BY_COMMAND[run.command]).items()
        if config.origin(name).startswith(DEFAULT)
        and not (run.runtime.on_gpu and name in ("backend", CACHE_BYTES))
    }


def build_report(run: Run) -> dict[str, Any]:
    runtime, done, ranks = run.runtime, run.measurements, _ranks(run.runtime)
    settings = runtime.config.settings
    return {
        "schema_version": SCHEMA_VERSION,
        "partial": run.partial,
        "engine": {
            "model": run.model_name,
            "model_path": str(run.model_path),
            "revision": runtime.model.repository.revision,
            "version": __version__,
            "backend": "Pytorch" if settings.backend == "pytorch" else settings.backend,
            "dtype": runtime.dtype,
            "kv_cache_dtype": runtime.needs[0].cache_dtype,
            "quantization": settings.quantization,
        },
        "machine": _machine(runtime.needs[0].gpu),
        "startup_metrics": {"load_time_s": runtime.load_seconds},
        "world_info": {
            "tp_size": settings.tensor_parallel_size,
            "pp_size": settings.pipeline_parallel_size,
            "ep_size": settings.moe_expert_parallel_size,
            "cp_size": settings.context_parallel_size,
            "world_size": settings.world_size,
            "gpus_per_node": settings.gpus_per_node,
            "max_batch_size": settings.max_batch_size,
            "max_num_tokens": settings.max_num_tokens,
            "scheduling_policy": settings.scheduler_config.capacity_scheduler_policy,
            "kv_cache_percentage": settings.kv_cache_config.free_gpu_memory_fraction,
            "issue_rate": metrics.issue_rate(done),
        },
        "request_info": {
            "num_requests": len(done),
            "avg_num_concurrent_requests": ratio(
                sum(m.latency for m in done), metrics.wall_time(done)
            ),
            "avg_input_length": ratio(sum(m.input_tokens for m in done), len(done)),
            "avg_output_length": ratio(sum(m.output_tokens for m in done), len(done)),
        },
        "performance": _performance(run),
        **({"streaming_metrics": _streaming(done)} if run.load.streaming else {}),
        "dataset": dataset_details(run.samples, run.dataset),
        "output_digest": metrics.output_digest(done),
        "failed_requests": [
            {"id": index, "place": run.samples[index].place, "error": error}
            for index, error in sorted(run.failures.items())
        ],
        "kv_cache": kv_cache_report(
            runtime, [run.samples[m.index] for m in done], run.scratch_tier
        ),
        "memory": {
            "weight_bytes": runtime.weight_bytes,
            "peak_bytes": max(r["peak_bytes"] for r in ranks),
            "gpu_peak_bytes": max(r["gpu_peak_bytes"] for r in ranks) if runtime.on_gpu else None,
        },
        "ranks": ranks,
        **({"profile": run.profile} if run.profile else {}),
        "benchmark": {
            "command": run.command,
            "concurrency": run.load.concurrency,
            "streaming": run.load.streaming,
            "duration_s": run.load.duration,
            "warmup": run.warmup,
            "sampling": run.load.params.model_dump(exclude={"max_tokens"}),
        },
        "settings": runtime.config.as_json(),
        "setting_origins": dict(runtime.config.origins),
        "not_applied": run.not_applied,
        "differing_defaults": _differing_defaults(run),
    }


def _text_of(run: Run, measurement: Measurement) -> str | None:
    tokenizer = run.runtime.model.tokenizer
    return tokenizer.decode(measurement.outputs[0]) if tokenizer else None


def build_outputs(run: Run) -> dict[int, str | None]:
    return {m.index: _text_of(run, m) for m in sorted(run.measurements, key=lambda m: m.index)}


def build_requests(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "id": m.index,
            "num_input_tokens": m.input_tokens,
            "num_cached_tokens": m.cached_tokens,
            "error_tokens": 0,
            "start_timestamp": m.start,
            "first_token_timestamp": m.first_token,
            "end_timestamp": m.end,
            "decode_iteration": max(map(len, m.outputs)) - 1,
            "num_total_output_tokens": m.output_tokens,
            "num_generated_tokens": m.output_tokens - 1,
            "generation_time": m.generation_time,
            "time_to_first_token": m.time_to_first_token,
            "intertoken_latency": m.time_per_output_token,
            "end_to_end_latency": m.latency,
            "output_token_throughput": m.output_rate,
            "generation_token_throughput": m.generation_rate,
            "output": _text_of(run, m),
            "output_tokens": [token for tokens in m.outputs for token in tokens],
        }
        for m in run.measurements
    ]
