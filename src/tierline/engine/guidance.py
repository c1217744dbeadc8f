"""Advances grammars beside the engine, so that a slow one holds back only its own request."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from tierline.core.request import Request
from tierline.text.grammar import Guide

_WAIT_SECONDS = 0.01  # most masks take a fraction of this, and so miss no step


Guided = tuple[Request, Guide]


class Guidance:
    """Belongs to the engine's thread, but for `wake`."""

    def __init__(self, most_requests: int, wake: Callable[[], None]) -> None:
        self._workers = ThreadPoolExecutor(most_requests, "tierline-grammar")
        self._wake = wake
        self._done: deque[tuple[Request, str | None]] = deque()
        self._closed = False

    def start(self, guided: Iterable[Guided]) -> None:
        """Each guide takes its request's last token. The request is held until `take_done`."""
        families = defaultdict[object, list[Guided]](list)
        for request, guide in guided:
            request.held = True
            families[guide.family].append((request, guide))
        wait([self._workers.submit(self._advance, own) for own in families.values()], _WAIT_SECONDS)

    def take_done(self) -> Iterator[tuple[Request, str | None]]:
        """Each with an error, if its output cannot go on."""
        while self._done:
            request, error = self._done.popleft()
            request.held = False
            yield request, error

    def close(self) -> None:
        self._closed = True
        self._workers.shutdown(wait=False)

    def _advance(self, family: list[Guided]) -> None:
        """A request's choices share one thread, and the first to fail ends the rest."""
        error = None
        for request, guide in family:
            if not (error or request.finished or self._closed):
                try:
                    error = guide.advance(request.tokens[-1])
                except Exception as fault:  # or the request would be held for ever
                    error = f"the grammar failed: {fault!r}"
            self._done.append((request, error))
        self._wake()
