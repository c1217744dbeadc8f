"""Records the times, lengths and shared prefixes of requests, and nothing of what they say.

docs/workloads.md describes the rows, which later releases must go on reading.
"""

import hashlib
import json
import logging
import os
import queue
import secrets
import threading
import time
from array import array
from typing import NamedTuple

from tierline.errors import InputError, shown

logger = logging.getLogger(__name__)

VERSION, BLOCK_TOKENS = 1, 16
KEY_VARIABLE = "TIERLINE_TRACE_KEY"
_SHORTEST_KEY, _MOST_QUEUED = 16, 4096
_ID_SHIFT = 256 - 53  # JSON readers keep 53 bits


class Served(NamedTuple):
    arrived_ns: int  # by perf_counter
    prompt: "array[int]"
    salt: str | None
    output_tokens: int


def trace_key() -> str:
    """Without the key, nobody can test a guessed prompt against the hashes."""
    key = os.environ.get(KEY_VARIABLE, secrets.token_hex(32)).strip()
    if len(key) < _SHORTEST_KEY:
        raise InputError(f"{KEY_VARIABLE} needs at least {_SHORTEST_KEY} characters")
    return key


class TraceRecorder:
    """Appends whole lines from a thread of its own, so replicas can share a file."""

    def __init__(self, path: str) -> None:
        self._key = hashlib.blake2s(trace_key().encode(errors="surrogateescape")).digest()
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except (OSError, ValueError) as error:
            raise InputError(f"--record-trace cannot write {shown(path)}: {error}") from None
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()
        self._queue, self._has_lost = queue.Queue[Served | None](_MOST_QUEUED), False
        self._writer = threading.Thread(target=self._write, name="tierline-trace", daemon=True)
        self._writer.start()

    def record(self, request: Served) -> None:
        try:
            self._queue.put_nowait(request)
        except queue.Full:
            self._lose("the file takes them too slowly")

    def close(self) -> None:
        self._queue.put(None)
        self._writer.join()
        os.close(self._file)

    def _hash_ids(self, request: Served) -> list[int]:
        """Each covers the salt and all tokens so far, as the cache's keys do."""
        state, ids = hashlib.blake2s(json.dumps(request.salt).encode(), key=self._key), []
        for end in range(BLOCK_TOKENS, len(request.prompt) + 1, BLOCK_TOKENS):
            state.update(request.prompt[end - BLOCK_TOKENS : end])
            ids.append(int.from_bytes(state.digest()) >> _ID_SHIFT)
        return ids

    def _write(self) -> None:
        while request := self._queue.get():
            row = {
                "trace_version": VERSION,
                "timestamp_ms": (self._epoch_ns + request.arrived_ns) // 10**6,
                "input_length": len(request.prompt),
                "output_length": request.output_tokens,
                "hash_ids": self._hash_ids(request),
            }
            line = (json.dumps(row, separators=(",", ":")) + "\n").encode()
            try:
                if (written := os.write(self._file, line)) < len(line):
                    os.ftruncate(self._file, os.fstat(self._file).st_size - written)
                    self._lose("the volume is full")
            except OSError as error:
                self._lose(str(error))

    def _lose(self, cause: str) -> None:
        if not self._has_lost:
            self._has_lost = True
            logger.warning("The trace is missing requests: %s", cause)
