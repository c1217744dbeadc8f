"""How long a step takes, from what is in it."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tierline.core.groups import Window
from tierline.runtime.cache_groups import CacheGroups

Piece = tuple[float, float, bool]  # of one request: its position, its tokens, whether it samples
Curve = tuple[tuple[int, float], ...]  # two or more points: a count, and its seconds


class Work(NamedTuple):
    tokens: float
    samples: float
    decode_context: float  # earlier tokens that are read for a single new one
    prefill_context: float  # those that are read for a chunk
    prefill_pairs: float  # of a chunk's token and an earlier one that it attends to


class Attention:
    """Counts a step's work for a model whose layers may see only a window."""

    def __init__(self, groups: CacheGroups) -> None:
        self._tables = len(groups.tables)
        self._windows = [group.tokens for group in groups.tables if isinstance(group, Window)]

    def _seen(self, position: float) -> float:
        hidden = sum(max(0, position - window) for window in self._windows)
        return position - hidden / self._tables

    def work_of(self, pieces: Iterable[Piece]) -> Work:
        tokens = samples = decode = prefill = pairs = 0.0
        seen = self._seen if self._windows else float
        for position, count, is_sampled in pieces:
            tokens += count
            samples += is_sampled
            if count <= 1:
                decode += seen(position)
            else:
                prefill += seen(position)
                pairs += count * seen(position + count / 2)
        return Work(tokens, samples, decode, prefill, pairs)


def _along(curve: Curve, count: float) -> float:
    """The first and the last segment go on beyond their ends."""
    index = min(max(1, bisect_left(curve, (count,))), len(curve) - 1)
    (low, start), (high, end) = curve[index - 1], curve[index]
    return start + (end - start) * (count - low) / (high - low)


@dataclass(frozen=True)
class StepCosts:
    """In seconds. Each field is the cost of `Work`'s field of the same name."""

    tokens: Curve
    samples: Curve
    decode_context: float
    prefill_context: float
    prefill_pairs: float

    def seconds(self, work: Work) -> float:
        return (
            _along(self.tokens, work.tokens)
            + _along(self.samples, work.samples)
            + self.decode_context * work.decode_context
            + self.prefill_context * work.prefill_context
            + self.prefill_pairs * work.prefill_pairs
        )


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    step: StepCosts
    request: float = 0  # for the server to take one in and to end it
    streamed_step: float = 0  # for the server to wake up and send a step's tokens
    streamed_token: float = 0  # and for each of them
    host_block: float = 0  # to swap it with one of the first tier
    disk_block: float = 0  # to load it
    store_write: float = 0  # what writing a block in the background takes from the steps
    remote_block: float = 0  # to load it; this depends on the network, so it is not measured
    fresh_block: float = 0  # for the system to give memory to one that was never used
    request_share: float = 1  # the part of `request` that holds up the steps running meanwhile
