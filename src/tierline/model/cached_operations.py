"""The operations that read or write the cache. `cache_layout` fills in their places there."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tierline.model.heads import HeadShare
from tierline.model.operations import NOT_FOR_KERNELS, Buffer, HeadOperation
from tierline.model.rope import Rope
from tierline.model.tensors import Weight

CONVOLUTION_UNIT = 256  # channels whose state lies together; the kernels have the same number
_LANES = 16


class KvPlace(NamedTuple):
    """Where a layer's keys and values are."""

    table: int  # which of a request's block tables
    offset: int  # in bytes, in each of its blocks
    key_scale: float = 1.0  # a float8 cache holds the keys divided by this
    value_scale: float = 1.0


class StatePlace(NamedTuple):
    """Where one unit of a recurrent state is, such as a head's matrix."""

    block: int  # which of the blocks that hold a request's state
    offset: int  # in bytes


@dataclass(frozen=True, kw_only=True)
class Mixer(HeadOperation):
    """Ends the work on heads. It writes equally many columns for each query head."""

    output: Buffer
    first_column: int = 0


@dataclass(frozen=True, kw_only=True)
class KvOperation(HeadOperation):
    layer: int = field(metadata=NOT_FOR_KERNELS)  # that caches the keys and values
    place: KvPlace | None = None


@dataclass(frozen=True, kw_only=True)
class StateOperation(HeadOperation):
    """Keeps float32 state for each request, which is zero before its first token."""

    places: tuple[StatePlace, ...] = ()

    def unit_floats(self) -> list[int]:
        """The size of each unit of its state. A unit is never divided between blocks."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class RopeStore(KvOperation):
    """Norms and rotates the queries and keys in place, and caches the keys and values.

    The segments are queries, keys and values, or queries alone in a layer that caches nothing.
    """

    label = "rope and store"

    rope: Rope | None
    norms: tuple[Weight, ...]  # none, or the queries' and any keys'
    epsilon: float
    value_norm: bool = False

    @property
    def stores(self) -> bool:
        return len(self.heads.segments) > 1


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer, KvOperation):
    """The queries of the first segment, against what `layer` has cached."""

    label = "attention"

    scale: float
    window: int | None = None
    score_cap: float | None = None
    sinks: Weight | None = None
    gated: bool = False  # by the sigmoid of the last segment

    def for_share(self, share: HeadShare) -> Self:
        return replace(self, sinks=self.sinks and share.of_queries(self.sinks))


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer, KvOperation):
    """Caches a token's rotary key and normed latent as one key, whose latent is also the value.

    A head's query is its plain part and then its rotary part. `key_up` takes the plain part into
    the latent's space, and `value_up` takes the result out of it.
    """

    label = "attention"

    latent: Buffer  # the latent and then the rotary key, of all rows
    folded: Buffer  # scratch for each head's query and result, at the cached key's size
    attended: Buffer
    norm: Weight
    epsilon: float
    rope: Rope
    interleaved: bool
    scale: float
    key_up: tuple[Weight, ...]  # by head
    value_up: tuple[Weight, ...]

    def for_share(self, share: HeadShare) -> Self:
        held = slice(share.queries.start, share.queries.stop)
        width = len(share.queries) * self.latent.width
        return replace(
            self,
            folded=self.folded._replace(width=width),
            attended=self.attended._replace(width=width),
            key_up=self.key_up[held],
            value_up=self.value_up[held],
        )


@dataclass(frozen=True, kw_only=True)
class _Convolving(StateOperation):
    """Convolves each channel with its own taps, of which the last meets the current token."""

    label = "convolution"

    taps: int
    weight: Weight  # a channel's taps are adjacent; a part for each segment that is convolved
    bias: Weight | None

    @property
    def channels(self) -> int:
        return sum(part.rows for part in self.weight.parts) // self.taps

    def unit_floats(self) -> list[int]:
        """A unit holds the last inputs of its channels, as [taps - 1][channels]."""
        starts = range(0, self.channels, CONVOLUTION_UNIT)
        widths = (min(CONVOLUTION_UNIT, self.channels - start) for start in starts)
        return [(self.taps - 1) * width for width in widths]

    def for_share(self, share: HeadShare) -> Self:
        bias = self.bias and share.of_segments(self.bias)
        return replace(self, weight=share.of_segments(self.weight), bias=bias)


@dataclass(frozen=True, kw_only=True)
class Convolution(_Convolving):
    """Replaces the first segments with the SiLU of their convolution."""


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(_Convolving, Mixer):
    """Of segments x, b and c, gives c * convolution(b * x)."""


@dataclass(frozen=True, kw_only=True)
class _Recurrence(StateOperation, Mixer):
    """The segments are queries and keys, which are shared, and then values, gates and steps.

    With step = softplus(step + step_bias), a head's matrix S first decays by
    exp(-step * exp(log_rates)). It then gains the outer product of the key and an update, and the
    result is the query times S. That is multiplied by the SiLU of the gate.
    """

    label = "recurrence"

    log_rates: Weight
    step_bias: Weight

    @property
    def key_dim(self) -> int:
        return self.heads.segments[0].size

    def unit_floats(self) -> list[int]:
        """A unit is a head's matrix, with its values padded to whole vectors."""
        return [self.key_dim * -(-self.heads.size // _LANES) * _LANES] * self.heads.queries

    def for_share(self, share: HeadShare) -> Self:
        log_rates, step_bias = map(share.of_queries, (self.log_rates, self.step_bias))
        return replace(self, log_rates=log_rates, step_bias=step_bias)


@dataclass(frozen=True, kw_only=True)
class DeltaRule(_Recurrence):
    """The update is sigmoid(b) * (value - key times S), where b is a last segment.

    Queries and keys are first scaled to unit length, and the queries by key_dim^-0.5 too. Each
    head's result is normed before its gate.
    """

    norm: Weight
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class SelectiveScan(_Recurrence):
    """Mamba-2. The update is step * value, and the result gains skip * value before its gate."""

    skip: Weight
    step_limits: tuple[float, float]

    def for_share(self, share: HeadShare) -> Self:
        return replace(super().for_share(share), skip=share.of_queries(self.skip))
