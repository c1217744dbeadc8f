"""Every operation, declared once. A backend's kernel finds an operation by its class's name."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from tierline.model.heads import Heads, HeadShare
from tierline.model.mixers import QueryGrowth
from tierline.model.spec import Activation, RouterSpec
from tierline.model.tensors import Weight

T = TypeVar("T")

NOT_FOR_KERNELS = {"for_kernels": False}


class Buffer(NamedTuple):
    """Activations, with a row for each token. Equal buffers are the same memory."""

    name: str
    width: int


class Epilogue(Enum):
    STORE = auto()  # output = scale * result
    ADD = auto()  # output += scale * result
    GATE = auto()  # output = activation(gate) * up, of a linear layer with a gated weight


class Split(Enum):
    """How tensor parallelism divides a linear layer."""

    NONE = auto()  # every rank has all of it
    HEADS = auto()  # by the heads that it projects
    COLUMN = auto()  # by outputs, for a ROW layer to take
    ROW = auto()  # by inputs, where ranks may add up partial results, and else by outputs
    VOCABULARY = auto()  # by tokens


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
class Operation:
    # Its row in a profile. Released ones keep their names, which are keys of reports.
    label: ClassVar[str] = "other"

    def arguments(self) -> dict[str, Any]:
        """The fields that a kernel has to heed."""
        wanted = (f.name for f in fields(self) if f.metadata != NOT_FOR_KERNELS)
        return {name: getattr(self, name) for name in wanted}

    def each(self, kind: type[T]) -> Iterator[T]:
        """Its buffers, say, or its weights, in the order of their fields."""
        for value in vars(self).values():
            items = value if type(value) is tuple else (value,)
            yield from (item for item in items if isinstance(item, kind))


@dataclass(frozen=True)
class RowOperation(Operation):
    """Works on whole rows of its buffers, so every rank runs it as it is."""


@dataclass(frozen=True)
class HeadOperation(Operation):
    """Works on each head apart, so a rank runs it on its own heads, for all rows."""

    buffer: Buffer
    heads: Heads

    def for_share(self, share: HeadShare) -> Self:
        """With the share's weights. Override this if they differ by head, or for more buffers."""
        by_head = any(w.parts[0].shape != (self.heads.size,) for w in self.each(Weight))
        if by_head or set(self.each(Buffer)) != {self.buffer}:
            raise no_rule(self)
        return self


def no_rule(op: Operation) -> NotImplementedError:
    return NotImplementedError(f"there is no rule for dividing {type(op).__name__} among ranks")


@dataclass(frozen=True)
class Embed(Operation):
    """The table holds the tokens from `first_token` on. The routes bring the rest, by token."""

    label = "embedding and angles"

    output: Buffer
    table: Weight
    scale: float
    first_token: int = 0
    routes: Routes = Routes()


@dataclass(frozen=True)
class Norm(RowOperation):
    """Each of a row's `groups` equal runs is normed apart. The weight is a row's, or a run's."""

    label = "norms"

    input: Buffer
    output: Buffer
    weight: Weight
    epsilon: float
    groups: int = 1


@dataclass(frozen=True)
class Add(RowOperation):
    """output += scale * input"""

    label = "additions"

    input: Buffer
    output: Buffer
    scale: float


@dataclass(frozen=True)
class SigmoidGate(RowOperation):
    """Multiplies each row by the sigmoid of its one value in `gate`."""

    label = "router"

    buffer: Buffer
    gate: Buffer


@dataclass(frozen=True)
class Multiply(RowOperation):
    """buffer *= scale * factors, of which it takes the columns from `first_column` on."""

    buffer: Buffer
    factors: Buffer
    first_column: int
    scale: float


@dataclass(frozen=True)
class Scale(RowOperation):
    """Multiplies by a weight that has one value."""

    buffer: Buffer
    factor: Weight


@dataclass(frozen=True)
class SelectRows(RowOperation):
    """Gathers the rows whose logits are needed."""

    label = "output layer"

    input: Buffer
    output: Buffer


@dataclass(frozen=True)
class Linear(Operation):
    role: str = field(metadata=NOT_FOR_KERNELS)
    split: Split = field(metadata=NOT_FOR_KERNELS)
    input: Buffer
    output: Buffer
    weight: Weight
    bias: Weight | None = None
    epilogue: Epilogue = Epilogue.STORE
    scale: float = 1.0
    first_column: int = 0  # of the output
    heads: Heads | None = field(default=None, metadata=NOT_FOR_KERNELS)  # for Split.HEADS
    activation: Activation | None = None  # of the gate, or else of what is stored
    # The weight's parts that lose most when they are rounded to 4 bits.
    sensitive: range = field(default=range(0), metadata=NOT_FOR_KERNELS)

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.role

    def narrowed(self, *rows: range) -> "Linear":
        bias = self.bias and self.bias.narrowed(*rows)
        return replace(self, weight=self.weight.narrowed(*rows), bias=bias)

    def of_parts(self, kept: range) -> "Linear":
        """A layer of its own for some of the weight's parts, which writes the same columns."""
        parts, held = self.weight.parts, slice(kept.start, kept.stop)
        sensitive = [index - kept.start for index in kept if index in self.sensitive]
        return replace(
            self,
            weight=Weight(parts[held]),
            bias=self.bias and Weight(self.bias.parts[held]),
            first_column=self.first_column + sum(part.rows for part in parts[: kept.start]),
            sensitive=range(sensitive[0], sensitive[-1] + 1) if sensitive else range(0),
        )


@dataclass(frozen=True)
class QkNorm(Operation):
    """One norm across all query heads, and one across all key heads.

    `source` starts with all the queries and keys. The columns `queries` and `keys` of the result
    go to the start of `buffer`, which is the source itself unless ranks divide the heads.
    """

    label = "norms"

    source: Buffer
    buffer: Buffer
    query_weight: Weight
    key_weight: Weight
    epsilon: float
    queries: range
    keys: range
    heads: Heads = field(metadata=NOT_FOR_KERNELS)  # in the whole model


@dataclass(frozen=True)
class ScaleQueries(HeadOperation):
    growth: QueryGrowth


class ExpertShard(NamedTuple):
    """Which part of a mixture a rank holds. The routes count in experts."""

    columns: range  # of the output, that it computes
    first_expert: int = 0
    first_inner: int = 0  # the columns at which its gate_up and its down start
    first_output: int = 0
    inner_routes: Routes = Routes()
    output_routes: Routes = Routes()


@dataclass(frozen=True)
class Experts(Operation):
    """Chooses each row's experts by its router's `logits`, and sums their weighted outputs."""

    label = "experts"

    input: Buffer
    logits: Buffer
    output: Buffer
    gated: bool
    gate_up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    router: RouterSpec
    choice_bias: Weight | None
    epilogue: Epilogue
    scale: float
    shard: ExpertShard
    activation: Activation
    gate_up_biases: tuple[Weight, ...] = ()
    down_biases: tuple[Weight, ...] = ()
    expert_scales: Weight | None = None  # a factor for each expert's weight


@dataclass(frozen=True)
class Exchange(Operation):
    """Copies between native ranks, from the input to the output. Routes count in Shard's parts."""

    label = "exchange with ranks"

    input: Buffer
    output: Buffer
    routes: Routes


class Pattern(Enum):
    ALL_REDUCE = auto()
    ALL_GATHER_ROWS = auto()
    ALL_GATHER_COLUMNS = auto()  # every rank's first run of columns, then every rank's second
    TO_COLUMNS = auto()  # all-to-all, from a rank's rows of all columns to all rows of its columns
    TO_ROWS = auto()  # the reverse
    SEND = auto()
    RECEIVE = auto()


@dataclass(frozen=True)
class Collective(Operation):
    """The PyTorch backend's counterpart of Exchange. Rows are divided evenly among the ranks."""

    pattern: Pattern
    input: Buffer
    output: Buffer
    ranks: range
    columns: tuple[tuple[range, ...], ...] = ()  # each rank's
    kept_rows: tuple[int, int] = (0, 1)  # an all-reduce keeps this one of so many equal runs
