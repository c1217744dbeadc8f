"""Turns a config.json into a ModelSpec, and refuses what Tierline does not compute.

Each module here is a family. It is named after its `model_type`, and has a class `Config`. A
module whose name starts with an underscore holds what several families share.
"""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from tierline.config.fields import explain, nearest_name
from tierline.errors import InputError, shown
from tierline.model.huggingface.config import FamilyConfig
from tierline.model.huggingface.quantization import stated_quantization
from tierline.model.huggingface.spellings import in_both_spellings, respelled
from tierline.model.spec import ModelSpec

MODEL_TYPES = tuple(sorted({m.name for m in pkgutil.iter_modules(__path__) if m.name[0] != "_"}))


def spec_from_config(
    config: Mapping[str, Any], source: str, max_seq_len: int | None = None
) -> ModelSpec:
    """`max_seq_len` is the setting as the user gave it, which no cache or workload has changed."""
    try:
        family = _family_of(config)
        stated_quantization(config)  # refuses early what could not be read
        spec = family.model_validate(respelled(config) | {"max_seq_len": max_seq_len}).spec()
        return spec.up_to(max_seq_len or spec.context)
    except ValidationError as failure:
        error = failure.errors()[0]
        key = in_both_spellings(".".join(map(str, error["loc"])))
        problem = f"{key} {explain(error)}" if key else error["msg"].removeprefix("Value error, ")
        raise InputError(f"{source}: {problem}") from None
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def _family(model_type: str) -> type[FamilyConfig]:
    family: type[FamilyConfig] = importlib.import_module(f"{__name__}.{model_type}").Config
    return family


def _family_of(config: Mapping[str, Any]) -> type[FamilyConfig]:
    model_type = config.get("model_type")
    family = _family(str(model_type)) if str(model_type) in MODEL_TYPES else None
    if architectures := config.get("architectures"):
        name = str(architectures[0] if isinstance(architectures, list) else architectures)
        if family and family.architecture == name:
            return family  # without importing the others
        by_architecture = {other.architecture: other for other in map(_family, MODEL_TYPES)}
        if name not in by_architecture:
            raise _unsupported(f"architecture (of model_type {model_type})", name, by_architecture)
        if model_type is None:
            return by_architecture[name]
    if family is None:
        raise _unsupported("model_type", model_type, MODEL_TYPES)
    return family


def _unsupported(kind: str, name: object, supported: Iterable[str]) -> ValueError:
    def stem(full: object) -> str:
        return str(full).partition("For")[0].lower()

    supported = list(supported)
    stems = {stem(option): option for option in supported}
    nearest = stems[nearest_name(stem(name), stems)]
    return ValueError(
        f"the {kind} {shown(name)} is not supported. The nearest is {nearest}; Tierline runs"
        f" {', '.join(supported)}"
    )
