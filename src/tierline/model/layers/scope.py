"""Finds the tensors under one prefix, and records the operations that all parts of a layer use."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tierline.model.operations import Buffer, Epilogue, Linear, Norm, Split
from tierline.model.spec import ModelSpec
from tierline.model.tensors import Slice, Weight


class Target(NamedTuple):
    """Where a mixer or a feed-forward puts its result."""

    buffer: Buffer
    epilogue: Epilogue = Epilogue.STORE
    scale: float = 1.0


class Projection(NamedTuple):
    weight: Weight
    bias: Weight | None


@dataclass(frozen=True)
class Scope:
    model: ModelSpec
    prefix: str
    tensor_names: Container[str]

    def tensor(self, name: str, *shape: int) -> Slice:
        return Slice.whole(self._full_name(name), *shape)

    def flattened(self, name: str, *shape: int) -> Slice:
        return Slice.flattened(self._full_name(name), *shape)

    def precise_vector(self, name: str, size: int) -> Weight:
        return Weight((self.tensor(name, size),), precise=True)

    def norm_weight(self, name: str, size: int) -> Weight:
        added = self.model.norm_offset  # 16 bits would lose much of a small weight in that sum
        stored = self.tensor(f"{name}.weight", size)
        return Weight((replace(stored, added=added),), precise=bool(added))

    def norm(self, name: str, source: Buffer, output: Buffer) -> Norm:
        return Norm(source, output, self.norm_weight(name, source.width), self.model.norm_epsilon)

    def projection(
        self,
        names: Sequence[str],
        outputs: Sequence[int],
        source: Buffer,
        has_bias: bool = False,
        gated: bool = False,
    ) -> Projection:
        """Linear layers with one input, each in a tensor or all in one."""

        def joined(suffix: str, *columns: int) -> Weight:
            if len(names) == 1:
                parts = self.tensor(names[0] + suffix, sum(outputs), *columns).split(*outputs)
            else:
                each = zip(names, outputs, strict=True)
                parts = [self.tensor(name + suffix, rows, *columns) for name, rows in each]
            return Weight(tuple(parts), gated)

        return Projection(joined(".weight", source.width), joined(".bias") if has_bias else None)

    def by_columns(
        self, role: str, name: str, source: Buffer, output: Buffer, has_bias: bool = False
    ) -> Linear:
        weights = self.projection([name], [output.width], source, has_bias)
        return Linear(role, Split.COLUMN, source, output, *weights)

    def last(self, role: str, name: str, has_bias: bool, source: Buffer, target: Target) -> Linear:
        """The linear layer that ends a mixer or an MLP."""
        output, epilogue, scale = target
        weights = self.projection([name], [output.width], source, has_bias)
        return Linear(role, Split.ROW, source, output, *weights, epilogue, scale)

    def _full_name(self, name: str) -> str:
        return self.prefix + self.model.aliases.get(name, name)
