"""Every setting that Tierline applies. Flags, YAML, the schema and the docs derive from these."""

import math
import os
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from tierline.config.fields import Block, not_applied, setting
from tierline.config.foreign import (
    ForeignFields,
    ForeignKvCacheFields,
    ForeignMoeFields,
    ForeignSchedulerFields,
)
from tierline.config.parsers import ReasoningParser, ToolCallParser
from tierline.config.sizes import GIB, Size
from tierline.config.speculation import SpeculativeConfig
from tierline.config.step_time import parse_step_time
from tierline.config.vllm import VllmFields
from tierline.errors import InputError, shown

CACHE_SPACE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"
DEFAULT_CACHE_BYTES = 4 * GIB
_MAX_COUNT = 1 << 30
_MAX_RANKS = 4096
_DTYPE_NAMES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "fp8_e4m3": "fp8",
}
# vLLM names some of its kernels, where only the format matters here.
_METHOD_NAMES = {"awq_marlin": "awq", "gptq_marlin": "gptq", "modelopt_fp4": "modelopt"}
_ROUNDINGS = "int8", "int4"


def cache_bytes_from_environment() -> int | None:
    """None where the variable is unset, empty or 0."""
    text = os.environ.get(CACHE_SPACE_VARIABLE, "").strip()
    try:
        gibibytes = float(text or 0)
    except ValueError:
        gibibytes = math.nan
    if not 0 <= gibibytes < 1 << 32:
        raise InputError(
            f"{CACHE_SPACE_VARIABLE} cannot be {shown(text)}: give a number of GiB, such as 4 or"
            " 0.5, or unset it"
        )
    return max(1, int(gibibytes * GIB)) if gibibytes else None


def _dtype_name(value: Any) -> Any:
    name = str(value).lower().removeprefix("torch.")
    return value if value is None else _DTYPE_NAMES.get(name, name)


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class KvCacheConfig(ForeignKvCacheFields):
    cpu_kvcache_space_bytes: Size = Field(
        default_factory=lambda: cache_bytes_from_environment() or DEFAULT_CACHE_BYTES,
        description=f"Memory for the first tier on the CPU. Defaults to {CACHE_SPACE_VARIABLE} GiB,"
        " or else to 4 GiB or as much of that as is free.",
    )
    gpu_kvcache_space_bytes: Size | None = setting(
        None,
        "The exact size of the first tier on each GPU. It overrides free_gpu_memory_fraction and"
        " gpu_memory_utilization. 0 leaves the size to those.",
    )
    free_gpu_memory_fraction: float = setting(
        0.9,
        "The share of free GPU memory that the first tier gets. Free memory is measured after"
        " loading the weights and running the largest step.",
        ge=0,
        le=1,
    )
    max_gpu_total_bytes: Size = setting(0, "Caps the first tier on each GPU. 0 is no cap.")
    max_tokens: int | None = setting(
        None, "Caps the first tier at this many tokens, and the host tier too.", gt=0
    )
    host_cache_size: Size | None = setting(
        None, "The size of the host tier, which keeps what the first tier evicts. 0 turns it off."
    )
    disk_cache_path: str | None = setting(
        None,
        "The folder of the disk tier, whose blocks outlive the process.",
        min_length=1,
        pattern="^[^\\x00]*$",
    )
    disk_cache_size: Size | None = setting(
        None, "The disk tier's size limit, for all models and processes together. 0 turns it off."
    )
    remote_cache_url: str | None = setting(
        None,
        "The Valkey or Redis store of the remote tier, whose blocks replicas share: redis://HOST,"
        " rediss://HOST or unix:///PATH.",
        repr=False,
    )
    secondary_offload_min_priority: int = setting(
        30, "Blocks of a lower priority stay out of the tiers below the first.", ge=0, le=100
    )
    tokens_per_block: int = setting(
        32, "How many tokens a KV cache block holds. It must be a power of two.", ge=2, le=4096
    )
    mamba_state_cache_interval: int | None = setting(
        None,
        "For models with recurrent layers, the most tokens between two saved states, rounded down"
        " to whole blocks. The default is 2,048 to 8,192, and larger for a larger state.",
        ge=0,
    )
    enable_block_reuse: bool = setting(
        True, "Turn on prefix caching, which reuses the blocks of a prefix that was seen before."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32", "int8", "fp8"] = setting(
        "auto",
        "The type in which keys and values are stored. On the native backend, auto means float16,"
        " or int16 if compute_precision is half. On PyTorch it means the weights' type. bfloat16 is"
        " only for PyTorch, and int8 only for the native backend. fp8 is E4M3, with the"
        " checkpoint's scales if it has any.",
    )

    _name_dtype = field_validator("dtype", mode="before")(_dtype_name)
    _accept_paths = field_validator("disk_cache_path", mode="before")(_path_text)

    @field_validator("tokens_per_block")
    @classmethod
    def _check_power_of_two(cls, value: int) -> int:
        if value & (value - 1):
            raise ValueError("it should be a power of two, such as 16 or 32")
        return value


class SchedulerConfig(ForeignSchedulerFields):
    capacity_scheduler_policy: Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"] = setting(
        "MAX_UTILIZATION",
        "MAX_UTILIZATION starts a request when its prompt fits, and preempts a request"
        " when blocks run out. GUARANTEED_NO_EVICT starts it only when its whole output fits too.",
    )
    enable_prefix_aware_scheduling: bool = setting(
        True, "Hold a request back while another is computing a prefix that it can reuse."
    )
    waiting_queue_policy: Literal["fcfs", "priority"] = setting(
        "fcfs", "priority here has the effect that it has in scheduling_policy."
    )


class MoeConfig(ForeignMoeFields):
    max_num_tokens: int | None = setting(
        None, "The most tokens that go through the experts at once.", gt=0, le=_MAX_COUNT
    )


class CudaGraphConfig(Block):
    batch_sizes: list[PositiveInt] | None = setting(
        None, "The batch sizes whose decode steps are captured as CUDA graphs."
    )
    max_batch_size: int = setting(
        0,
        "The largest batch size that gets a graph, if batch_sizes is not given. 0 means the"
        " engine's max_batch_size.",
        ge=0,
    )
    enable_padding: bool = setting(True, "Pad a batch up to the next size that has a graph.")
    mode: str = not_applied("decode", "only generation steps are captured")

    @model_validator(mode="after")
    def _check_sizes_agree(self) -> Self:
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError("max_batch_size should equal the largest of batch_sizes")
        return self


class Settings(VllmFields, ForeignFields):
    model: str | None = setting(
        None,
        "A Hugging Face model name, a local folder, a GGUF file, or `name:QUANT` for a GGUF file"
        " there.",
    )
    revision: str | None = setting(None, "The model's branch, tag or commit on the hub.")
    tokenizer: str | None = setting(None, "A name or folder to take the tokenizer from instead.")
    tokenizer_revision: str | None = setting(None, "The tokenizer's branch, tag or commit.")
    skip_tokenizer_init: bool = setting(False, "Load no tokenizer, and work on token ids alone.")
    download_dir: str | None = setting(None, "Where downloads go, in place of the hub's cache.")
    model_kwargs: dict[str, Any] | None = setting(None, "Values that override config.json's.")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = setting(
        "auto", "dummy makes seeded random weights, and needs only config.json."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto",
        "The type in which weights are stored. On PyTorch, activations use it too. auto keeps the"
        " checkpoint's type. A quantised checkpoint's codes are kept, unless this is float32.",
    )
    quantization: (
        Literal[
            "int8", "int4", "awq", "compressed-tensors", "fp8", "gguf", "gptq", "modelopt", "mxfp4"
        ]
        | None
    ) = setting(
        None,
        "int8 or int4 quantises the weights as they load, on the native backend. A checkpoint's own"
        " quantisation needs no setting, and the other values only check that it is the one named.",
    )
    compute_precision: Literal["full", "half"] = setting(
        "full",
        "half makes the native backend multiply 16-bit integers where full multiplies float32, in"
        " linear layers and in attention. It is faster on most x86-64 processors, and as"
        " reproducible.",
    )
    generation_config: Literal["trtllm", "vllm", "auto"] = setting(
        "trtllm",
        "auto takes sampling defaults from generation_config.json; the others take only its end"
        " tokens.",
    )
    override_generation_config: dict[str, Any] | None = setting(
        None,
        'Sampling defaults that win over those, such as {"temperature": 0.6}. max_new_tokens is the'
        " default of max_tokens.",
    )
    tool_call_parser: ToolCallParser = setting(
        "auto", "The format of the model's tool calls. auto finds it in the checkpoint's templates."
    )
    reasoning_parser: ReasoningParser = setting(
        "auto", "The format of its reasoning, likewise. With none, reasoning stays in the answer."
    )
    seed: int | None = setting(
        None, "Seeds dummy weights, and requests that have no seed of their own.", ge=0
    )

    backend: Literal["auto", "native", "pytorch"] = setting(
        "auto",
        "The code that computes the model. auto chooses pytorch if PyTorch sees a CUDA device, and"
        " otherwise native.",
    )
    enforce_eager: bool = setting(False, "Use no CUDA graphs, like `cuda_graph_config: null`.")
    gpu_memory_utilization: float | None = setting(
        None,
        "The share of a GPU's total memory that the weights, the largest step and the first tier"
        " may use. If free_gpu_memory_fraction is given too, the smaller cache size is used.",
        ge=0,
        le=1,
    )
    num_threads: int | None = setting(
        None,
        "How many compute threads each rank runs. Defaults to its share of the physical cores that"
        " the affinity mask and the cgroup quota allow.",
        gt=0,
        le=1024,
    )
    kernel_target: Literal[
        "auto", "avx512_vnni", "avx512", "avx2", "neon_i8mm", "neon_dot", "neon", "scalar"
    ] = setting(
        "auto",
        "The instruction set of the native backend's kernels. auto takes the fastest. All give the"
        " same results.",
    )

    tensor_parallel_size: int = setting(
        1, "How many ranks (worker processes) split each layer's weights.", gt=0, le=_MAX_RANKS
    )
    pipeline_parallel_size: int = setting(
        1, "How many pipeline stages the layers are divided into.", gt=0, le=_MAX_RANKS
    )
    context_parallel_size: int = setting(
        1,
        "How many ranks split the tokens of a step. In attention, they split the heads.",
        gt=0,
        le=_MAX_RANKS,
    )
    moe_expert_parallel_size: int | None = setting(
        None, "How many groups of a stage's tp x cp ranks the experts are divided among.", gt=0
    )
    moe_tensor_parallel_size: int | None = setting(
        None, "How many ranks split each expert. Defaults to tp x cp / ep.", gt=0
    )
    gpus_per_node: int | None = setting(
        None,
        "How many of a host's GPUs its ranks may use. Defaults to one for each rank.",
        gt=0,
    )
    pp_partition: list[PositiveInt] | None = setting(
        None,
        "How many layers each pipeline stage has. By default the last stage has fewer, since it"
        " also computes the output layer.",
    )

    max_batch_size: int = setting(256, "The most requests that run at once.", gt=0, le=_MAX_COUNT)
    max_num_tokens: int = setting(2048, "The most tokens in one step.", gt=0, le=_MAX_COUNT)
    max_seq_len: int | None = setting(
        None,
        "The most tokens in a prompt and its output. Defaults to the model's context, lowered to"
        " what the cache holds.",
        ge=2,
        le=_MAX_COUNT,
    )
    enable_chunked_prefill: bool = setting(True, "Spread a long prompt over several steps.")
    max_step_time: str = setting(
        "auto",
        "How long a step may take while any request is generating: a time such as 100ms, or a"
        " multiple of a step that only generates, such as 6x. It also lets short prompts overtake"
        " long ones. auto means 5x in the server, and off elsewhere.",
    )
    long_prefill_token_threshold: int = setting(
        0, "The most tokens of one prompt in a step. 0 is no limit.", ge=0, le=_MAX_COUNT
    )
    scheduling_policy: Literal["fcfs", "priority"] = setting(
        "fcfs",
        "priority lets requests have a priority. Lower numbers start first, and are preempted"
        " last.",
    )
    stream_interval: int = setting(
        1, "After the first token, a stream gets this many tokens at a time.", gt=0
    )
    print_iter_log: bool = setting(False, "Log a line for each step.")
    deploy: dict[str, Any] | None = not_applied(
        None, "it describes a whole service, for `tierline deploy stack --plan`"
    )

    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = Field(default_factory=SchedulerConfig)
    moe_config: MoeConfig = Field(default_factory=MoeConfig)
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)
    speculative_config: SpeculativeConfig | None = None

    _name_dtype = field_validator("dtype", mode="before")(_dtype_name)
    _accept_paths = field_validator("model", "tokenizer", "download_dir", mode="before")(_path_text)

    @field_validator("quantization", mode="before")
    @classmethod
    def _name_quantization(cls, value: Any) -> Any:
        return None if (name := str(value).lower()) == "none" else _METHOD_NAMES.get(name, name)

    @field_validator("max_step_time", mode="before")
    @classmethod
    def _check_step_time(cls, value: Any) -> Any:
        text = (
            "off" if value is False else "auto" if value is None else str(value).lower()
        )  # YAML reads off as false
        parse_step_time(text)
        return text

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _drop_empty(cls, value: Any) -> Any:
        return value or None

    @field_validator("moe_expert_parallel_size", "moe_tensor_parallel_size", mode="before")
    @classmethod
    def _accept_unset(cls, value: Any) -> Any:
        return None if value in (-1, "-1") else value

    @property
    def rounding(self) -> str | None:
        """The type to which weights that are floats get quantised as they load."""
        return self.quantization if self.quantization in _ROUNDINGS else None

    @property
    def expected_method(self) -> str | None:
        """How the user says that the checkpoint is quantised."""
        return None if self.rounding else self.quantization

    @property
    def has_sampling_defaults(self) -> bool:
        """If not, the commands are greedy unless they are asked to sample."""
        overridden = (self.override_generation_config or {}).keys()
        filters = {"temperature", "top_k", "top_p", "min_p"}
        return self.generation_config == "auto" or not filters.isdisjoint(overridden)

    @property
    def has_priorities(self) -> bool:
        return "priority" in (self.scheduling_policy, self.scheduler_config.waiting_queue_policy)

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.context_parallel_size

    @property
    def expert_ranks(self) -> int:
        stage = self.tensor_parallel_size * self.context_parallel_size
        return self.moe_expert_parallel_size or stage // (self.moe_tensor_parallel_size or stage)
