"""The kinds of layer that carry information between tokens. Names are as in `spec`.

Each has `query_heads`, which ranks may divide, and `weights_per_column`: about how many weights a
token passes in it, for each value of the residual.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from tierline.model.rope import Rope


class QkNormSpan(Enum):
    """What one RMS norm of the queries, or of the keys, spans."""

    HEAD = auto()
    ALL_HEADS = auto()


@dataclass(frozen=True)
class QueryGrowth:
    """A query at position p is multiplied by 1 + beta * ln(1 + p // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None  # how many keys a query sees, its own included
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: QkNormSpan | None = None
    query_growth: QueryGrowth | None = None
    score_cap: float | None = None  # c, in c * tanh(score / c)
    value_norm: bool = False  # by head, and without a weight
    output_gate: bool = False  # each head's query is followed by a gate for its output
    sinks_name: str | None = None  # whole; a score for each head, which joins its softmax
    kv_layer: int | None = None  # an earlier layer, whose keys and values it reads as its own
    # One name stands for a tensor that holds all three.
    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output_name: str = "self_attn.o_proj"
    qk_norm_names: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")

    @property
    def weights_per_column(self) -> int:
        kv_heads = self.kv_heads if self.kv_layer is None else 0
        return ((2 + self.output_gate) * self.query_heads + 2 * kv_heads) * self.head_dim


@dataclass(frozen=True)
class LatentAttentionSpec:
    """All heads' keys and values are projections of one latent, beside one key that RoPE turns."""

    query_heads: int
    query_rank: int | None  # of a latent from which the queries come too
    latent_size: int
    plain_dim: int  # the part of a query or key that does not turn
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool  # whether RoPE pairs adjacent values
    bias: bool = False
    split_ups: bool = False  # whether the keys' and the values' projections have a tensor each

    @property
    def weights_per_column(self) -> int:
        queries = self.query_rank or self.query_heads * self.plain_dim
        return queries + self.latent_size + 2 * self.query_heads * self.value_dim


@dataclass(frozen=True)
class ShortConvolutionSpec:
    """Gates its input, convolves each channel over the last few tokens, and gates the result."""

    query_heads: int  # runs of channels, which only serve to divide them
    head_dim: int
    taps: int
    bias: bool = False

    @property
    def weights_per_column(self) -> int:
        return 4 * self.query_heads * self.head_dim


@dataclass(frozen=True)
class _RecurrenceSpec:
    """Each head keeps a matrix of key_dim by value_dim. Groups of heads share a query and a key."""

    query_heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution that comes first

    @property
    def weights_per_column(self) -> int:
        return 3 * self.query_heads * self.value_dim + 2 * self.key_heads * self.key_dim


@dataclass(frozen=True)
class DeltaRuleSpec(_RecurrenceSpec):
    grouped_tensors: bool = False  # whether the projections are fused, and ordered by key head


@dataclass(frozen=True)
class MambaSpec(_RecurrenceSpec):
    """Mamba-2, whose C, B and x are the query, the key and the value."""

    step_limits: tuple[float, float]
    convolution_bias: bool
    bias: bool
    name: str


MixerSpec: TypeAlias = (
    AttentionSpec | LatentAttentionSpec | ShortConvolutionSpec | DeltaRuleSpec | MambaSpec
)
