"""The requests that wait to start."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from itertools import count

from tierline.core.request import Request


class WaitingQueue(Mapping[int, Request]):
    """By id. It iterates in order of priority, and then of arrival."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int, Request]] = {}
        self._order: list[tuple[int, int, Request]] = []
        self._turns = count(1)

    def __getitem__(self, request_id: int) -> Request:
        return self._places[request_id][2]

    def __iter__(self) -> Iterator[int]:
        return (request.id for _, _, request in self._order)

    def __len__(self) -> int:
        return len(self._order)

    def first(self, most: int) -> list[Request]:
        return [request for _, _, request in self._order[:most]]

    def add(self, request: Request, at_front: bool = False) -> None:
        """The front is that of the requests with its priority."""
        turn = next(self._turns)
        place = self._places[request.id] = request.priority, -turn if at_front else turn, request
        insort(self._order, place)

    def remove(self, request: Request) -> None:
        del self._order[bisect_left(self._order, self._places.pop(request.id))]
