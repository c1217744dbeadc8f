"""A model as flat lists of coarse operations, which every backend runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeAlias

from tierline.model.spec import ModelSpec


@dataclass(frozen=True)
class Slice:
    """Rows of a checkpoint's tensor. Leading dimensions count as rows; a vector is one column."""

    name: str
    shape: tuple[int, ...]
    first_row: int
    rows: int

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Slice":
        return cls(name, shape, 0, math.prod(shape[:-1]) if len(shape) > 1 else shape[0])

    def narrowed(self, rows: range) -> "Slice":
        return Slice(self.name, self.shape, self.first_row + rows.start, len(rows))

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1


@dataclass(frozen=True)
class Weight:
    """A reference to slices, one above the other. A gated weight is a gate and then its up."""

    parts: tuple[Slice, ...]
    gated: bool = False
    inputs: range | None = None  # the columns that are kept, if not all

    @property
    def is_vector(self) -> bool:
        return len(self.parts[0].shape) == 1


class Buffer(IntEnum):
    """Activations, with a row for each token."""

    RESIDUAL = 0
    NORMED = auto()
    HEADS = auto()
    ATTENDED = auto()
    INNER = auto()
    ROUTER = auto()
    LOGITS = auto()
    OWN_HEADS = auto()  # a context rank's heads, for all rows


class Epilogue(Enum):
    STORE = auto()  # output = scale * (product + bias)
    RESIDUAL = auto()  # output += scale * (product + bias)
    GATE = auto()  # output = silu(gate) * up


class Region(NamedTuple):
    """Part of a buffer. The operation says in what units `rows` counts."""

    rows: range
    columns: range


class Parcel(NamedTuple):
    """One message. It may be sent to several ranks, and is received from one."""

    ranks: tuple[int, ...]
    regions: tuple[Region, ...]


class Routes(NamedTuple):
    sends: tuple[Parcel, ...] = ()
    receives: tuple[Parcel, ...] = ()


@dataclass(frozen=True)
class Embed:
    """The table holds the tokens from `first_token` on. The routes bring the rest, by token."""

    output: Buffer
    table: Weight
    scale: float
    first_token: int = 0
    routes: Routes = Routes()


@dataclass(frozen=True)
class Norm:
    input: Buffer
    output: Buffer
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Linear:
    input: Buffer
    output: Buffer
    weight: Weight
    bias: Weight | None = None
    epilogue: Epilogue = Epilogue.STORE
    scale: float = 1.0
    first_column: int = 0  # of the output


@dataclass(frozen=True)
class RopeStore:
    """Norms and rotates the queries and keys in place, and caches the keys and values."""

    input: Buffer
    layer: int
    query_norm: Weight | None
    key_norm: Weight | None
    epsilon: float


@dataclass(frozen=True)
class Attention:
    input: Buffer
    output: Buffer
    layer: int
    scale: float
    first_column: int = 0  # of the output


@dataclass(frozen=True)
class Route:
    """Chooses each row's experts, for the Experts that follows."""

    input: Buffer
    renormalise: bool


class ExpertShard(NamedTuple):
    """Which part of a mixture a rank holds. The routes count in experts."""

    columns: range  # of the output, that it adds up
    first_expert: int = 0
    first_inner: int = 0  # the columns at which its gate_up and its down start
    first_output: int = 0
    inner_routes: Routes = Routes()
    output_routes: Routes = Routes()


@dataclass(frozen=True)
class Experts:
    """Adds the chosen experts' weighted outputs, times `scale`, to the output."""

    input: Buffer
    output: Buffer
    gate_up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    scale: float
    shard: ExpertShard


@dataclass(frozen=True)
class Exchange:
    """Sends from the input and receives into the output. The routes count in the Shard's parts."""

    input: Buffer
    output: Buffer
    routes: Routes


class Pattern(Enum):
    SUM = auto()  # of what each rank is about to add to the buffer
    GATHER_ROWS = auto()
    TO_COLUMNS = auto()  # from a rank's rows of all columns, to all rows of its columns
    TO_ROWS = auto()  # the reverse
    SEND = auto()
    RECEIVE = auto()


@dataclass(frozen=True)
class Collective:
    """The PyTorch backend's counterpart of Exchange. Rows are divided evenly among the ranks."""

    pattern: Pattern
    buffer: Buffer
    ranks: range
    columns: tuple[tuple[range, ...], ...] = ()  # each rank's


@dataclass(frozen=True)
class SelectRows:
    """Gathers the rows whose logits are needed."""

    input: Buffer
    output: Buffer


Operation: TypeAlias = (
    Embed | Norm | Linear | RopeStore | Attention | Route | Experts | SelectRows
) | (Exchange | Collective)


@dataclass(frozen=True)
class Shard:
    """What one rank computes and caches."""

    layers: range
    query_heads: range
    kv_heads: range
    parts: int = 1  # the rows of a pass, and its draws, are cut into this many
    rows: range = range(1)  # the parts that go through its embedding, norms and linear layers
    draws: range = range(1)  # the parts that it samples


@dataclass(frozen=True)
class Program:
    spec: ModelSpec
    widths: dict[Buffer, int]
    body: tuple[Operation, ...]  # runs on every row
    head: tuple[Operation, ...]  # runs on the rows that are sampled or scored
    shard: Shard

    def weights(self) -> list[Weight]:
        """Each weight once, in order of first use."""
        return list(dict.fromkeys(w for op in self.body + self.head for w in weights_of(op)))


def weights_of(operation: Operation) -> Iterator[Weight]:
    for value in vars(operation).values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Weight):
                yield item
