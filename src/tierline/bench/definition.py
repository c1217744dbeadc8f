"""What a benchmark is asked to do."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tierline.bench.load import Load
from tierline.bench.workloads.dataset import Shaping, Workload, fitted, read_dataset
from tierline.bench.workloads.sample import Vocabulary
from tierline.bench.workloads.synthetic import built_in_samples
from tierline.config.resolve import Configuration
from tierline.config.sampling import SamplingParams
from tierline.errors import InputError
from tierline.runtime import ModelInfo

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 600.0
_BUILT_IN_REQUESTS = {"throughput": 16, "latency": 4}


@dataclass(frozen=True)
class Benchmark:
    """Most fields are flags of the same name."""

    command: str
    config: Configuration
    model_name: str
    model_path: str | None = None
    config_file: Path | None = None
    dataset: Path | None = None
    num_requests: int = 0
    trace_block_size: int | None = None
    length_scale: float | None = None
    time_scale: float | None = None
    output_len: int | None = None
    sampler_options: Path | None = None
    eos_id: int = -1
    warmup: int = 2
    concurrency: int = -1
    users: int | None = None
    duration: float | None = None
    arrivals: str | None = None
    request_rate: float | None = None
    burstiness: float | None = None
    slo: Mapping[str, float] = field(default_factory=dict)
    streaming: bool = False
    # `primed` is for sweeps: empty, and then filled by one pass that is not measured.
    cache_state: str | None = None
    endpoint: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    replica: Sequence[str] = field(default=(), repr=False)
    served_model_name: str | None = None
    request_timeout: float | None = None
    profile: bool = False
    report_json: Path | None = None
    report_html: Path | None = None
    output_json: Path | None = None
    request_json: Path | None = None
    iteration_log: Path | None = None
    flags_not_applied: dict[str, str] = field(default_factory=dict)

    @property
    def shaping(self) -> Shaping:
        scales = self.length_scale, self.time_scale
        return Shaping(self.num_requests, self.trace_block_size, *scales, self.output_len)

    @property
    def inputs(self) -> dict[str, Path | None]:
        files = {"--dataset": self.dataset, "--config": self.config_file}
        return files | {"--sampler_options": self.sampler_options}

    def check(self) -> None:
        """That the flags go together."""
        local, remote = (
            ("profile", "iteration_log"),
            ("served_model_name", "request_timeout", "api_key", "replica"),
        )
        for name in local if self.endpoint else remote:
            if getattr(self, name):
                lack = "Tierline's own engine, not --endpoint" if self.endpoint else "--endpoint"
                raise InputError(f"--{name} needs {lack}")
        if self.request_rate and self.arrivals:
            raise InputError("--request_rate and --arrivals both time the requests; keep one")
        has_concurrency = self.concurrency > (1 if self.command == "latency" else 0)
        if self.users and (self.request_rate or self.arrivals == "trace" or has_concurrency):
            raise InputError(
                "--users sets the load by itself; leave out --request_rate, --arrivals and"
                " --concurrency"
            )
        if self.burstiness and not self.request_rate:
            raise InputError("--burstiness needs --request_rate")

    def read(self, dataset: Path, model_info: ModelInfo, context: int | None) -> Workload:
        """With the rows that `fit` will take out."""
        longest = self.config.settings.max_seq_len or context
        return read_dataset(dataset, model_info, self.shaping, longest)

    def fit(self, workload: Workload, context: int | None) -> Workload:
        given = self.config.settings.max_seq_len
        if (
            "trace_block_size" in workload.used
            and (self.length_scale or 1) < 1
            and not self.endpoint
        ):
            self._warn_of_small_blocks(workload)
        return fitted(workload, given or context, "max_seq_len" if given else "the model's context")

    def _warn_of_small_blocks(self, workload: Workload) -> None:
        block = workload.trace_block * (self.length_scale or 1)
        if block < (reused := self.config.settings.kv_cache_config.tokens_per_block):
            logger.warning(
                "A hash id stands for %g tokens, but only whole blocks of %d are reused, so short"
                " prefixes will miss; lower kv_cache_config.tokens_per_block or raise"
                " --length_scale",
                *(block, reused),
            )

    def workload(self, model_info: ModelInfo, context: int | None) -> Workload:
        if self.dataset is None:
            count = self.num_requests or _BUILT_IN_REQUESTS[self.command]
            longest = self.config.settings.max_seq_len or context or 1 << 30
            samples = built_in_samples(
                Vocabulary.within(model_info), count, longest, self.output_len
            )
            return Workload(samples, used={"output_len"})
        workload = self.fit(self.read(self.dataset, model_info, context), context)
        if not workload.samples:
            last = workload.skipped[-1]
            raise InputError(f"no row fits; the last is {last.place}, and {last.cause}")
        return workload

    def load(self, params: SamplingParams, workload: Workload) -> Load:
        if self.arrivals == "trace" and not workload.is_timed:
            raise InputError("--arrivals trace needs a dataset with timestamps")
        rate = self.request_rate if math.isfinite(self.request_rate or 0) else None
        is_paced = self.request_rate or self.users
        timed = workload.is_timed and self.command == "throughput" and not is_paced
        arrivals = self.arrivals or ("rate" if rate else "trace" if timed else "closed")
        concurrency = self.users or (self.concurrency if self.concurrency > 0 else None)
        if self.duration and arrivals == "closed" and not concurrency:
            raise InputError("--duration needs --concurrency, or else every request starts at once")
        streaming = self.streaming or bool(self.slo)
        timing = self.duration, arrivals, rate, self.burstiness or 1.0
        return Load(params, concurrency, streaming, *timing, staggered=bool(self.users))
