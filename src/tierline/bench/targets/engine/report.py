"""The sections of a report that describe Tierline's own engine."""

import platform
from typing import Any

import psutil

from tierline import __version__, machine
from tierline.config.resolve import CACHE_BYTES, DEFAULT
from tierline.config.sizes import GIB
from tierline.runtime import Loaded, Runtime, Stats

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


def _ranks(loaded: Loaded, stats: Stats) -> list[dict[str, Any]]:
    return [
        {
            "rank": rank,
            "host": worker.host,
            "layers": worker.layers,
            "kernel_target": worker.needs.kernels,
            "gpu": gpu._asdict() if (gpu := worker.needs.gpu) else None,
            "threads": worker.placement.threads,
            "cpus": list(worker.placement.cpus) or None,
            "weight_bytes": worker.needs.weight_bytes,
            "block_bytes": worker.needs.block_bytes,
            "peak_bytes": peak.host_bytes,
            "gpu_peak_bytes": peak.gpu_bytes if gpu else None,
        }
        for rank, (worker, peak) in enumerate(zip(loaded.workers, stats.peaks, strict=True))
    ]


def _machine(loaded: Loaded) -> dict[str, Any]:
    gpu = loaded.workers[0].needs.gpu
    return {
        "name": gpu.name if gpu else machine.processor_name(),
        "memory.total": (gpu.bytes if gpu else psutil.virtual_memory().total) / GIB,
        "clocks.mem": None,
        "architecture": platform.machine(),
        "cpus": len(machine.allowed_cpus()),
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
    }


def _differing_defaults(loaded: Loaded, command: str) -> dict[str, Any]:
    config = loaded.config
    return {
        name: {"tierline": config.value(name), "trtllm_bench": theirs}
        for name, theirs in (_TRTLLM_DEFAULTS | _TRTLLM_DEFAULTS_BY_COMMAND[command]).items()
        if config.origin(name).startswith(DEFAULT)
        and not (loaded.on_gpu and name in ("backend", CACHE_BYTES))
    }


def engine_sections(runtime: Runtime, command: str) -> dict[str, Any]:
    loaded = runtime.loaded
    settings, ranks = loaded.settings, _ranks(loaded, runtime.stats())
    return {
        "engine": {
            "revision": runtime.model.repository.revision,
            "version": __version__,
            "backend": "Pytorch" if settings.backend == "pytorch" else settings.backend,
            "dtype": loaded.dtype,
            "kv_cache_dtype": loaded.cache_dtype,
            "quantization": runtime.loaded.quantization,
            "compute_precision": settings.compute_precision,
        },
        "machine": _machine(loaded),
        "startup_metrics": {"load_time_s": loaded.load_seconds},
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
            "kv_cache_percentage": loaded.free_gpu_memory_fraction,
        },
        "memory": {
            "weight_bytes": loaded.weight_bytes,
            "peak_bytes": max(r["peak_bytes"] for r in ranks),
            "gpu_peak_bytes": max(r["gpu_peak_bytes"] for r in ranks) if loaded.on_gpu else None,
        },
        "ranks": ranks,
        "settings": loaded.config.as_json(),
        "setting_origins": dict(loaded.config.origins),
        "differing_defaults": _differing_defaults(loaded, command),
    }
