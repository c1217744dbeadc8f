"""The runtime's face: all that the Python API, the server, the benchmark and the CLI may use.

`Runtime` takes a `GenerationRequest` and gives a `Generation`. It describes itself in `Loaded`,
which never changes, and in `Stats`, which is taken anew. The rest needs no loaded model.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tierline.backends.interface import Cost as Cost
    from tierline.backends.memory import first_write_seconds as first_write_seconds
    from tierline.engine.loop import StepRecord as StepRecord
    from tierline.runtime.cache_folder import CacheFolder as CacheFolder
    from tierline.runtime.cache_folder import scratch_tier as scratch_tier
    from tierline.runtime.cache_groups import CacheGroups as CacheGroups
    from tierline.runtime.cache_sizing import model_seq_len as model_seq_len
    from tierline.runtime.defaults import preflight as preflight
    from tierline.runtime.defaults import with_machine_defaults as with_machine_defaults
    from tierline.runtime.defaults import would_use_gpu as would_use_gpu
    from tierline.runtime.footprint import CacheFootprint as CacheFootprint
    from tierline.runtime.generation import Cursor as Cursor
    from tierline.runtime.generation import Generation as Generation
    from tierline.runtime.loaded import Loaded as Loaded
    from tierline.runtime.model import Model as Model
    from tierline.runtime.model_info import ModelInfo as ModelInfo
    from tierline.runtime.model_info import end_tokens_of as end_tokens_of
    from tierline.runtime.model_info import stated_size as stated_size
    from tierline.runtime.request import GenerationRequest as GenerationRequest
    from tierline.runtime.runtime import Runtime as Runtime
    from tierline.runtime.stats import Stats as Stats
    from tierline.weights.model_files import ModelFiles as ModelFiles
    from tierline.weights.model_files import local_model_files as local_model_files
    from tierline.weights.model_files import open_model_files as open_model_files

# Imported on first use, so that `tierline cache` and a worker load only the parts that they need.
_MODULES = {
    # Running a model.
    "Runtime": "runtime.runtime",
    "GenerationRequest": "runtime.request",
    "Generation": "runtime.generation",
    "Cursor": "runtime.generation",
    # What a Runtime reports.
    "Loaded": "runtime.loaded",
    "Stats": "runtime.stats",
    "StepRecord": "engine.loop",
    "Cost": "backends.interface",
    # A model's files.
    "ModelFiles": "weights.model_files",
    "local_model_files": "weights.model_files",
    "open_model_files": "weights.model_files",
    "ModelInfo": "runtime.model_info",
    "Model": "runtime.model",
    "end_tokens_of": "runtime.model_info",
    "stated_size": "runtime.model_info",
    # What settings would come to on this machine.
    "preflight": "runtime.defaults",
    "with_machine_defaults": "runtime.defaults",
    "would_use_gpu": "runtime.defaults",
    "first_write_seconds": "backends.memory",
    "model_seq_len": "runtime.cache_sizing",
    "CacheGroups": "runtime.cache_groups",
    "CacheFootprint": "runtime.footprint",
    # A disk tier's folder.
    "CacheFolder": "runtime.cache_folder",
    "scratch_tier": "runtime.cache_folder",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tierline.runtime' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tierline.{_MODULES[name]}"), name)
