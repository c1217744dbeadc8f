"""What a protocol has to do with the engine's outputs. Each holds only what is new in it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from tierline.outputs import RequestOutput
from tierline.server.errors import ApiError
from tierline.server.preprocess import PreparedRequest
from tierline.server.schemas import Json


class Reply(ABC):
    # Whether a stream's events are named by their types. If not, it ends with [DONE].
    names_events: ClassVar[bool] = False

    def __init__(self, prepared: PreparedRequest, id: str) -> None:
        self.prepared, self.id = prepared, id
        self.prompt_tokens = sum(map(len, prepared.prompts))
        self.output_tokens = 0
        self._cached_tokens = [0] * len(prepared.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens)

    @abstractmethod
    def whole(self, outputs: Iterable[RequestOutput]) -> Json:
        """From each prompt's only output."""

    @abstractmethod
    def chunks(self, prompt: int, output: RequestOutput) -> Iterator[Json]: ...

    @abstractmethod
    def last_chunks(self) -> list[Json]: ...

    @abstractmethod
    def error_chunks(self, error: ApiError) -> list[Json]: ...
