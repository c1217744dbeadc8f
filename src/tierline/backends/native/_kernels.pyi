import enum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]

LANES: int

class Cancelled(Exception): ...

class Dtype(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4
    int16 = 5
    fp8 = 6
    power = 7
    coded = 8

def supported_targets() -> list[str]: ...
def matches_scalar(target: str, /) -> bool: ...
def matrix_bytes(dtype: Dtype, outputs: int, inputs: int, /) -> int: ...
def pack_rows(
    target: str,
    source: _Bytes,
    source_dtype: Dtype,
    inputs: int,
    matrix: _Bytes,
    dtype: Dtype,
    first_output: int,
    part_count: int,
    part: int,
) -> bool: ...

class Matrix:
    def __init__(self, data: _Bytes, dtype: Dtype, outputs: int, inputs: int) -> None: ...

class CodedLayout:
    def __init__(
        self,
        dtype: Dtype,
        inputs: int,
        bits: int,
        table: list[int],
        planes: list[tuple[Dtype, int]],
        order: NDArray[np.int32] | None,
        has_short_groups: bool,
    ) -> None: ...
    def matrix_bytes(self, outputs: int, /) -> int: ...
    def matrix(self, data: _Bytes, outputs: int) -> Matrix: ...
    def pack_rows(
        self, source: _Bytes, matrix: _Bytes, first_output: int, part_count: int, part: int
    ) -> bool: ...

class Transport: ...

def mpi_transport(
    isend: int, irecv: int, test: int, communicator: int, byte_type: int, handle_bytes: int, /
) -> Transport: ...

class KvCache:
    def __init__(
        self,
        memory: _Bytes,
        dtype: Dtype,
        block_count: int,
        block_tokens: int,
        block_bytes: int,
        in_words: bool,
        windows: list[int],
        state_blocks: int,
    ) -> None: ...

class Limits:
    def __init__(self, threads: int, pass_rows: int, head_rows: int, expert_rows: int) -> None: ...

class Executor:
    def __init__(
        self,
        target: str,
        program: dict[str, object],
        cache: KvCache,
        limits: Limits,
        transport: Transport | None,
    ) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        spans: _Bytes,
        tables: _Bytes,
        blocks: NDArray[np.int32],
        draws: _Bytes,
        adjustments: _Bytes,
        masks: _Bytes,
        logits: NDArray[np.float32] | None = None,
    ) -> list[tuple[int, list[tuple[int, float, int]]] | None]: ...
    def take_profile(self) -> list[tuple[float, float, int, int]]: ...
    def cancel(self) -> None: ...
