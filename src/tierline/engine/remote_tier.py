"""The engine's side of the remote tier: its look-ups, and whether a load beats computing."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tierline.core.transfers import Load, LookUp, Transfer
from tierline.storage.remote.look_ups import LookUps

_LEAST_SECONDS, _UNMEASURED_SECONDS, _MOST_SECONDS = 0.5, 5.0, 30.0  # that a load is given
_SECONDS_BETWEEN_TRIES = 5.0  # of a store that seems too slow, in case it has recovered
_TRIES_SHARE = 0.05  # of the time, at most
_UNNOTICED_SECONDS = 0.02  # for a look-up
_MEASURED_TOKENS = 16  # a step with fewer says little about the speed of prompts


class _Rate:
    """Seconds for each unit, over sums that fade."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: float) -> None:
        self._seconds, self._units = self._seconds / 2 + seconds, self._units / 2 + units

    def of(self, units: int) -> float | None:
        return units * self._seconds / self._units if self._units else None


class RemoteTier:
    """Belongs to the engine's thread, but for `loaded`."""

    def __init__(self, look_ups: LookUps, is_up: Callable[[], bool], block_tokens: int) -> None:
        self._look_ups, self._is_up, self._block_tokens = look_ups, is_up, block_tokens
        self._answers: deque[tuple[int, frozenset[bytes]]] = deque()
        self._loading, self._computing = _Rate(), _Rate()
        self._loads: dict[int, tuple[float, Sequence[int]]] = {}
        self._next_try = self._next_question = 0.0

    def is_worth_asking(self, tokens: int) -> bool:
        if not self._is_up() or self._look_ups.is_stuck:
            return False
        now, seconds = time.monotonic(), self._look_ups.seconds
        is_slow = seconds > max(self._computing.of(tokens) or math.inf, _UNNOTICED_SECONDS)
        if is_slow and now < self._next_question:
            return False
        self._next_question = now + _SECONDS_BETWEEN_TRIES
        return True

    def is_quicker(self, blocks: int, tokens: int) -> bool:
        loading, computing = self._loading.of(blocks), self._computing.of(tokens)
        if loading is None or computing is None or time.monotonic() > self._next_try:
            return True
        return self._look_ups.seconds + loading < computing

    def look_up(self, questions: Sequence[LookUp], wake: Callable[[], None]) -> None:
        def answer(request_id: int, found: frozenset[bytes]) -> None:
            self._answers.append((request_id, found))
            wake()

        for request_id, keys in questions:
            self._look_ups.start(keys, partial(answer, request_id))

    def take_answers(self) -> Iterator[tuple[int, frozenset[bytes]]]:
        while self._answers:
            yield self._answers.popleft()

    def timed(self, transfer: Transfer) -> Transfer:
        """A load gets twice the time that computing as many blocks would take."""
        if not (isinstance(transfer, Load) and transfer.remote):
            return transfer
        now = time.monotonic()
        self._loads[transfer.request_id] = now, transfer.remote
        self._next_try = now + _SECONDS_BETWEEN_TRIES
        computing = self._computing.of(2 * len(transfer.remote) * self._block_tokens)
        seconds = min(max(computing or _UNMEASURED_SECONDS, _LEAST_SECONDS), _MOST_SECONDS)
        return transfer._replace(seconds=seconds)

    def loaded(self, request_id: int, good: int) -> None:
        """One that ran out of time counts by what it brought. A missing block is no slowness."""
        if load := self._loads.pop(request_id, None):
            seconds, places = time.monotonic() - load[0], load[1]
            brought = sum(place < good for place in places)
            if brought == len(places) or seconds >= _LEAST_SECONDS:
                self._loading.add(max(0, seconds - self._look_ups.seconds), brought or 0.5)
                pause = max(_SECONDS_BETWEEN_TRIES, seconds / _TRIES_SHARE)
                self._next_try = time.monotonic() + pause

    def computed(self, tokens: int, nanoseconds: int) -> None:
        if tokens >= _MEASURED_TOKENS:
            self._computing.add(nanoseconds / 1e9, tokens)
