"""Every name that a setting goes by."""

from collections.abc import Iterator

from pydantic.fields import FieldInfo

from tierline.config.fields import Block, close_name, has_effect, meant_name, types_of
from tierline.config.settings import Settings

CACHE_BYTES = "kv_cache_config.cpu_kvcache_space_bytes"
GPU_CACHE_BYTES = "kv_cache_config.gpu_kvcache_space_bytes"
GPU_FRACTION = "kv_cache_config.free_gpu_memory_fraction"
GPU_UTILIZATION = "gpu_memory_utilization"
GPU_BYTES = "kv_cache_config.max_gpu_total_bytes"
HOST_BYTES = "kv_cache_config.host_cache_size"
MAX_TOKENS = "kv_cache_config.max_tokens"
DISK_PATH = "kv_cache_config.disk_cache_path"
DISK_BYTES = "kv_cache_config.disk_cache_size"
REMOTE_URL = "kv_cache_config.remote_cache_url"
OFFLOAD_PRIORITY = "kv_cache_config.secondary_offload_min_priority"
EXPERT_SIZES = ("moe_expert_parallel_size", "moe_tensor_parallel_size")


def _fields(block: type[Block], prefix: str = "") -> Iterator[tuple[str, FieldInfo, bool]]:
    for name, field in block.model_fields.items():
        inner = [t for t in types_of(field) if isinstance(t, type) and issubclass(t, Block)]
        yield prefix + name, field, bool(inner)
        if inner:
            yield from _fields(inner[0], f"{prefix}{name}.")


# Every setting by its dotted name, and the names of the blocks that hold them.
FIELDS = {name: field for name, field, is_block in _fields(Settings) if not is_block}
BLOCKS = [name for name, _, is_block in _fields(Settings) if is_block]

ALIASES = {
    # The tiers' flags.
    "cpu_kvcache_space_bytes": CACHE_BYTES,
    "host_cache_size": HOST_BYTES,
    "disk_cache_path": DISK_PATH,
    "disk_cache_size": DISK_BYTES,
    "remote_cache_url": REMOTE_URL,
    # vLLM's names.
    "hf_overrides": "model_kwargs",
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "block_size": "kv_cache_config.tokens_per_block",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_events_config": "kv_cache_config.kv_events_config",
    "cudagraph_capture_sizes": "cuda_graph_config.batch_sizes",
    "max_cudagraph_capture_size": "cuda_graph_config.max_batch_size",
    # TensorRT-LLM's flags, which its files use too.
    "hf_revision": "revision",
    "tool_parser": "tool_call_parser",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cp_size": "context_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "enable_chunked_context": "enable_chunked_prefill",
    "free_gpu_memory_fraction": GPU_FRACTION,
    "kv_cache_free_gpu_memory_fraction": GPU_FRACTION,
    "kv_cache_free_gpu_mem_fraction": GPU_FRACTION,
    # Its names in other versions.
    "kv_cache_config.cold_tier_offload_min_priority": OFFLOAD_PRIORITY,
    "cuda_graph_batch_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "cuda_graph_config.max_batch_size",
    "cuda_graph_padding_enabled": "cuda_graph_config.enable_padding",
    "cuda_graph_config.padding_enabled": "cuda_graph_config.enable_padding",
    "moe_backend": "moe_config.backend",
    "moe_max_num_tokens": "moe_config.max_num_tokens",
    "moe_load_balancer": "moe_config.load_balancer",
    "autotuner_enabled": "enable_autotuner",
}
_SPECULATION_ALIASES = {
    "method": "decoding_type",
    "model": "speculative_model",
    "speculative_model_dir": "speculative_model",
    "num_speculative_tokens": "max_draft_len",
    "prompt_lookup_max": "max_matching_ngram_size",
    "suffix_decoding_max_tree_depth": "max_matching_ngram_size",
    "disable_by_batch_size": "max_concurrency",
    "enable_global_pool": "is_public_pool",
}
ALIASES |= {
    f"speculative_config.{alias}": f"speculative_config.{key}"
    for alias, key in _SPECULATION_ALIASES.items()
}
# Names that set several settings. vLLM has one size for the cache, whichever device holds it.
SHORTHANDS = dict.fromkeys(
    ("kv_cache_memory_bytes", "kv_cache_config.kv_cache_memory_bytes"),
    (CACHE_BYTES, GPU_CACHE_BYTES),
)
# TensorRT-LLM has since moved this block's settings to the top level.
FORMER_BLOCK = "pytorch_backend_config"


def field_of(name: str) -> FieldInfo:
    """The declaration behind a setting's name, alias or shorthand."""
    return FIELDS[SHORTHANDS[name][0] if name in SHORTHANDS else ALIASES.get(name, name)]


_EFFECTS = {name: has_effect(field_of(name)) for name in (*FIELDS, *ALIASES, *SHORTHANDS)}
_EFFECTS |= {
    block: any(effect for name, effect in _EFFECTS.items() if name.startswith(f"{block}."))
    for block in BLOCKS
}


def meant_setting(name: str) -> str | None:
    """The setting that an unknown name probably stands for, if that has an effect."""
    typed_block, _, key = name.rpartition(".")
    block = close_name(typed_block, BLOCKS) if typed_block else ""
    if block is None:
        return None
    # Blocks share some keys, such as dtype, and the first wins a tie.
    names = sorted(_EFFECTS, key=lambda other: other.rpartition(".")[0] != block)
    meant = meant_name(key, {other: _EFFECTS[other] for other in names})
    return meant and ALIASES.get(meant, meant)
