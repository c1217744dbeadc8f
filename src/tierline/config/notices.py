"""Which values have no effect, and why. Each function yields names with their reasons."""

import os
from collections.abc import Iterator

from tierline.config.names import (
    CACHE_BYTES,
    DISK_BYTES,
    DISK_PATH,
    EXPERT_SIZES,
    GPU_BYTES,
    GPU_CACHE_BYTES,
    GPU_FRACTION,
    GPU_UTILIZATION,
    HOST_BYTES,
    OFFLOAD_PRIORITY,
    REMOTE_URL,
)
from tierline.config.settings import Settings

Reasons = Iterator[tuple[str, str]]

NATIVE_EXPERT_TOKENS = 512  # the native backend runs a step in passes of this many tokens
_STATE_INTERVAL = "kv_cache_config.mamba_state_cache_interval"
_EXPERT_TOKENS = "moe_config.max_num_tokens"
_GRAPHS = [
    f"cuda_graph_config.{key}" for key in ("batch_sizes", "max_batch_size", "enable_padding")
]

# Choices that we lack and that change no answer. By setting: these, what is used instead, and why.
STAND_INS = {
    "load_format": (
        ("gms", "runai_streamer", "fastsafetensors"),
        "auto",
        "Tierline reads the checkpoint with its own loader",
    ),
    "scheduler_config.capacity_scheduler_policy": (
        ("static_batch",),
        "GUARANTEED_NO_EVICT",
        "requests always join a running batch",
    ),
}


def _each(reason: str, *names: str) -> Reasons:
    return ((name, reason) for name in names)


def _is_folder(name: str | None) -> bool:
    # Unlike pathlib, these raise nothing for a name that cannot be a path.
    return os.path.isdir(os.path.expanduser(name or ""))  # noqa: PTH111, PTH112


def idle_for_model(settings: Settings, has_experts: bool, has_state: bool) -> Reasons:
    if not has_state:
        yield _STATE_INTERVAL, "the model has no recurrent layers"
    if not has_experts:
        sizes = (name for name in EXPERT_SIZES if (getattr(settings, name) or 1) > 1)
        yield from _each("the model has no experts", *sizes, _EXPERT_TOKENS)
    if settings.rounding and settings.dtype != "auto":
        yield "dtype", "quantization decides how the weights are stored"
    elif settings.compute_precision == "half" and settings.dtype != "auto":
        yield "dtype", "compute_precision is half, which stores the weights as int16"
    if settings.rounding and settings.kv_cache_config.dtype in ("float16", "float32", "fp8"):
        in_floats = "the weights are quantised, and a floating-point KV cache is read in float32"
        if settings.compute_precision == "half":
            yield "compute_precision", in_floats
    local_tokenizer = _is_folder(settings.tokenizer or settings.model)
    if settings.skip_tokenizer_init:
        yield from _each("skip_tokenizer_init is set", "tokenizer", "tokenizer_revision")
    elif local_tokenizer:
        yield "tokenizer_revision", "the tokenizer is in a local folder"
    if _is_folder(settings.model) and (local_tokenizer or settings.skip_tokenizer_init):
        yield "download_dir", "the model is a local folder, so nothing is downloaded"


def idle_for_cache(settings: Settings) -> Reasons:
    cache = settings.kv_cache_config
    if not cache.enable_block_reuse:
        no_reuse = "kv_cache_config.enable_block_reuse is off"
        yield from _each(no_reuse, DISK_PATH, REMOTE_URL, OFFLOAD_PRIORITY, _STATE_INTERVAL)
        yield "speculative_config.is_public_pool", no_reuse
        preempts = settings.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION"
        if cache.host_cache_size and not preempts:  # or it would hold preempted requests' blocks
            yield HOST_BYTES, f"{no_reuse}, and GUARANTEED_NO_EVICT preempts no request"
        if settings.scheduler_config.enable_prefix_aware_scheduling:
            yield "scheduler_config.enable_prefix_aware_scheduling", no_reuse
    if not cache.disk_cache_size:
        yield DISK_PATH, f"{DISK_BYTES} is 0"
        if not (cache.host_cache_size or cache.remote_cache_url):
            yield OFFLOAD_PRIORITY, "there is no tier below the first"


def idle_for_steps(settings: Settings) -> Reasons:
    if not settings.enable_chunked_prefill:
        whole = "enable_chunked_prefill is off, so a prompt takes one step"
        yield from _each(whole, "max_step_time", "long_prefill_token_threshold")
    if speculation := settings.speculative_config:
        yield from ((f"speculative_config.{key}", reason) for key, reason in speculation.idle())


def idle_on_device(settings: Settings, gpu: bool) -> Reasons:
    if settings.backend == "pytorch":
        yield "kernel_target", "it chooses the native backend's kernels"
    elif not gpu and (settings.moe_config.max_num_tokens or 0) > NATIVE_EXPERT_TOKENS:
        yield _EXPERT_TOKENS, f"the native backend takes at most {NATIVE_EXPERT_TOKENS} at once"
    shares = GPU_FRACTION, GPU_UTILIZATION
    if gpu:
        yield "num_threads", "the model runs on a GPU"
        yield CACHE_BYTES, f"the first tier is on a GPU; {GPU_CACHE_BYTES} sizes that"
        if settings.kv_cache_config.gpu_kvcache_space_bytes:
            yield from _each(f"{GPU_CACHE_BYTES} gives the exact size", *shares)
        if settings.enforce_eager:
            yield from _each("enforce_eager is set", *_GRAPHS)
    else:
        on_cpu = "the model runs on the CPU"
        yield from _each(on_cpu, "gpus_per_node", "enforce_eager", *_GRAPHS)
        sized = f"{on_cpu}, where {CACHE_BYTES} sizes the first tier"
        yield from _each(sized, *shares, GPU_BYTES, GPU_CACHE_BYTES)
