"""What the engine asks of a backend, and what a rank asks of its part of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tierline.core.plan import Plan
from tierline.model.cache_layout import Tables
from tierline.model.program import Program
from tierline.storage.memory import BlockMemory

# Before a draw, the penalty divides the token's logit if that is positive and multiplies it if not,
# and then the bias is added. A token has at most one penalty, which comes before its biases.
ADJUSTMENT = np.dtype([("token", np.int32), ("penalty", np.float32), ("bias", np.float32)])


class Draw(NamedTuple):
    """A row of the step whose logits are needed, to draw the next token or to score a known one."""

    row: int
    known_token: int = -1
    logprobs: int = -1  # how many of the likeliest tokens to list; -1 for no scores at all
    top_k: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    adjustments: NDArray[np.void] | None = None
    mask: bytes | None = None  # a bit for each token, lowest first; 0 bans it


Score = tuple[int, float, int]  # a token, its log-probability and its rank

# The token, which is -1 if the logits were not finite; then its score and those of the likeliest.
Outcome = tuple[int, list[Score]]


class StepCancelled(Exception):
    """The backend was cancelled, and runs no more steps."""


Pending = Callable[[], list[Outcome]]  # waits for a step, and gives an outcome for each draw


class Backend(Protocol):
    """Runs Plans in the order in which they are started."""

    def start(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None = None
    ) -> Pending:
        """`logits`, if given, is a flat array that receives a copy of each draw's."""

    def cancel(self) -> None:
        """Ends the wait for a step soon. May be called from any thread."""


class Gpu(NamedTuple):
    number: int
    name: str
    uuid: str
    bytes: int


class Needs(NamedTuple):
    """Known before anything is loaded. With a GPU, the weights and blocks are in its memory."""

    kernels: str
    dtype: str
    cache_dtype: str
    weight_bytes: int
    scratch_bytes: int  # about the most host memory that a step takes
    block_bytes: int
    gpu: Gpu | None = None
    free_gpu_bytes: int = 0  # what other programs have left
    tables: Tables = Tables()
    formats: tuple[str, ...] = ()  # of a quantised checkpoint, the one with most weights first
    expanded_formats: tuple[str, ...] = ()  # those of which some weights are kept as floats
    expanded_bytes: int = 0


class Cost(NamedTuple):
    """Of one kind of operation, over all layers and steps."""

    name: str
    seconds: float
    waiting_seconds: float  # the part of that for which the average thread waited for the others
    bytes: int  # of weights or cache, read
    operations: int  # multiplications and additions on those


class RankBackend(Protocol):
    """Call `load`, `warm_up` and `allocate` in that order, and `close` in any case."""

    program: Program  # this rank's
    needs: Needs
    # These two decide a block's bytes, along with the model and the cache's settings.
    numerics: str
    weight_dtypes: Sequence[str]

    def load(self, threads: int) -> None: ...

    def warm_up(self) -> int:
        """All ranks do this together. Returns the GPU's free memory after the largest step."""

    def allocate(self, blocks: int, host_blocks: int) -> BlockMemory: ...

    def run(
        self, plan: Plan, draws: Sequence[Draw], logits: NDArray[np.float32] | None = None
    ) -> list[Outcome | None]:
        """Returns when the step's blocks are written. None is a draw that another rank makes."""

    def cancel(self) -> None: ...

    def take_profile(self) -> list[Cost]:
        """The costs since the last call. Nothing is measured before the first."""

    def device_peak_bytes(self) -> int: ...

    def close(self) -> None: ...
