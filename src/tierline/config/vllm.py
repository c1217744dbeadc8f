"""vLLM's arguments, and both servers' flags, that Tierline knows by name but does not act on."""

from typing import Any

from pydantic import field_validator

from tierline.config.fields import Block, noticed, refused
from tierline.config.foreign import (
    FIXED_EXPERTS,
    NO_ENCODER,
    NO_HOOKS,
    NO_IMAGES,
    NO_LORA,
    NO_RAY,
    NO_SHARING,
    NO_SLEEP,
    NO_SPECULATION,
)

_RUNTIME = "it tunes vLLM's own way of running a model"
_HOST_TIER = "kv_cache_config.host_cache_size sizes the host tier"
_ALWAYS = "the server always does that"
_SERVER = "it is an option of `tierline serve`, as a flag or in its --config file"
_TEXT_ONLY = "only text is generated"
_OVERRIDE = "config.json is overridden through model_kwargs"


class VllmFields(Block):
    device: Any = noticed("backend chooses the device", "auto")
    swap_space: Any = noticed(_HOST_TIER, 0)
    kv_offloading_size: Any = noticed(_HOST_TIER, 0)
    kv_offloading_backend: Any = noticed(_HOST_TIER)
    num_gpu_blocks_override: Any = noticed("kv_cache_memory_bytes sizes the first tier")
    cpu_offload_gb: float = noticed("weights are not offloaded", 0.0)
    distributed_executor_backend: Any = noticed(NO_RAY, "mp", "uni")
    ray_workers_use_nsight: bool = noticed(NO_RAY, False)
    data_parallel_size: int = refused("only `tierline serve` starts replicas", 1)
    enable_expert_parallel: bool = noticed("give the number of groups with --ep", False)
    enable_eplb: bool = noticed(FIXED_EXPERTS, False)
    eplb_config: Any = noticed(FIXED_EXPERTS)
    kv_transfer_config: Any = noticed(NO_SHARING)
    enable_sleep_mode: bool = noticed(NO_SLEEP, False)
    hf_token: Any = noticed("set HF_TOKEN, which other users cannot see")
    code_revision: Any = noticed("a checkpoint's own code is never run")
    disable_log_stats: bool = noticed("statistics are in /metrics, and never in the log", False)
    max_loras: Any = noticed(NO_LORA)
    max_cpu_loras: Any = noticed(NO_LORA)
    max_lora_rank: Any = noticed(NO_LORA)
    limit_mm_per_prompt: Any = noticed(NO_ENCODER)
    mm_processor_kwargs: Any = noticed(NO_ENCODER)
    mm_processor_cache_gb: Any = noticed(NO_ENCODER)
    allowed_local_media_path: Any = noticed(NO_ENCODER, "")
    language_model_only: bool = noticed(_TEXT_ONLY, True)
    compilation_config: Any = noticed(_RUNTIME)
    optimization_level: Any = noticed(_RUNTIME)
    performance_mode: Any = noticed(_RUNTIME)
    max_seq_len_to_capture: Any = noticed(_RUNTIME)
    attention_backend: Any = noticed(_RUNTIME)
    all2all_backend: Any = noticed(_RUNTIME)
    model_impl: Any = noticed(_RUNTIME, "auto")
    prefix_caching_hash_algo: Any = noticed(_RUNTIME)
    max_parallel_loading_workers: Any = noticed(_RUNTIME)
    safetensors_load_strategy: Any = noticed(_RUNTIME)
    model_loader_extra_config: Any = noticed(_RUNTIME)
    use_tqdm_on_load: bool | None = noticed(_RUNTIME)
    async_scheduling: bool = noticed(_RUNTIME, False)
    enable_dbo: bool = noticed(_RUNTIME, False)
    disable_async_output_proc: bool = noticed(_RUNTIME, False)
    disable_cascade_attn: bool = noticed(_RUNTIME, True)
    disable_custom_all_reduce: bool = noticed(_RUNTIME, False)
    disable_hybrid_kv_cache_manager: bool = noticed(_RUNTIME, False)

    served_model_name: Any = noticed(_SERVER)
    max_logprobs: Any = noticed(_SERVER)
    api_server_count: int = noticed("one process serves", 1)
    root_path: Any = noticed(_SERVER, "")
    uvicorn_log_level: Any = noticed("--log_level sets what is logged")
    max_log_len: Any = noticed("prompts are never logged")
    enable_log_requests: bool | None = noticed(
        "a request has a line unless --disable_log_requests is given, and prompts are never logged"
    )
    enable_auto_tool_choice: bool = noticed(_ALWAYS, True)
    enable_prompt_tokens_details: bool = noticed(_ALWAYS, True)
    enable_request_id_headers: bool = noticed(_ALWAYS, True)
    disable_fastapi_docs: bool = noticed(_ALWAYS, True)
    disable_frontend_multiprocessing: bool = noticed(_ALWAYS, True)

    task: str = refused(_TEXT_ONLY, "auto", "generate")
    runner: str = refused(_TEXT_ONLY, "auto", "generate")
    convert: str = refused(_TEXT_ONLY, "auto", "none")
    pooler_config: Any = refused(_TEXT_ONLY)
    enable_prompt_embeds: bool = refused("a prompt is text or token ids", False)
    enable_mm_embeds: bool = refused(NO_IMAGES, False)
    config_format: str = refused("only Hugging Face and GGUF configs are read", "auto", "hf")
    hf_config_path: Any = refused(_OVERRIDE)
    rope_scaling: Any = refused(_OVERRIDE)
    rope_theta: Any = refused(_OVERRIDE)
    disable_sliding_window: bool = refused(_OVERRIDE, False)
    logprobs_mode: str = refused("log-probabilities are the model's own", "raw_logprobs")
    logits_processors: Any = refused(NO_HOOKS)
    worker_cls: Any = refused(NO_HOOKS, "auto")
    lora_modules: Any = refused(NO_LORA)
    num_speculative_tokens: Any = refused(NO_SPECULATION)
    chat_template_content_format: str = refused(
        "a template gets content as a string", "auto", "string"
    )

    @field_validator("hf_token")
    @classmethod
    def _drop_secret(cls, value: Any) -> Any:
        """Settings go into reports. True asks for the saved token, which is always used."""
        return None if value is None or value is True else "(hidden)"
