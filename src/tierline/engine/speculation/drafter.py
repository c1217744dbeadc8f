"""What a drafter is asked for, and what it is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tierline.engine.job import Job
from tierline.engine.speculation.estimates import Acceptance, Kind, Prices


@dataclass(slots=True, eq=False)
class Draft:
    """Guesses at one request's next tokens."""

    job: Job
    most: int
    acceptance: Acceptance
    tokens: list[int] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each is right, and all before it

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def usual_chance(self) -> float:
        """Of a guess that has yet to be made."""
        return self.acceptance.overall(self.job.params.temperature > 0)

    def add(self, token: int, confidence: float) -> bool:
        """Returns whether there is room for another.

        Guesses with equal `confidence` are judged together, so it should take few values.
        """
        if token in self.job.request.stop_tokens:  # the draw before it ends the output anyway
            return False
        kind = Kind(confidence, self.job.params.temperature > 0)
        self.chances.append(self.chance * self.acceptance.of(kind))
        self.tokens.append(token)
        self.kinds.append(kind)
        return len(self.tokens) < self.most


class Drafter(Protocol):
    """Nothing that it does can change an output."""

    def fill(self, drafts: Sequence[Draft], prices: Prices) -> None:
        """Adds guesses for as long as they seem worth their time."""

    def release(self, job: Job) -> None:
        """The job has ended."""

    def forget(self) -> None:
        """Drops what it keeps of jobs that have ended."""
