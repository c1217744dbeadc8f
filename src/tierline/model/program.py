"""A model, or one rank's share of it, as lists of coarse operations that every backend runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, TypeAlias

from tierline.model.operations import Buffer, Operation
from tierline.model.spec import ModelSpec
from tierline.model.tensors import Weight

Operations: TypeAlias = tuple[Operation, ...]


class Shard(NamedTuple):
    """Which rows a rank works on."""

    parts: int = 1  # the rows of a pass, and its draws, are cut into this many
    rows: range = range(1)  # the parts that go through its embedding, norms and linear layers
    draws: range = range(1)  # the parts that it samples


@dataclass(frozen=True)
class Program:
    spec: ModelSpec
    residual: Buffer
    logits: Buffer
    entry: Operations  # fills the residual, from the tokens or from the stage before
    layers: tuple[Operations, ...]
    exit: Operations  # hands the residual on, to the next stage or to the head
    head: Operations  # runs on the rows that are sampled or scored; empty but in the last stage
    shard: Shard = Shard()
    prelude: Operations = ()  # prepares what all layers read, so every stage runs it
    # By layer, what keys and values are divided by on their way into a float8 cache.
    cache_scales: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    @property
    def body(self) -> Operations:
        """What runs on every row."""
        return (*self.entry, *self.prelude, *chain(*self.layers), *self.exit)

    def weights(self) -> list[Weight]:
        """Each once, in order of first use. That order is part of stored blocks' identities."""
        return list(dict.fromkeys(w for op in self.body + self.head for w in op.each(Weight)))

    def with_each_operation(self, change: Callable[[Operation], Iterable[Operation]]) -> "Program":
        """Of the layers."""
        layers = (tuple(new for op in layer for new in change(op)) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def buffers(self) -> set[Buffer]:
        return {buffer for op in self.body + self.head for buffer in op.each(Buffer)}
