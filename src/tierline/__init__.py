"""An LLM inference engine and benchmark whose answers do not depend on batch or cache."""

import importlib
from typing import TYPE_CHECKING

from tierline.version import __version__ as __version__

if TYPE_CHECKING:
    from tierline.config.retention import KvCacheRetentionConfig as KvCacheRetentionConfig
    from tierline.config.sampling import SamplingParams as SamplingParams
    from tierline.config.settings import CudaGraphConfig as CudaGraphConfig
    from tierline.config.settings import KvCacheConfig as KvCacheConfig
    from tierline.config.settings import MoeConfig as MoeConfig
    from tierline.config.settings import SchedulerConfig as SchedulerConfig
    from tierline.config.structured_outputs import (
        StructuredOutputsParams as StructuredOutputsParams,
    )
    from tierline.errors import EngineError as EngineError
    from tierline.errors import InputError as InputError
    from tierline.errors import TierlineError as TierlineError
    from tierline.llm.llm import LLM as LLM
    from tierline.outputs import CompletionOutput as CompletionOutput
    from tierline.outputs import Logprob as Logprob
    from tierline.outputs import RequestOutput as RequestOutput
    from tierline.outputs import ToolCall as ToolCall

# Imported on first use, so that the command line can catch Ctrl-C from its first moment.
_MODULES = {
    "LLM": "llm.llm",
    "SamplingParams": "config.sampling",
    "StructuredOutputsParams": "config.structured_outputs",
    "KvCacheConfig": "config.settings",
    "KvCacheRetentionConfig": "config.retention",
    "SchedulerConfig": "config.settings",
    "MoeConfig": "config.settings",
    "CudaGraphConfig": "config.settings",
    "RequestOutput": "outputs",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "ToolCall": "outputs",
    "TierlineError": "errors",
    "InputError": "errors",
    "EngineError": "errors",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tierline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tierline.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
