"""What config.json says about quantised weights. The tensors' shapes and types say the rest."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tierline.errors import shown

_KEYS = "quantization_config", "compression_config", "quantization"
_METHODS = "awq", "compressed-tensors", "fp8", "gguf", "gptq", "modelopt", "mxfp4"
_Size = Annotated[int, Field(ge=-1, le=1 << 22)]
_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_CompressedFormat = Literal[
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Weights(_Model):
    group_size: _Size | None = None
    block_structure: tuple[_Size, _Size] | None = None


class _Group(_Model):
    weights: _Weights | None = None
    format: _CompressedFormat | None = None


class _Sparsity(_Model):
    format: Literal["dense"] = "dense"


class QuantizationConfig(_Model):
    quant_method: str
    group_size: _Size | None = Field(
        None, validation_alias=AliasChoices("group_size", "q_group_size")
    )
    # GPTQ and AWQ
    sym: bool = False
    dynamic: Any = None  # other settings for some layers
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2", "gemm"] | None, _Lower] = None
    version: Annotated[Any, _Lower] = "gemm"
    # FP8
    weight_block_size: tuple[_Size, _Size] | None = None
    # compressed-tensors and ModelOpt; GPTQModel has a format too
    format: Annotated[_CompressedFormat | Literal["gptq", "gptq_v2", "gemm"] | None, _Lower] = None
    config_groups: dict[str, _Group | list[str]] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Any = None

    @property
    def lowers_zero_points(self) -> bool:
        """GPTQ's first format stores them one too low."""
        return self.quant_method == "gptq" and (self.checkpoint_format or self.format) != "gptq_v2"

    @property
    def tiles(self) -> list[tuple[int, int]]:
        """The rows and columns that it says share a scale, in one layer or another."""
        groups = (
            group for group in (self.config_groups or {}).values() if isinstance(group, _Group)
        )
        weights = [group.weights for group in groups if group.weights]
        tiles = [self.weight_block_size, *(each.block_structure for each in weights)]
        tiles += [(1, size) for size in (self.group_size, *(w.group_size for w in weights)) if size]
        return [tile for tile in tiles if tile and min(tile) > 0]

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.quant_method == "awq" and self.version != "gemm":
            raise ValueError(f"AWQ's version {shown(self.version)} is not supported; gemm is")
        if self.transform_config:
            raise ValueError("transform_config is not supported: it rotates the layers' inputs")
        return self


def stated_quantization(config: Mapping[str, Any]) -> QuantizationConfig | None:
    """Raises ValueError for a kind of quantisation that Tierline does not read."""
    inner = config.get("text_config")
    for holder in (config, inner if isinstance(inner, Mapping) else {}):
        for key in filter(holder.get, _KEYS):
            scheme = holder[key]
            method = scheme.get("quant_method", scheme) if isinstance(scheme, dict) else scheme
            if method not in _METHODS:
                raise ValueError(
                    f"{key} says that the weights are quantised with {shown(method)}, which is not"
                    f" supported; Tierline reads {', '.join(_METHODS)}"
                )
            return QuantizationConfig.model_validate(scheme)
    return None
