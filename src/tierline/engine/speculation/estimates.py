"""How often guesses are right, and what they cost, as measured while the engine runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_FADING = 0.995  # in each step; old evidence has to go, or a draft that failed is never tried again
_PRIOR_GUESSES, _MOST_GUESSES = 4, 40  # how many the prior counts as, and how many are remembered
_PRIOR_CHANCE = 0.7
_ROWS_IN_A_STEP = 15  # until measured, reading the weights is taken to cost as much as these rows
_MOST_STEPS_UNCHECKED = 48


class Kind(NamedTuple):
    confidence: float  # the drafter's own idea of its chance
    is_sampled: bool


@dataclass(slots=True)
class _Tally:
    right: float = 0
    seen: float = 0

    def chance(self, prior: float) -> float:
        return (self.right + _PRIOR_GUESSES * prior) / (self.seen + _PRIOR_GUESSES)

    def count(self, is_right: bool) -> None:
        self.fade(1 - 1 / _MOST_GUESSES)
        self.right, self.seen = self.right + is_right, self.seen + 1

    def fade(self, factor: float) -> None:
        self.right, self.seen = self.right * factor, self.seen * factor


class Acceptance:
    """The chance that a guess is right, if those before it are."""

    def __init__(self) -> None:
        self._by_kind = defaultdict[Kind, _Tally](_Tally)
        self._overall = {False: _Tally(), True: _Tally()}

    def of(self, kind: Kind) -> float:
        return self._by_kind[kind].chance(kind.confidence)

    def overall(self, is_sampled: bool) -> float:
        return self._overall[is_sampled].chance(_PRIOR_CHANCE)

    def learn(self, guesses: Sequence[int], kinds: Sequence[Kind], tokens: Sequence[int]) -> None:
        """From the tokens that came. The last shows whether a guess that was not run was right."""
        for guess, kind, token in zip(guesses, kinds, tokens, strict=False):
            self._by_kind[kind].count(guess == token)
            self._overall[kind.is_sampled].count(guess == token)
            if guess != token:
                return

    def fade(self) -> None:
        for tally in *self._overall.values(), *self._by_kind.values():
            tally.fade(_FADING)


class Prices(NamedTuple):
    """In nanoseconds, for one size of batch."""

    requests: int
    step: float  # without drafts
    row: float  # that a draft adds to the step
    token: float  # of output, lately

    @property
    def least_chance(self) -> float:
        """At which a guess saves as much time as it takes to check."""
        return self.row / self.token


class StepCosts:
    """Of the steps that generate for about as many requests.

    A row's cost comes from the differences between neighbouring steps, since a machine's speed
    drifts too much to compare distant ones.
    """

    def __init__(self) -> None:
        self._step = self._spread = self._covariance = self._time = self._tokens = 0.0
        self._last = 0, 0, 0.0
        self._steps_to_check = 0

    def prices(self, requests: int) -> Prices | None:
        """None asks for a step without drafts. Drafts of a steady length would hide their cost."""
        if self._steps_to_check <= 0:
            return None
        token = min(self._step / requests, self._time / self._tokens)
        return Prices(requests, self._step, self._row(requests), token)

    def observe(self, requests: int, extra_rows: int, tokens: int, nanoseconds: float) -> None:
        if self._step:  # a row costs no more than a request does, so a longer step was held up
            nanoseconds = min(nanoseconds, 1.5 * self._step * (1 + extra_rows / requests))
        last_requests, last_rows, last_ns = self._last
        self._last = requests, extra_rows, nanoseconds
        change = extra_rows - last_rows if requests == last_requests else 0
        self._spread = _FADING * self._spread + change * change
        self._covariance = _FADING * self._covariance + change * (nanoseconds - last_ns)
        if extra_rows:
            self._steps_to_check -= 1
        else:  # the better a row's cost is known, the longer it goes unchecked
            known = self._spread / _prior_spread(requests)
            self._steps_to_check = min(1 + int(known), _MOST_STEPS_UNCHECKED)
        plain = max(nanoseconds - extra_rows * self._row(requests), nanoseconds / (1 + extra_rows))
        self._step += (plain - self._step) / 4 if self._step else plain
        self._time = 0.9 * self._time + nanoseconds
        self._tokens = 0.9 * self._tokens + tokens

    def add_drafting(self, nanoseconds: int) -> None:
        self._time += nanoseconds

    def _row(self, requests: int) -> float:
        prior, weight = self._step / (requests + _ROWS_IN_A_STEP), _prior_spread(requests)
        return max((self._covariance + weight * prior) / (self._spread + weight), prior / 8)


def _prior_spread(requests: int) -> float:
    """The prior counts as one change of so many rows that they take an eighth of a step."""
    return ((requests + _ROWS_IN_A_STEP) / 8) ** 2
