"""Opens a folder of safetensors, and gathers each quantised weight's tensors into one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from tierline.errors import InputError, shown
from tierline.model.huggingface.quantization import QuantizationConfig, stated_quantization
from tierline.model.spec import ModelSpec
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.numbers import FLOAT_DTYPES
from tierline.weights.repository import Repository
from tierline.weights.safetensors import by_rows
from tierline.weights.safetensors.by_columns import ColumnTensor
from tierline.weights.safetensors.index import stored_tensors
from tierline.weights.safetensors.layer import Layer
from tierline.weights.tensor import StoredTensor, Tensor

# Where tools kept their settings before config.json had them.
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# These say how other engines round a layer's inputs, or attention's.
_FOR_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
)
# Under a layer's attention, as each tool names the scales of cached keys and values.
_CACHE_SCALES = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale", "kv_scale"),
)


def open_safetensors(
    repository: Repository, config: Mapping[str, Any], spec: ModelSpec
) -> Checkpoint:
    stored = stored_tensors(repository)
    _check_weights_file(repository, config.get("transformers_weights"), stored)
    scheme = stated_quantization(config) or _older_quantization(repository, stored)
    if scheme is None:
        return Checkpoint(repository.name, spec, stored)
    scales = dict(_cache_scales(spec, stored))
    left = {name: tensor for name, tensor in stored.items() if not name.endswith(_FOR_ACTIVATIONS)}
    tensors: dict[str, Tensor] = {}
    for name in list(left):
        if name in left and (found := _quantized(name, left, scheme)):
            del left[name]
            tensors[found[0]] = found[1]
    for name, tensor in left.items():
        module, _, last = name.rpartition(".")
        if f"{module}.weight" in tensors and last != "bias":
            raise InputError(
                f"{tensor.path}: {shown(name, 200)} belongs to a quantised layer, but to no format"
                " that Tierline reads; use another checkpoint of the model"
            )
    return Checkpoint(
        repository.name, spec, left | tensors, scheme.quant_method, cache_scales=scales
    )


def _quantized(
    name: str, tensors: dict[str, StoredTensor], scheme: QuantizationConfig
) -> tuple[str, Tensor] | None:
    """If this tensor holds codes: the weight's name, and the weight."""
    codes, (module, _, last) = tensors[name], name.rpartition(".")
    if len(codes.shape) < 2 or 0 in codes.shape:
        return None
    layer, weight = Layer(f"{module}.", tensors, scheme, codes), f"{module}.weight"
    match last, codes.dtype:
        case "qweight", _:
            return weight, ColumnTensor(layer)
        case "weight_packed", "int32":
            return weight, by_rows.packed_integers(layer)
        case "weight_packed" | "weight", "uint8":
            return weight, by_rows.fp4(layer, "weight_scale")
        case _, "uint8" if last.endswith("_blocks") and len(codes.shape) > 2:
            rows = replace(codes, shape=(*codes.shape[:-2], codes.shape[-2] * codes.shape[-1]))
            return name, by_rows.fp4(
                Layer(name.removesuffix("blocks"), tensors, scheme, rows), "scales"
            )
        case _, "int8" | "fp8" if not last.endswith(("_scale", "_zero_point")):
            return name, by_rows.whole_bytes(layer._replace(prefix=f"{name}_"))
    return None


def _older_quantization(
    repository: Repository, stored: Mapping[str, StoredTensor]
) -> QuantizationConfig | None:
    if any(name.endswith(".weight_scale") for name in stored):
        return QuantizationConfig.model_validate({"quant_method": "modelopt"})
    if not any(name.endswith(".qweight") for name in stored):
        return None
    for filename, method in _OLDER_FILES.items():
        if stated := repository.read_json(filename):
            try:
                return QuantizationConfig.model_validate(stated | {"quant_method": method})
            except ValidationError as error:
                raise InputError(
                    f"{repository.name}: {filename}: {error.errors()[0]['msg']}"
                ) from None
    raise InputError(
        f"{repository.name} has quantised weights, but config.json has no quantization_config that"
        " says whether they are GPTQ's or AWQ's"
    )


def _cache_scales(
    spec: ModelSpec, stored: Mapping[str, StoredTensor]
) -> Iterator[tuple[int, tuple[StoredTensor, StoredTensor]]]:
    modules = [
        f"{names.layers}.{{}}.{part}." for names in spec.layouts for part in ("self_attn", "mixer")
    ]
    for index in range(len(spec.layers)):
        for module in modules:
            for pair in _CACHE_SCALES:
                keys, values = (stored.get(module.format(index) + name) for name in pair)
                if keys and values and keys.dtype in FLOAT_DTYPES and values.dtype in FLOAT_DTYPES:
                    yield index, (keys, values)


def _check_weights_file(
    repository: Repository, named: object, stored: Mapping[str, StoredTensor]
) -> None:
    """A config can send transformers to another file than the one that is read here."""
    files = {tensor.path.name for tensor in stored.values()}
    is_sharded = named == "model.safetensors.index.json" and files != {"model.safetensors"}
    if named and not is_sharded and files != {str(named)}:
        raise InputError(
            f"{repository.name}: transformers_weights in config.json names {shown(named)}, but"
            " other weights would be read; keep only that file, or remove the key"
        )
