"""An LLM inference engine and benchmark whose answers do not depend on batch or cache."""

from importlib.metadata import version

from tierline.config.sampling import SamplingParams
from tierline.config.settings import CudaGraphConfig, KvCacheConfig, MoeConfig, SchedulerConfig
from tierline.errors import EngineError, InputError, TierlineError
from tierline.llm import LLM
from tierline.outputs import CompletionOutput, Logprob, RequestOutput

__version__ = version("tierline")

__all__ = [
    "LLM",
    "CompletionOutput",
    "CudaGraphConfig",
    "EngineError",
    "InputError",
    "KvCacheConfig",
    "Logprob",
    "MoeConfig",
    "RequestOutput",
    "SamplingParams",
    "SchedulerConfig",
    "TierlineError",
]
