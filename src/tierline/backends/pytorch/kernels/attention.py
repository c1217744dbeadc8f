"""Paged attention in Triton. One kernel serves prompts and generation, with different tiles."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tierline.backends.pytorch.kernels.curves import tanh
from tierline.backends.pytorch.kernels.float8 import widened
from tierline.backends.pytorch.kernels.interface import Context, Scores, Tiling
from tierline.model.heads import Heads

_LEAST_SIDE = 16  # of a product
_MOST_SPLITS = 32
_STRIDE = 64  # tokens of a context at once
# Enough to give every multiprocessor of a large GPU a few programs.
_WANTED_PROGRAMS = 512
_PIPELINED_HEAD_BYTES = 512  # larger heads would not fit shared memory several times
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _attend(
    rows: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    origins: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    first_splits: tl.tensor,
    split_owners: tl.tensor,
    scale: float,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED: tl.constexpr,
    REST: tl.constexpr,
    TEAM: tl.constexpr,
    TEAMS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """A program takes one team of a tile or, with `log_totals`, of one split of its context.

    A team is the query heads of one KV head, or as many of them as fit. Each lane is one of those
    in one row, so they share their loads. With splits, the output has a place for each split and
    head, and is still to be merged. A latent is a key's first VALUES columns, and REST pads the
    others.
    """
    item, team = tl.program_id(0) // (KV * TEAMS), tl.program_id(0) % (KV * TEAMS)
    kv_head = team // TEAMS
    if log_totals is None:
        tile, split, splits = item, 0, 1
    else:
        tile = tl.load(split_owners + item)
        if tile < 0:
            return
        first_split = tl.load(first_splits + tile)
        split, splits = item - first_split, tl.load(first_splits + tile + 1) - first_split
    first_row, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    first_position = tl.load(tiles + 4 * tile + 2)
    table = blocks + tl.load(origins + tl.load(tiles + 4 * tile + 3))

    lane, column = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    member = team % TEAMS * TEAM + lane % TEAM
    head = kv_head * GROUP + member - SKIPPED
    used = (lane // TEAM < count) & (member < GROUP) & (head >= 0) & (head < QUERIES)
    row, position = (first_row + lane // TEAM).to(tl.int64), first_position + lane // TEAM
    inside = used[:, None] & (column < VALUES)
    source = rows + (row * WIDTH + head * SIZE)[:, None]
    queries = tl.load(source + column, inside, 0.0)
    if REST:
        rest = VALUES + tl.arange(0, REST)[None, :]
        rest_of_queries = tl.load(source + rest, used[:, None] & (rest < SIZE), 0.0)

    length, begin = first_position + count, 0
    if WINDOW:
        begin = tl.maximum(first_position - WINDOW + 1, 0)
    share = tl.cdiv(length - begin, splits * STRIDE) * STRIDE
    end = tl.minimum(length, begin + (split + 1) * share)
    largest = tl.full([LANES], -1e30, tl.float32)  # finite, since a lane may see nothing
    total = tl.zeros([LANES], tl.float32)
    if sinks is not None:  # it joins the first split alone
        sink = tl.load(sinks + head, used, 0.0) * _LOG2_E
        largest, total = tl.where(split == 0, sink, largest), tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([LANES, PADDED], tl.float32)
    for start in range(begin + split * share, end, STRIDE):
        seen = start + tl.arange(0, STRIDE)
        block = tl.load(table + seen // BLOCK_TOKENS, seen < end, 0).to(tl.int64)
        place = block * BLOCK_STRIDE + (kv_head * BLOCK_TOKENS + seen % BLOCK_TOKENS) * SIZE
        # What lies past the end is never loaded, since stale memory may hold NaN.
        stored, written = cache + place[:, None], (seen < end)[:, None]
        keys = widened(tl.load(stored + column, written & (column < VALUES), 0)).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if REST:
            values = keys
            others = widened(tl.load(stored + rest, written & (rest < SIZE), 0)).to(queries.dtype)
            scores = tl.dot(rest_of_queries, tl.trans(others), scores, input_precision="ieee")
        else:
            stored += KV * BLOCK_TOKENS * SIZE
            values = widened(tl.load(stored + column, written & (column < VALUES), 0)).to(
                queries.dtype
            )
        if CAP:
            scores = tanh(scores * (scale / CAP)) * (CAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        visible = seen[None, :] <= position[:, None]
        if WINDOW:
            visible &= seen[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        total = total * fade + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee"
        )
        largest = new_largest

    total = tl.where(total == 0, 1.0, total)
    if log_totals is None:
        target = row * QUERIES + head
    else:
        target = item.to(tl.int64) * QUERIES + head
        tl.store(log_totals + target, largest + tl.log2(total), used)
    tl.store(output + target[:, None] * VALUES + column, weighted / total[:, None], inside)


@triton.jit
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    first_splits: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    tile, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    split, column = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    first_split = tl.load(first_splits + tile)
    splits = tl.load(first_splits + tile + 1) - first_split
    place = (first_split + split).to(tl.int64) * heads + head
    logs = tl.load(log_totals + place, split < splits, float("-inf"))
    inside = (split < splits)[:, None] & (column < SIZE)[None, :]
    values = tl.load(parts + place[:, None] * SIZE + column[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    row = tl.load(tiles + 4 * tile).to(tl.int64)
    tl.store(output + (row * heads + head) * SIZE + column, merged, column < SIZE)


def _padded(size: int) -> int:
    return max(_LEAST_SIDE, int(triton.next_power_of_2(size)))


def _fitting(most: int, head_bytes: int) -> int:
    """Tiles shrink for wide heads and types, so that they stay within shared memory."""
    return max(_LEAST_SIDE, min(most, most * 256 // head_bytes))


def _most_lanes(heads: Heads, element_bytes: int) -> int:
    # float32 products run without tensor cores, and so take more registers.
    return _fitting(128 if element_bytes == 2 else 64, _padded(heads.size) * element_bytes)


def tiling(heads: Heads, element_bytes: int) -> Tiling:
    tile_rows = max(1, _most_lanes(heads, element_bytes) // heads.group)
    return Tiling(tile_rows, _WANTED_PROGRAMS // heads.kv, _MOST_SPLITS, _STRIDE)


def attend(rows: Tensor, heads: Heads, cache: Tensor, context: Context, scores: Scores) -> Tensor:
    size = scores.latent or heads.size
    output, padded = rows.new_empty(rows.shape[0], heads.queries * size), _padded(size)
    head_bytes = padded * max(rows.element_size(), cache.element_size())
    team = min(heads.group, _most_lanes(heads, rows.element_size()))
    teams = triton.cdiv(heads.group, team)

    def launch(tiles: Tensor, items: int, most_rows: int, *tensors: Tensor | None) -> None:
        lanes = _padded(most_rows * team)
        _attend[items * heads.kv * teams,](
            *(rows, cache, tiles, context.blocks, context.origins, scores.sinks, *tensors),
            *(scores.scale, heads.queries, heads.kv, heads.size, heads.group, heads.skipped),
            WIDTH=rows.shape[1],
            WINDOW=scores.window or 0,
            CAP=scores.cap or 0,
            VALUES=size,
            PADDED=padded,
            REST=_padded(heads.size - size) if scores.latent else 0,
            TEAM=team,
            TEAMS=teams,
            BLOCK_STRIDE=cache.stride(0),
            BLOCK_TOKENS=cache.shape[2],
            LANES=lanes,
            STRIDE=_fitting(_STRIDE, head_bytes),
            num_warps=8 if lanes >= 128 or rows.element_size() == 4 else 4,
            num_stages=3 if head_bytes <= _PIPELINED_HEAD_BYTES else 1,
        )

    if tiles := context.tiles.shape[0]:
        tile_rows = tiling(heads, rows.element_size()).tile_rows
        launch(context.tiles, tiles, tile_rows, output, None, None, None)
    if singles := context.singles.shape[0]:
        splits, firsts = context.split_owners.shape[0], context.first_splits
        parts = rows.new_empty(splits, heads.queries, size, dtype=torch.float32)
        log_totals = parts.new_empty(splits, heads.queries)
        launch(context.singles, splits, 1, parts, log_totals, firsts, context.split_owners)
        _merge[singles, heads.queries](
            parts, log_totals, context.singles, firsts, output, size, padded, _MOST_SPLITS
        )
    return output
