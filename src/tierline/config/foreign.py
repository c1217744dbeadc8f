"""TensorRT-LLM's settings that Tierline knows by name but does not act on."""

from typing import Any, Literal

from pydantic import Field

from tierline.config.fields import Block, not_applied, noticed, refused

GPU_KERNELS = "it tunes TensorRT-LLM's own GPU kernels"
MANAGER = "it tunes TensorRT-LLM's own cache manager"
RUNTIME = "it tunes TensorRT-LLM's own runtime"
STATISTICS = "statistics come from /metrics, and the benchmark's --iteration_log and --request_json"
NO_MAMBA = "recurrent state is always float32, and is kept in the KV cache's blocks"
NO_ENCODER = "it tunes encoders, which no supported model has"
ONLY_ULYSSES = "it tunes another kind of context parallelism than Ulysses"
WHOLE_BLOCKS = "prefixes are reused in whole blocks"
FIXED_EXPERTS = "experts stay on the ranks that loaded them"

NO_DATA_PARALLEL = "every rank attends to all requests, so max_batch_size is for all ranks together"
NO_SLEEP = "sleep mode is not supported (shut the engine down)"
NO_CLUSTERS = "experts are spread by moe_expert_parallel_size and moe_tensor_parallel_size alone"
NO_LORA = "LoRA is not supported (merge the adapter into the checkpoint)"
NO_SPECULATION = "speculative decoding is set up with speculative_config"
NO_BEAMS = "beam search is not supported (n draws several samples)"
NO_IMAGES = "images, video and encoder models are not supported"
NO_RAY = "Tierline starts its own ranks (across hosts, see `tierline launch`)"
NO_HOOKS = "custom code in the engine is not supported"
NO_EXPORT = "traces and events are not exported, and /metrics has fixed buckets"
NO_SHARING = "moving weights or cache between processes is not supported"

Options = dict[str, Any] | None


class ForeignKvCacheFields(Block):
    enable_partial_reuse: bool = not_applied(True, WHOLE_BLOCKS)
    copy_on_partial_reuse: bool = not_applied(True, WHOLE_BLOCKS)
    disk_prefetch_num_reqs: int = not_applied(0, "a request's blocks load as it starts", ge=0)
    onboard_blocks: bool = not_applied(True, "a hit is always copied to the first tier")
    attention_dp_events_gather_period_ms: int = not_applied(5, MANAGER)
    iteration_stats_interval: int = not_applied(1, STATISTICS)
    use_kv_cache_manager_v2: bool | Literal["auto"] = not_applied("auto", MANAGER)
    max_util_for_resume: float = not_applied(0.95, MANAGER, ge=0, le=1)
    cross_kv_cache_fraction: float | None = not_applied(None, NO_ENCODER, ge=0, le=1)
    sink_token_length: int | None = not_applied(None, "TensorRT-LLM ignores it too")
    use_uvm: bool = not_applied(False, MANAGER)
    block_reuse_config: Options = not_applied(None, MANAGER)
    pool_ratio: list[float] | None = not_applied(None, MANAGER)
    avg_seq_len: int | None = not_applied(None, MANAGER)
    enable_swa_scratch_reuse: bool = not_applied(False, MANAGER)
    enable_kv_pool_rebalance: bool = not_applied(False, MANAGER)
    kv_cache_event_hash_algo: str | None = not_applied(None, MANAGER)
    fp8_context_mla_kv_len_cap: int | None = not_applied(None, GPU_KERNELS)
    mamba_state_config: Options = not_applied(None, NO_MAMBA)
    mamba_ssm_cache_dtype: str | None = not_applied(None, NO_MAMBA)
    mamba_ssm_stochastic_rounding: bool = not_applied(False, NO_MAMBA)
    mamba_ssm_philox_rounds: int | None = not_applied(None, NO_MAMBA)
    event_buffer_max_size: int = noticed(NO_EXPORT, 0)
    kv_events_config: Any = noticed(NO_EXPORT)

    max_attention_window: Any = refused(
        "layers have the windows that config.json gives them (see model_kwargs)"
    )


class ForeignSchedulerFields(Block):
    use_python_scheduler: bool = not_applied(False, "there is one scheduler")
    dynamic_batch_config: Options = not_applied(None, RUNTIME)

    context_chunking_policy: str | None = noticed(
        "max_step_time decides how prompts share a step", "FIRST_COME_FIRST_SERVED"
    )


class ForeignMoeFields(Block):
    backend: str = not_applied("AUTO", "it chooses among another engine's GPU kernels")
    disable_finalize_fusion: bool = not_applied(False, GPU_KERNELS)
    use_low_precision_moe_combine: bool = not_applied(False, GPU_KERNELS)

    load_balancer: Any = noticed(FIXED_EXPERTS)


class CpConfig(Block):
    tokens_per_block: int | None = not_applied(None, ONLY_ULYSSES)
    use_nccl_for_alltoall: bool = not_applied(True, ONLY_ULYSSES)
    fifo_version: int | None = not_applied(None, ONLY_ULYSSES)
    cp_anchor_size: int | None = not_applied(None, ONLY_ULYSSES)
    block_size: int | None = not_applied(None, ONLY_ULYSSES)

    # STAR is left out, since it approximates attention.
    cp_type: Literal["ULYSSES", "RING", "HELIX"] = noticed(
        "context parallelism is always Ulysses", "ULYSSES"
    )


class ForeignFields(Block):
    trust_remote_code: bool = not_applied(False, "a checkpoint's own code is never run")
    max_input_len: int | None = not_applied(None, "max_seq_len alone limits a prompt", gt=0)
    allreduce_strategy: str = not_applied("AUTO", GPU_KERNELS)
    disable_overlap_scheduler: bool = not_applied(False, RUNTIME)
    batch_wait_timeout_ms: float = not_applied(0, RUNTIME, ge=0)
    batch_wait_timeout_iters: int = not_applied(0, RUNTIME, ge=0)
    batch_wait_max_tokens_ratio: float = not_applied(0, RUNTIME, ge=0, le=1)
    enable_early_first_token_response: bool = not_applied(False, RUNTIME)
    sampler_type: str = not_applied("auto", RUNTIME)
    sampler_force_async_worker: bool = not_applied(False, RUNTIME)
    disable_flashinfer_sampling: bool = not_applied(False, GPU_KERNELS)
    enable_speculative_beam_history_d2h: bool = not_applied(False, GPU_KERNELS)
    attn_backend: str = not_applied("TRTLLM", GPU_KERNELS)
    torch_compile_config: Options = not_applied(None, GPU_KERNELS)
    prefill_cuda_graph_backend: str = not_applied("disabled", GPU_KERNELS)
    prefill_capture_num_tokens: Any = not_applied(None, GPU_KERNELS)
    enable_autotuner: bool = not_applied(True, GPU_KERNELS)
    nvfp4_gemm_config: Options = not_applied(None, GPU_KERNELS)
    enable_min_latency: bool = not_applied(False, GPU_KERNELS)
    use_cute_dsl_blockscaling_mm: bool = not_applied(False, GPU_KERNELS)
    use_cute_dsl_blockscaling_bmm: bool = not_applied(False, GPU_KERNELS)
    use_cute_dsl_bf16_bmm: bool = not_applied(False, GPU_KERNELS)
    use_cute_dsl_bf16_gemm: bool = not_applied(False, GPU_KERNELS)
    enable_low_latency_host_dispatch: bool = not_applied(False, GPU_KERNELS)
    enable_layerwise_nvtx_marker: bool = not_applied(False, GPU_KERNELS)
    layer_wise_benchmarks_config: Options = not_applied(None, GPU_KERNELS)
    enable_iter_perf_stats: bool = not_applied(False, STATISTICS)
    enable_iter_req_stats: bool = not_applied(False, STATISTICS)
    iter_stats_max_iterations: int | None = not_applied(None, STATISTICS)
    request_stats_max_iterations: int | None = not_applied(None, STATISTICS)
    max_stats_len: int = not_applied(1000, STATISTICS)
    perf_metrics_max_requests: int = not_applied(0, STATISTICS)
    telemetry_config: Options = not_applied(None, "Tierline sends no telemetry")
    num_postprocess_workers: int = not_applied(0, RUNTIME, ge=0)
    postprocess_tokenizer_dir: str | None = not_applied(None, RUNTIME)
    num_serve_frontends: int = not_applied(1, RUNTIME, gt=0)
    garbage_collection_gen0_threshold: int = not_applied(20000, RUNTIME)
    env_overrides: Options = not_applied(None, "set environment variables before Tierline starts")
    guided_decoding_backend: str | None = not_applied(
        None, "structured output always uses llguidance"
    )
    enable_resource_governor: bool = not_applied(False, RUNTIME)
    disable_mm_encoder: bool = not_applied(False, NO_ENCODER)
    encoder_max_batch_size: int | None = not_applied(None, NO_ENCODER)
    encoder_max_num_tokens: int | None = not_applied(None, NO_ENCODER)
    encoder_cuda_graph_config: Options = not_applied(None, NO_ENCODER)
    enable_encoder_decoder_mixed_cuda_graph: bool = not_applied(False, NO_ENCODER)

    cp_config: CpConfig | None = Field(default_factory=CpConfig)
    moe_cluster_parallel_size: int | None = noticed(NO_CLUSTERS, 1, -1)
    enable_attention_dp: bool = noticed(NO_DATA_PARALLEL, False)
    attention_dp_config: Any = noticed(NO_DATA_PARALLEL)
    enable_lm_head_tp_in_adp: bool = noticed(NO_DATA_PARALLEL, False)
    dwdp_config: Any = noticed(NO_DATA_PARALLEL)
    orchestrator_type: Any = noticed(NO_RAY)
    ray_placement_config: Any = noticed(NO_RAY)
    ray_worker_nsight_options: Any = noticed(NO_RAY)
    reorder_policy_config: Any = noticed("requests start in order of priority and arrival")
    kv_connector_config: Any = noticed(NO_SHARING)
    cache_transceiver_config: Any = noticed(NO_SHARING)
    peft_cache_config: Any = noticed(NO_LORA)
    return_perf_metrics: bool = noticed(STATISTICS, False)
    perf_metrics_output_dir: Any = noticed(STATISTICS)
    enable_energy_metrics: bool = noticed("energy is not measured", False)
    prometheus_metrics_config: Any = noticed(NO_EXPORT)
    otlp_traces_endpoint: Any = noticed(NO_EXPORT)
    sleep_config: Any = noticed(NO_SLEEP)
    mx_config: Any = noticed(NO_SHARING)
    gms_config: Any = noticed(NO_SHARING)
    multimodal_config: Any = noticed(NO_IMAGES)

    # Those of earlier versions, which have no plain successor.
    use_cuda_graph: bool = noticed("enforce_eager turns CUDA graphs off", True)
    enable_overlap_scheduler: bool | None = noticed(RUNTIME)
    mixed_sampler: bool | None = noticed(RUNTIME)
    enable_trtllm_sampler: bool | None = noticed(RUNTIME)
    torch_compile_enabled: bool = noticed(GPU_KERNELS, False)

    tokenizer_mode: str = refused("only tokenizer.json and GGUF are read", "auto", "hf")
    custom_tokenizer: Any = refused(NO_HOOKS)
    checkpoint_format: str | None = refused("only Hugging Face checkpoints are read", "HF")
    checkpoint_loader: Any = refused(NO_HOOKS)
    force_dynamic_quantization: bool = refused(
        "it quantises to FP8 as the model runs (see quantization)", False
    )
    max_beam_width: int = refused(NO_BEAMS, 1)
    ray_worker_extension_cls: Any = refused(NO_HOOKS)
    sparse_attention_config: Any = refused("sparse attention is not supported")
    kv_cache_compression_config: Any = refused("KV cache compression is not supported")
    enable_lora: bool = refused(NO_LORA, False)
    lora_config: Any = refused(NO_LORA)
    decoding_config: Any = refused(NO_SPECULATION)
    gather_generation_logits: bool = refused("logits are not returned (ask for logprobs)", False)
    batched_logits_processor: Any = refused(NO_HOOKS)
    post_processor_hook: Any = refused(NO_HOOKS)
    mm_encoder_only: bool = refused(NO_IMAGES, False)
    encode_only: bool = refused(NO_IMAGES, False)
