"""The arithmetic of a step besides its dense products, which has a plain and a Triton form.

Tensors are contiguous, with a row for each token. Sums are taken in float32.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from tierline.model.heads import Heads
from tierline.model.spec import Activation, RouterSpec


class Tiling(NamedTuple):
    """How attention wants a step's work to be divided."""

    tile_rows: int
    spare_splits: int = 0  # beyond the one that each request with one row has
    most_splits: int = 1  # of one context
    split_tokens: int = 1  # a context gets at most one more split for each so many tokens


class Context(NamedTuple):
    """Where the rows of a step find their keys and values.

    A tile is a run of one request's rows, as four integers: its first row, its rows, its first
    position and its request's index in `origins`. A padding row's position is -1.

    The contexts of requests with one row are cut into splits, which can run side by side. There is
    room for a number of splits that depends on the count of such requests alone, as a graph needs.
    """

    singles: Tensor  # the tiles of requests with one row
    tiles: Tensor  # the others, of at most `tile_rows` rows
    first_splits: Tensor  # of each single, and then the count of splits in use
    split_owners: Tensor  # each split's index in `singles`, or -1 if it is not in use
    blocks: Tensor
    origins: Tensor  # where in `blocks` each request's table has, or would have, its block 0


class Scores(NamedTuple):
    """What attention does with the products of queries and keys."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    latent: int | None = None  # if set, a key's first so many columns are its value too


class State(NamedTuple):
    """Where the requests of a step have one layer's recurrent state."""

    memory: Tensor  # float32, a row for each block
    places: Tensor  # [units, 2]: which of a state's blocks a unit is in, and its first column there
    runs: Tensor  # a tile for each request, with all its rows; a padding row's has none
    blocks: Tensor
    before: Tensor  # where in `blocks` each request's old state has its table
    after: Tensor


class Taps(NamedTuple):
    weights: Tensor  # float32, [channels, taps]
    bias: Tensor | None
    silu: bool


class Factors(NamedTuple):
    """Of each row and head, as RecurrenceCall in csrc/kernels/table.h uses them."""

    decays: Tensor
    gains: Tensor
    corrects: bool


class Rotation(NamedTuple):
    cos: Tensor  # float32, [rows, pairs]; value i of a head turns with value i + pairs
    sin: Tensor


class HeadNorms(NamedTuple):
    weights: Tensor  # [1 or 2, head size], for queries and for any keys
    epsilon: float
    values: bool = False  # whether these are normed too, without a weight


class Routing(NamedTuple):
    experts: Tensor  # int32, [rows, experts per token]
    weights: Tensor  # float32


class ExpertWeights(NamedTuple):
    gate_up: Tensor  # [experts held, inner or, if gated, twice that, hidden]
    down: Tensor  # [experts held, hidden, inner]
    first_expert: int
    activation: Activation
    gate_up_bias: Tensor | None = None  # [experts held, outputs]
    down_bias: Tensor | None = None

    @property
    def gated(self) -> bool:
        return self.gate_up.shape[1] > self.down.shape[2]


class Kernels(Protocol):
    """`cache` is one layer's: [blocks, keys and then values of each KV head, tokens, head size].

    A cache of bytes holds float8 (E4M3).
    A latent has no values there. A layer that reads another's cache stores nothing, so `rope_store`
    gets a cache without heads. Rows may have further columns after those that a kernel reads.
    """

    def tiling(self, heads: Heads, element_bytes: int) -> Tiling: ...

    def add_norm(
        self, residual: Tensor, addend: Tensor | None, scale: float, weight: Tensor, epsilon: float
    ) -> Tensor:
        """Adds to the residual in place, and gives its norm in the weight's type."""

    def activate(self, rows: Tensor, activation: Activation, gated: bool) -> Tensor:
        """Gated rows are gates and then ups."""

    def rope_store(
        self,
        rows: Tensor,
        heads: Heads,
        norms: HeadNorms | None,
        rotation: Rotation | None,
        cache: Tensor,
        slots: Tensor,
        factors: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        """Rotates the queries in place. A row whose slot is -1 stores nothing.

        Keys and values are multiplied by their `factors` on their way into a float8 cache.
        """

    def attend(
        self, rows: Tensor, heads: Heads, cache: Tensor, context: Context, scores: Scores
    ) -> Tensor:
        """A padding row gets zeros."""

    def convolve(self, rows: Tensor, taps: Taps, state: State) -> Tensor:
        """Of the rows' first channels, in float32. It updates the state."""

    def recur(
        self, queries_keys: Tensor, values: Tensor, heads: Heads, factors: Factors, state: State
    ) -> Tensor:
        """In float32. The first two have any stride between their rows. It updates the state."""

    def route(self, logits: Tensor, router: RouterSpec, bias: Tensor | None) -> Routing:
        """Ties go to the lower expert or group. The bias affects the choice, not the weights."""

    def mix(self, rows: Tensor, routing: Routing, experts: ExpertWeights) -> Tensor:
        """The weighted sum of the chosen experts' outputs, over those that are held."""
