"""Advances grammars, the slow ones beside the engine, where they hold back only their request."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from tierline.core.request import Request
from tierline.text.grammar import Family, Guide

# Waking another thread can cost more than most masks do, so those stay on the engine's.
_QUICK_SECONDS = 0.005
_WAIT_SECONDS = 0.01  # for the others, before a step goes ahead without them

Guided = tuple[Request, Guide]


class Guidance:
    """Belongs to the engine's thread."""

    def __init__(self, most_requests: int) -> None:
        self._workers = ThreadPoolExecutor(most_requests, "tierline-grammar")
        self._done: deque[tuple[Request, str | None]] = deque()
        self._closed = False

    def start(self, guided: Iterable[Guided], wake: Callable[[], None]) -> None:
        """Each guide takes its request's last token. The request is held until `take_done`."""
        families = defaultdict[Family, deque[Guided]](deque)
        for request, guide in guided:
            request.held = True
            families[guide.family].append((request, guide))
        handed_over = []
        for family, choices in families.items():
            if not (family.is_large or family.was_slow):
                self._advance(family, choices, beside=False)
            if choices:
                handed_over.append(self._workers.submit(self._advance, family, choices, True))
                handed_over[-1].add_done_callback(lambda _: wake())
        if handed_over:
            wait(handed_over, _WAIT_SECONDS)

    def take_done(self) -> Iterator[tuple[Request, str | None]]:
        """Each with an error, if its output cannot go on."""
        while self._done:
            request, error = self._done.popleft()
            request.held = False
            yield request, error

    def close(self) -> None:
        self._closed = True
        self._workers.shutdown(wait=False)

    def _advance(self, family: Family, choices: deque[Guided], beside: bool) -> None:
        """The first choice to fail ends the rest. The engine's thread leaves what would be slow."""
        error, started = None, time.perf_counter()
        while choices and (beside or error or not family.was_slow):
            request, guide = choices.popleft()
            if not (error or request.finished or self._closed):
                try:
                    error = guide.advance(request.tokens[-1], release_gil=beside)
                except Exception as fault:  # or the request would be held for ever
                    error = f"the grammar failed: {fault!r}"
            family.was_slow = time.perf_counter() - started > _QUICK_SECONDS
            self._done.append((request, error))
