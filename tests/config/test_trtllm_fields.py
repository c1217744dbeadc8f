"""Each field of TensorRT-LLM's TorchLlmArgs is applied, noticed or refused."""

import pytest

from tierline import InputError
from tierline.config.fields import Support, off_values_of, support_of
from tierline.config.resolve import FIELDS, from_text, resolve
from tierline.config.vllm import VllmFields

# Each with a value that is not its default. What the applied ones do is tested where they act.
APPLIED = """
model=a/b tokenizer=a/b skip_tokenizer_init=true dtype=float16 revision=v1 tokenizer_revision=v1
model_kwargs={a:1} load_format=DUMMY generation_config=auto backend=pytorch max_batch_size=3
max_num_tokens=3 max_seq_len=3 enable_chunked_prefill=false stream_interval=3 print_iter_log=true
tensor_parallel_size=2 pipeline_parallel_size=2 context_parallel_size=2 pp_partition=[2]
moe_tensor_parallel_size=1 moe_expert_parallel_size=1 gpus_per_node=4 reasoning_parser=qwen3
kv_cache_config: free_gpu_memory_fraction=0.5 max_gpu_total_bytes=1GiB
cuda_graph_config: batch_sizes=[1,2] max_batch_size=3 enable_padding=false
kv_cache_config: enable_block_reuse=false max_tokens=64 tokens_per_block=64 dtype=FLOAT16
kv_cache_config: host_cache_size=1GiB disk_cache_size=2GiB disk_cache_path=b
kv_cache_config: secondary_offload_min_priority=3
moe_config: max_num_tokens=3
scheduler_config: capacity_scheduler_policy=guaranteed_no_evict enable_prefix_aware_scheduling=false
scheduler_config: waiting_queue_policy=priority
"""
NOTICED = """
trust_remote_code=true max_input_len=3 allreduce_strategy=NCCL
disable_overlap_scheduler=true batch_wait_timeout_ms=1.5 batch_wait_timeout_iters=3
batch_wait_max_tokens_ratio=0.5 enable_early_first_token_response=true sampler_type=TorchSampler
sampler_force_async_worker=true disable_flashinfer_sampling=true attn_backend=FLASHINFER
enable_speculative_beam_history_d2h=true torch_compile_config={a:1} enable_autotuner=false
prefill_cuda_graph_backend=piecewise prefill_capture_num_tokens=[64] nvfp4_gemm_config={a:1}
enable_min_latency=true use_cute_dsl_blockscaling_mm=true use_cute_dsl_blockscaling_bmm=true
use_cute_dsl_bf16_bmm=true use_cute_dsl_bf16_gemm=true enable_low_latency_host_dispatch=true
enable_layerwise_nvtx_marker=true layer_wise_benchmarks_config={a:1} enable_iter_perf_stats=true
enable_iter_req_stats=true iter_stats_max_iterations=3 request_stats_max_iterations=3
max_stats_len=3 perf_metrics_max_requests=3 telemetry_config={a:1} num_postprocess_workers=3
postprocess_tokenizer_dir=a num_serve_frontends=3 garbage_collection_gen0_threshold=3
env_overrides={a:1} enable_resource_governor=true disable_mm_encoder=true encoder_max_batch_size=3
encoder_max_num_tokens=3 encoder_cuda_graph_config={a:1}
enable_encoder_decoder_mixed_cuda_graph=true
kv_cache_config: enable_partial_reuse=false
kv_cache_config: copy_on_partial_reuse=false use_uvm=true
kv_cache_config: attention_dp_events_gather_period_ms=3 iteration_stats_interval=3 avg_seq_len=3
kv_cache_config: disk_prefetch_num_reqs=3 use_kv_cache_manager_v2=true max_util_for_resume=0.5
kv_cache_config: cross_kv_cache_fraction=0.5 sink_token_length=3
kv_cache_config: onboard_blocks=false block_reuse_config={a:1} pool_ratio=[1]
kv_cache_config: enable_swa_scratch_reuse=true enable_kv_pool_rebalance=true
kv_cache_config: kv_cache_event_hash_algo=a fp8_context_mla_kv_len_cap=3
kv_cache_config: mamba_ssm_stochastic_rounding=true mamba_state_config={a:1}
kv_cache_config: mamba_ssm_philox_rounds=3 mamba_ssm_cache_dtype=float32
guided_decoding_backend=xgrammar
cuda_graph_config: mode=encode
cp_config: tokens_per_block=32 use_nccl_for_alltoall=false fifo_version=2 cp_anchor_size=3
cp_config: block_size=3
moe_config: backend=CUTLASS disable_finalize_fusion=true use_low_precision_moe_combine=true
scheduler_config: use_python_scheduler=true dynamic_batch_config={a:1}
"""
# Features that change no answer. They get a notice unless they are off.
LACKING = """
moe_cluster_parallel_size=2 enable_attention_dp=true attention_dp_config={a:1} dwdp_config={a:1}
enable_lm_head_tp_in_adp=true orchestrator_type=ray ray_placement_config={a:1}
ray_worker_nsight_options={a:1} reorder_policy_config={a:1} kv_connector_config={a:1}
cache_transceiver_config={a:1} peft_cache_config={a:1} return_perf_metrics=true
enable_energy_metrics=true perf_metrics_output_dir=a prometheus_metrics_config={a:1}
otlp_traces_endpoint=a sleep_config={a:1} mx_config={a:1} gms_config={a:1} multimodal_config={a:1}
use_cuda_graph=false enable_overlap_scheduler=true mixed_sampler=true enable_trtllm_sampler=true
torch_compile_enabled=true load_format=gms
kv_cache_config: event_buffer_max_size=3 kv_events_config={a:1}
moe_config: load_balancer=a
cp_config: cp_type=RING cp_type=helix
scheduler_config: capacity_scheduler_policy=STATIC_BATCH context_chunking_policy=EQUAL_PROGRESS
"""
REFUSED = """
tokenizer_mode=slow custom_tokenizer=a checkpoint_format=mistral checkpoint_loader=a
load_format=vision_only max_beam_width=2 ray_worker_extension_cls=a
sparse_attention_config={a:1} kv_cache_compression_config={a:1}
enable_lora=true lora_config={a:1} decoding_config={a:1}
gather_generation_logits=true batched_logits_processor=a
post_processor_hook=a force_dynamic_quantization=true
mm_encoder_only=true encode_only=true
kv_cache_config: dtype=nvfp4 max_attention_window=[64]
cp_config: cp_type=STAR
backend=tensorrt backend=_autodeploy
"""


def cases(table):
    for words in map(str.split, table.strip().splitlines()):
        block = words.pop(0).replace(":", ".") if words[0].endswith(":") else ""
        yield from (block + word.replace(":", ": ") for word in words)


def name_of(case):
    return case.partition("=")[0]


@pytest.mark.parametrize("case", list(cases(APPLIED)))
def test_applied(case):
    needed = []
    if "disk_cache" in case or "offload" in case:
        needed = from_text("kv_cache_config={disk_cache_path: a, disk_cache_size: 1GiB}")
    config = resolve([*needed, *from_text(case)])
    assert config.value(name_of(case)) != resolve(needed).value(name_of(case))
    assert support_of(FIELDS[name_of(case)]) is Support.APPLIED
    assert config.not_applied() == {}


@pytest.mark.parametrize("case", list(cases(NOTICED)))
def test_noticed_once(make_llm, caplog, case):
    [assignment] = from_text(case)
    make_llm(**{assignment.name: assignment.value})
    assert caplog.text.count(f"{name_of(case)} is not applied: ") == 1


@pytest.mark.parametrize("case", list(cases(LACKING)))
def test_noticed_unless_off(case):
    name = name_of(case)
    assert list(resolve(from_text(case)).not_applied()) == [name]
    for off in ["null", *off_values_of(FIELDS[name])]:
        assert resolve(from_text(f"{name}={off}")).not_applied() == {}


@pytest.mark.parametrize("case", list(cases(REFUSED)))
def test_refused_unless_off(case):
    name = name_of(case)
    with pytest.raises(InputError, match=f"^--set: {name} cannot be "):
        resolve(from_text(case))
    for off in ["null", *off_values_of(FIELDS[name])]:
        assert resolve(from_text(f"{name}={off}")).not_applied() == {}


def test_the_tables_cover_every_setting_but_our_own_and_vllms():
    tables = APPLIED, NOTICED, LACKING, REFUSED
    listed = {name_of(case) for table in tables for case in cases(table)}
    listed |= {name for name in FIELDS if name.startswith("speculative_config.")}  # tested apart
    assert set(FIELDS) - listed - set(VllmFields.model_fields) == {
        "override_generation_config",
        "tool_call_parser",
        "compute_precision",
        "deploy",
        "download_dir",
        "enforce_eager",
        "gpu_memory_utilization",
        "kernel_target",
        "kv_cache_config.cpu_kvcache_space_bytes",
        "kv_cache_config.gpu_kvcache_space_bytes",
        "kv_cache_config.mamba_state_cache_interval",
        "kv_cache_config.remote_cache_url",
        "long_prefill_token_threshold",
        "max_step_time",
        "num_threads",
        "quantization",
        "scheduling_policy",
        "seed",
    }
