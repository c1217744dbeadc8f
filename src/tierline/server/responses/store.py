"""Finished responses, for later requests to go on from."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tierline.errors import shown
from tierline.server.errors import ApiError

_BYTES_EACH = 512  # what an entry takes beside its JSON


class Stored(NamedTuple):
    """All in JSON, whose size is known."""

    response: bytes
    messages: bytes  # the conversation up to its end, without the instructions
    items: Sequence[bytes]  # of its output

    @property
    def size(self) -> int:
        return _BYTES_EACH + len(self.response) + len(self.messages) + sum(map(len, self.items))


class ResponseStore:
    """In memory, and apart for each owner. The one that was used longest ago makes room."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._entries = OrderedDict[tuple[int, str], Stored]()
        self._lock = threading.Lock()

    def add(self, owner: int, id: str, stored: Stored) -> None:
        if stored.size > self._capacity:
            return
        with self._lock:
            self._entries[owner, id] = stored
            self._size += stored.size
            while self._size > self._capacity:
                self._size -= self._entries.popitem(last=False)[1].size

    def find(self, owner: int, id: str, param: str | None = None) -> Stored:
        with self._lock:
            if stored := self._entries.get((owner, id)):
                self._entries.move_to_end((owner, id))
                return stored
        raise not_stored(id, param)

    def remove(self, owner: int, id: str) -> None:
        with self._lock:
            if not (stored := self._entries.pop((owner, id), None)):
                raise not_stored(id, None)
            self._size -= stored.size


def not_stored(id: str, param: str | None) -> ApiError:
    return ApiError(
        f"the response {shown(id)} is not stored: it had store set to false, or has made room for"
        " newer ones (--response-store-size), or the server has restarted",
        param,
        404,
        "previous_response_not_found" if param == "previous_response_id" else None,
    )
