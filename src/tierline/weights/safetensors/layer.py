"""The tensors that together hold one quantised weight."""

from collections.abc import MutableMapping
from typing import NamedTuple

import numpy as np

from tierline.errors import InputError
from tierline.model.huggingface.quantization import QuantizationConfig
from tierline.weights.tensor import StoredTensor


class Layer(NamedTuple):
    """Each tensor that is taken leaves `tensors`."""

    prefix: str
    tensors: MutableMapping[str, StoredTensor]
    config: QuantizationConfig
    codes: StoredTensor

    def error(self, problem: str) -> InputError:
        return InputError(
            f"{self.codes.path}: {self.prefix.rstrip('._')} {problem}; the checkpoint is damaged,"
            " or in a layout that Tierline does not read"
        )

    def find(self, name: str, *dtypes: str) -> StoredTensor | None:
        tensor = self.tensors.pop(self.prefix + name, None)
        if tensor and (tensor.dtype not in dtypes or 0 in tensor.shape):
            raise self.error(f"has {name} of type {tensor.dtype} and shape {list(tensor.shape)}")
        return tensor

    def require(self, name: str, *dtypes: str) -> StoredTensor:
        if tensor := self.find(name, *dtypes):
            return tensor
        raise self.error(f"has no {name}")

    def expect(self, name: str, tensor: StoredTensor, *shape: int) -> None:
        if tensor.shape != shape:
            raise self.error(f"has {name} of shape {list(tensor.shape)}, and not {list(shape)}")

    def tile(self, shape: tuple[int, ...], counts: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns that share a scale, if a matrix has so many of those each way."""
        even = tuple(max(1, size // count) for size, count in zip(shape, counts, strict=True))
        for rows, columns in (*self.config.tiles, even):
            if (-(-shape[0] // rows), -(-shape[1] // columns)) == counts:
                return min(rows, shape[0]), min(columns, shape[1])
        raise self.error(
            f"has {list(counts)} scales, which do not divide its {list(shape)} weights"
        )

    def order(self, name: str, columns: int, group: int) -> bytes:
        """Act-order scatters each group over the inputs. This order brings them together again."""
        if (tensor := self.find(name, "int32", "int64")) is None:
            return b""
        self.expect(name, tensor, columns)
        groups, plain = tensor.values(), np.arange(columns) // group
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], plain):
            raise self.error(f"has a {name} whose groups are not of {group} inputs each")
        return b"" if np.array_equal(groups, plain) else order.astype(np.int32).tobytes()
