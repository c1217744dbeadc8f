"""What the engine asks of a backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tierline.core.plan import Plan

# Before a draw, the penalty divides the token's logit if that is positive and multiplies it if not,
# and then the bias is added.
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
