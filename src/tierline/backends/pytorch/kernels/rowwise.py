"""Triton kernels that pass over each row once: the norm, activations and rope-and-store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tierline.backends.pytorch.kernels import float8
from tierline.backends.pytorch.kernels.curves import activated, constants_of
from tierline.backends.pytorch.kernels.float8 import narrowed
from tierline.backends.pytorch.kernels.interface import HeadNorms, Rotation
from tierline.model.heads import Heads
from tierline.model.spec import Activation

_GATE_COLUMNS = 1024
_HEADS_AT_ONCE = 8


@triton.jit
def _add_norm(
    residual: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    scale: float,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += scale * tl.load(addend + places, inside, 0.0).to(tl.float32)
        tl.store(residual + places, values, inside)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(output + places, values * tl.load(weight + columns, inside).to(tl.float32), inside)


def add_norm(
    residual: Tensor, addend: Tensor | None, scale: float, weight: Tensor, epsilon: float
) -> Tensor:
    rows, width = residual.shape
    output, padded = torch.empty_like(residual, dtype=weight.dtype), triton.next_power_of_2(width)
    warps = min(max(padded // 512, 1), 16)
    _add_norm[rows,](
        residual, addend, weight, output, scale, epsilon, width, padded, num_warps=warps
    )
    return output


@triton.jit
def _activate(
    rows: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    CURVE: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, inside = rows + row * (2 * WIDTH if GATED else WIDTH) + columns, columns < WIDTH
    x = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        x = activated(x, tl.load(source + WIDTH, inside, 0.0).to(tl.float32), CURVE, SLOPE, LIMIT)
    else:
        x = activated(x, None, CURVE, SLOPE, LIMIT)
    tl.store(output + row * WIDTH + columns, x, inside)


def activate(rows: Tensor, activation: Activation, gated: bool) -> Tensor:
    height, width = rows.shape[0], rows.shape[1] // (1 + gated)
    output = rows.new_empty(height, width)
    _activate[height, triton.cdiv(width, _GATE_COLUMNS)](
        rows, output, width, _GATE_COLUMNS, gated, **constants_of(activation)
    )
    return output


@triton.jit
def _rope_store(
    rows: tl.tensor,
    norms: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    epsilon: float,
    key_factor: float,
    value_factor: float,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    STORED: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """The first 2 * PAIRS values of a head turn. The others are paired too, but stay still."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PADDED)[None, :]
    if PAIRS % HALF == 0:  # plain runs, whose loads the compiler can widen
        lows, highs = pair, pair + HALF
    else:
        lows = tl.where(pair < PAIRS, pair, pair + PAIRS)
        highs = tl.where(pair < PAIRS, pair + PAIRS, pair + HALF)
    inside = (head < QUERIES + STORED) & (pair < HALF)
    turns = inside & (head < QUERIES + KV)
    source = rows + row * WIDTH + head * (2 * HALF)
    low = tl.load(source + lows, inside, 0.0).to(tl.float32)
    high = tl.load(source + highs, inside, 0.0).to(tl.float32)

    if norms is not None:
        squares = tl.sum(low * low + high * high, 1)[:, None]
        shrink = tl.where(
            inside if VALUE_NORM else turns, tl.rsqrt(squares / (2 * HALF) + epsilon), 1.0
        )
        weight = norms + tl.where(head < QUERIES, 0, 2 * HALF)
        low *= shrink * tl.load(weight + lows, turns, 1.0).to(tl.float32)
        high *= shrink * tl.load(weight + highs, turns, 1.0).to(tl.float32)
    if cosines is not None:
        cos = tl.where(turns, tl.load(cosines + row * PAIRS + pair, pair < PAIRS, 1.0), 1.0)
        sin = tl.where(turns, tl.load(sines + row * PAIRS + pair, pair < PAIRS, 0.0), 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(source + lows, low, inside & (head < QUERIES))
    tl.store(source + highs, high, inside & (head < QUERIES))

    slot = tl.load(slots + row).to(tl.int64)
    place = (head - QUERIES) * BLOCK_TOKENS + slot % BLOCK_TOKENS
    target = cache + slot // BLOCK_TOKENS * BLOCK_STRIDE + place * (2 * HALF)
    stored = inside & (head >= QUERIES) & (slot >= 0)
    if cache.dtype.element_ty == tl.uint8:
        factor = tl.where(head < QUERIES + KV, key_factor, value_factor)
        tl.store(target + lows, narrowed(tl.clamp(low * factor, -LARGEST, LARGEST)), stored)
        tl.store(target + highs, narrowed(tl.clamp(high * factor, -LARGEST, LARGEST)), stored)
    else:
        tl.store(target + lows, tl.clamp(low, -LARGEST, LARGEST, tl.PropagateNan.ALL), stored)
        tl.store(target + highs, tl.clamp(high, -LARGEST, LARGEST, tl.PropagateNan.ALL), stored)


def rope_store(
    rows: Tensor,
    heads: Heads,
    norms: HeadNorms | None,
    rotation: Rotation | None,
    cache: Tensor,
    slots: Tensor,
    factors: tuple[float, float] = (1.0, 1.0),
) -> None:
    weights, epsilon, value_norm = norms or (None, 0.0, False)
    cosines, sines = rotation or (None, None)
    _rope_store[rows.shape[0], triton.cdiv(heads.queries + cache.shape[1], _HEADS_AT_ONCE)](
        *(rows, weights, cosines, sines, cache, slots, epsilon, *factors),
        QUERIES=heads.queries,
        KV=heads.kv,
        STORED=cache.shape[1],
        WIDTH=rows.shape[1],
        VALUE_NORM=value_norm,
        HALF=heads.size // 2,
        PAIRS=rotation.cos.shape[1] if rotation else 0,
        PADDED=triton.next_power_of_2(heads.size // 2),
        HEADS=_HEADS_AT_ONCE,
        BLOCK_STRIDE=cache.stride(0),
        BLOCK_TOKENS=cache.shape[2],
        LARGEST=float8.LARGEST if cache.dtype == torch.uint8 else torch.finfo(cache.dtype).max,
    )
