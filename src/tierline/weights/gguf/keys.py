"""A GGUF file's keys, each checked for its type as it is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tierline.errors import InputError, shown

T = TypeVar("T")

_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
_ARRAY_KINDS = {int: "iub", float: "iuf", bool: "iub"}


class Keys(NamedTuple):
    path: Path
    values: Mapping[str, Any]
    prefix: str = ""

    def under(self, name: str) -> "Keys":
        return self._replace(prefix=f"{self.prefix}{name}.")

    def find(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(self.prefix + name)
        if value is None or type(value) is kind or (kind, type(value)) == (float, int):
            found: T | None = value
            return found
        raise self.error(name, f"should be {_KINDS[kind]}, not {shown(value)}")

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.find(name, kind)) is None:
            raise self.error(name, "is missing")
        return value

    def size(self, name: str) -> int:
        if not 0 < (value := self.require(name, int)) <= 1 << 30:
            raise self.error(name, f"cannot be {value}")
        return value

    def is_list(self, name: str) -> bool:
        return isinstance(self.values.get(self.prefix + name), list | np.ndarray)

    def listed(self, name: str, kind: type[T], count: int | None = None) -> list[T] | None:
        """With a `count`, it has at least so many values, and gives those."""
        if (value := self.values.get(self.prefix + name)) is None:
            return None
        if count is not None and self.is_list(name) and len(value := value[:count]) < count:
            raise self.error(name, f"has {len(value)} values, and not {count}")
        if isinstance(value, list) and kind is str:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS.get(kind, ""):
            return list(value.tolist())
        raise self.error(name, f"should be a list, each item {_KINDS[kind]}")

    def by_layer(self, name: str, layers: int) -> list[int]:
        """From one size for all layers, or a list of them. They are 0 if the key is absent."""
        if self.is_list(name):
            return self.listed(name, int, layers) or []
        return [self.find(name, int) or 0] * layers

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}: its key {self.prefix}{name} {problem}")
