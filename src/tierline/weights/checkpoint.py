"""A model's tensors by name, from files of any format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tierline.errors import InputError
from tierline.model.spec import ModelSpec
from tierline.model.tensors import Slice
from tierline.weights.numbers import FLOAT_DTYPES
from tierline.weights.source import Chunks, Quantization
from tierline.weights.tensor import StoredTensor, Tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    spec: ModelSpec  # with the names that the tensors have here
    tensors: Mapping[str, Tensor]
    method: str | None = None  # of quantisation, as the `quantization` setting names it
    config_name: str = "config.json"
    refuses_unused: bool = False  # for formats in which any tensor may change the model
    # By layer, for keys and for values.
    cache_scales: Mapping[int, tuple[StoredTensor, StoredTensor]] = field(default_factory=dict)

    def check(self, parts: Iterable[Slice]) -> list[str]:
        """Refuses missing, misshapen and unreadable tensors. Returns the names of unused ones."""
        unused = dict.fromkeys(self.tensors)
        for part in parts:
            unused.pop(part.name, None)
            if (tensor := self.tensors.get(part.name)) is None:
                raise InputError(
                    f"{self.name} has no tensor {part.name}, which its {self.config_name} calls"
                    " for; check that the weights are complete and belong to that model"
                )
            if isinstance(tensor.dtype, str) and tensor.dtype not in FLOAT_DTYPES:
                raise InputError(
                    f"{tensor.path}: {part.name} is {tensor.dtype}, without the scales of a format"
                    " that Tierline reads; use another checkpoint of the model"
                )
            if _squeezed(tensor.shape) != _squeezed(part.shape):
                raise InputError(
                    f"{tensor.path}: {part.name} has the shape {list(tensor.shape)}, but"
                    f" {self.config_name} calls for {list(part.shape)}; check that they belong"
                    " together"
                )
            if self.quantization_of(part) and (
                part.is_vector or part.shape[-1] != tensor.shape[-1]
            ):
                raise InputError(f"{tensor.path}: {part.name} is quantised, which it cannot be")
        return [name for name in unused if not name.endswith("rotary_emb.inv_freq")]

    def dtype_of(self, part: Slice) -> str:
        if isinstance(dtype := self.tensors[part.name].dtype, str):
            return dtype
        return "float16" if self.spec.dtype == "float16" else "bfloat16"

    def quantization_of(self, part: Slice) -> Quantization | None:
        dtype = self.tensors[part.name].dtype
        return None if isinstance(dtype, str) else dtype

    def read(self, part: Slice) -> Chunks:
        return self.tensors[part.name].read(part)
