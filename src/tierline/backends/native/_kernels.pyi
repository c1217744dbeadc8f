import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Floats: TypeAlias = NDArray[np.float32] | None
_Operation: TypeAlias = Embed | Norm | Linear | RopeStore | Attention | Route | Experts | SelectRows

LANES: int

class Cancelled(Exception): ...

class Dtype(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

class Epilogue(enum.Enum):
    STORE = 0
    RESIDUAL = 1
    GATE = 2

def supported_targets() -> list[str]: ...
def matches_scalar(target: str, /) -> bool: ...
def pack_rows(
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

class Embed:
    def __init__(self, output: int, table: Matrix, scale: float, /) -> None: ...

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
        /,
    ) -> None: ...

class RopeStore:
    def __init__(
        self, input: int, layer: int, query_norm: _Floats, key_norm: _Floats, epsilon: float, /
    ) -> None: ...

class Attention:
    def __init__(self, input: int, output: int, layer: int, scale: float, /) -> None: ...

class Route:
    def __init__(self, input: int, renormalise: bool, /) -> None: ...

class Experts:
    def __init__(
        self, input: int, output: int, gate_up: list[Matrix], down: list[Matrix], scale: float, /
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
        self, target: str, program: Program, cache: KvCache, limits: Limits, /
    ) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        spans: _Bytes,
        blocks: NDArray[np.int32],
        draws: _Bytes,
        adjustments: _Bytes,
        logits: _Floats = None,
    ) -> list[tuple[int, list[tuple[int, float, int]]]]: ...
    def cancel(self) -> None: ...
