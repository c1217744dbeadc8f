import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Floats: TypeAlias = NDArray[np.float32] | None
_Operation: TypeAlias = (
    Embed | Norm | Linear | RopeStore | Attention | Route | Experts | Exchange | SelectRows
)

LANES: int

class Cancelled(Exception): ...

class Dtype(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4

class Epilogue(enum.Enum):
    STORE = 0
    RESIDUAL = 1
    GATE = 2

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

class Range:
    def __init__(self, begin: int, end: int, /) -> None: ...

class Region:
    def __init__(self, rows: Range, columns: Range, /) -> None: ...

class Parcel:
    def __init__(self, ranks: Sequence[int], regions: Sequence[Region], /) -> None: ...

class Routes:
    def __init__(self, sends: Sequence[Parcel], receives: Sequence[Parcel], /) -> None: ...

class Shard:
    def __init__(
        self, parts: int, rows: Range, draws: Range, query_group: int, skipped_queries: int, /
    ) -> None: ...

class ExpertShard:
    def __init__(
        self,
        first_expert: int,
        first_inner: int,
        first_output: int,
        columns: Range,
        inner_routes: Routes,
        output_routes: Routes,
        /,
    ) -> None: ...

class Exchange:
    def __init__(self, input: int, output: int, routes: Routes, /) -> None: ...

class Transport: ...

def mpi_transport(
    isend: int, irecv: int, test: int, communicator: int, byte_type: int, handle_bytes: int, /
) -> Transport: ...

class Embed:
    def __init__(
        self, output: int, table: Matrix, scale: float, first_token: int, routes: Routes, /
    ) -> None: ...

class Norm:
    def __init__(self, input: int, output: int, weight: _Floats, epsilon: float, /) -> None: ...

class Linear:
    def __init__(
        self,
        input: int,
        output: int,
        weight: Matrix,
        bias: _Floats,
        epilogue: Epilogue,
        scale: float,
        first_column: int,
        /,
    ) -> None: ...

class RopeStore:
    def __init__(
        self, input: int, layer: int, query_norm: _Floats, key_norm: _Floats, epsilon: float, /
    ) -> None: ...

class Attention:
    def __init__(
        self, input: int, output: int, layer: int, scale: float, first_column: int, /
    ) -> None: ...

class Route:
    def __init__(self, input: int, renormalise: bool, /) -> None: ...

class Experts:
    def __init__(
        self,
        input: int,
        output: int,
        gate_up: list[Matrix],
        down: list[Matrix],
        scale: float,
        shard: ExpertShard,
        /,
    ) -> None: ...

class SelectRows:
    def __init__(self, input: int, output: int, /) -> None: ...

class Program:
    def __init__(
        self,
        buffer_widths: Sequence[int],
        body: Sequence[_Operation],
        head: Sequence[_Operation],
        logits: int,
        query_heads: int,
        experts_per_token: int,
        rope_frequencies: Sequence[float],
        rope_scale: float,
        shard: Shard,
    ) -> None: ...

class KvCache:
    def __init__(
        self,
        memory: _Bytes,
        dtype: Dtype,
        block_count: int,
        block_tokens: int,
        layers: int,
        kv_heads: int,
        head_dim: int,
    ) -> None: ...

class Limits:
    def __init__(self, threads: int, pass_rows: int, head_rows: int, expert_rows: int) -> None: ...

class Executor:
    def __init__(
        self,
        target: str,
        program: Program,
        cache: KvCache,
        limits: Limits,
        transport: Transport | None,
    ) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        spans: _Bytes,
        blocks: NDArray[np.int32],
        draws: _Bytes,
        adjustments: _Bytes,
        masks: _Bytes,
        logits: _Floats = None,
    ) -> list[tuple[int, list[tuple[int, float, int]]] | None]: ...
    def take_profile(self) -> list[tuple[float, float, int, int]]: ...
    def cancel(self) -> None: ...
