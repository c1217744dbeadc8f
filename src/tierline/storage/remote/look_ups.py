"""Asks a store which blocks it has, in the background and within a deadline."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import compress

from tierline.storage.block_file import name_of
from tierline.storage.store import BlockStore

DEADLINE_SECONDS = 0.25
_SECONDS_EACH = 50e-6  # more for each key
_Question = tuple[Sequence[bytes], Callable[[frozenset[bytes]], None]]


class LookUps:
    """Questions that wait together go in one round trip. A late answer is that nothing is there."""

    def __init__(self, store: BlockStore, namespace: bytes) -> None:
        self._store, self._namespace = store, namespace
        self._questions = queue.SimpleQueue[_Question | None]()
        self._asked = queue.SimpleQueue[tuple[list[str], Future[list[bool]]] | None]()
        self._overdue: Future[list[bool]] | None = None
        self.seconds = 0.0  # about what one takes
        for serve in self._answer, self._ask:
            threading.Thread(target=serve, name="tierline-look-up", daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def start(self, keys: Sequence[bytes], done: Callable[[frozenset[bytes]], None]) -> None:
        self._questions.put((keys, done))

    def close(self) -> None:
        self._questions.put(None)
        self._asked.put(None)

    def _answer(self) -> None:
        while first := self._questions.get():
            batch = [first, *(self._questions.get() for _ in range(self._questions.qsize()))]
            questions = list(filter(None, batch))
            found = self._found(list({key for keys, _ in questions for key in keys}))
            for keys, done in questions:
                done(found.intersection(keys))
            if len(questions) < len(batch):
                return

    def _found(self, keys: list[bytes]) -> frozenset[bytes]:
        if self.is_stuck:
            return frozenset()
        future, started = Future[list[bool]](), time.perf_counter()
        self._asked.put(([name_of(self._namespace, key) for key in keys], future))
        try:
            answers = future.result(DEADLINE_SECONDS + _SECONDS_EACH * len(keys))
        except TimeoutError:
            self._overdue, self.seconds = future, DEADLINE_SECONDS
            self._store.fault("look for a block", TimeoutError("the store is too slow"))
            return frozenset()
        # It falls at once and rises step by step, since one look-up may have waited for a core.
        self.seconds = min(time.perf_counter() - started, 2 * self.seconds or DEADLINE_SECONDS)
        return frozenset(compress(keys, answers))

    def _ask(self) -> None:
        while asked := self._asked.get():
            asked[1].set_result(self._store.look_up(asked[0]))
