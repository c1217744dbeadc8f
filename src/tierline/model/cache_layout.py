"""Decides which block tables a model needs, and where in a block each layer keeps its state.

All blocks have one size, so that every tier can hold any of them. Attention layers with the same
window share one or more tables, and a recurrent state fills a fixed number of whole blocks. Stored
blocks depend on every choice here, so raise `VERSION` with any change to one.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tierline.model.cached_operations import (
    Attention,
    KvOperation,
    KvPlace,
    LatentAttention,
    RopeStore,
    StateOperation,
    StatePlace,
)
from tierline.model.operations import Operation
from tierline.model.program import Program

VERSION = 1
_ALIGNMENT = 64
_MOST_PADDING = 0.15  # of the attention layers' bytes, if smaller blocks can keep to that
_MOST_DIVISIONS = 8

VectorBytes = Callable[[int], int]  # what a block takes for one key or value of each of its tokens


class Tables(NamedTuple):
    """What a request holds. It is the same on every rank."""

    windows: tuple[int | None, ...] = (None,)  # for each block table; None is full attention
    state_blocks: int = 0  # that one recurrent state fills

    @property
    def total(self) -> int:
        """In a Span, which has two more for a state."""
        return len(self.windows) + 2 * bool(self.state_blocks)


class Placed(NamedTuple):
    program: Program  # a rank's, with every place filled in
    tables: Tables
    block_bytes: int


def place(whole: Program, shard: Program, vector_bytes: VectorBytes) -> Placed:
    tables = _tables_of(whole, vector_bytes)
    kv_places, loads = {}, [0] * len(tables.windows)
    for window, layers in _layers_by_window(shard, vector_bytes).items():
        numbers = [number for number, other in enumerate(tables.windows) if other == window]
        for layer, size in layers.items():
            table = min(numbers, key=loads.__getitem__)
            kv_places[layer] = KvPlace(table, loads[table], *whole.cache_scales.get(layer, ()))
            loads[table] += size

    block_bytes, units = max(loads), _unit_bytes(shard)
    if tables != Tables():
        sizes = range(0, sum(units) + _ALIGNMENT, _ALIGNMENT)
        least = bisect_left(sizes, True, key=lambda size: _fit(units, size, tables.state_blocks))
        block_bytes = max(_aligned(block_bytes), sizes[least])
    block_bytes = block_bytes or _ALIGNMENT  # a pipeline stage may cache nothing
    state_places = iter(_packed(units, block_bytes))

    def placed(op: Operation) -> Operation:
        if isinstance(op, StateOperation):
            return replace(op, places=tuple(next(state_places) for _ in op.unit_floats()))
        return replace(op, place=kv_places[op.layer]) if isinstance(op, KvOperation) else op

    layers_placed = tuple(tuple(map(placed, layer)) for layer in shard.layers)
    return Placed(replace(shard, layers=layers_placed), tables, block_bytes)


def _tables_of(whole: Program, vector_bytes: VectorBytes) -> Tables:
    kinds = {w: list(x.values()) for w, x in _layers_by_window(whole, vector_bytes).items()}
    capacity, units = _capacity(list(kinds.values())), _unit_bytes(whole)
    order = sorted(kinds, key=lambda window: (window is not None, -(window or 0)))
    windows = [w for w in order for _ in range(_table_count(kinds[w], capacity))]
    states = _packed(units, max([_aligned(capacity), *units]))
    # Even a model without attention has a table, in which prefixes are seen to match.
    return Tables(tuple(windows or [None]), states[-1].block + 1 if states else 0)


def _layers_by_window(
    program: Program, vector_bytes: VectorBytes
) -> dict[int | None, dict[int, int]]:
    """Each layer's bytes in a block."""
    windows = {op.layer: op.window for op in program.body if isinstance(op, Attention)}
    kinds: dict[int | None, dict[int, int]] = {}
    for op in program.body:
        if isinstance(op, RopeStore) and op.stores:
            size = 2 * op.heads.kv * vector_bytes(op.heads.size)
            kinds.setdefault(windows[op.layer], {})[op.layer] = size
        elif isinstance(op, LatentAttention):
            kinds.setdefault(None, {})[op.layer] = vector_bytes(op.latent.width)
    return kinds


def _capacity(kinds: list[list[int]]) -> int:
    """The bytes of the smallest kind of layer, or a part of those if that saves much padding."""
    if not kinds:
        return 0
    total, largest = sum(map(sum, kinds)), max(map(max, kinds))

    def padding(capacity: int) -> float:
        held = capacity * sum(_table_count(sizes, capacity) for sizes in kinds)
        return max(held / total - 1, _MOST_PADDING)

    parts = range(1, _MOST_DIVISIONS + 1)
    return min((max(largest, _fullest(min(kinds, key=sum), n)) for n in parts), key=padding)


def _fullest(sizes: Iterable[int], tables: int) -> int:
    """The bytes in the fullest table, if each layer in turn goes to the emptiest."""
    loads = [0] * tables
    for size in sizes:
        loads[loads.index(min(loads))] += size
    return max(loads)


def _table_count(sizes: Sequence[int], capacity: int) -> int:
    counts = range(-(-sum(sizes) // capacity), len(sizes) + 1)
    return next(count for count in counts if _fullest(sizes, count) <= capacity)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _unit_bytes(program: Program) -> list[int]:
    stateful = (op for op in program.body if isinstance(op, StateOperation))
    return [_aligned(4 * floats) for op in stateful for floats in op.unit_floats()]


def _packed(units: Iterable[int], capacity: int) -> list[StatePlace]:
    places, block, offset = [], 0, 0
    for size in units:
        if offset + size > capacity:
            block, offset = block + 1, 0
        places.append(StatePlace(block, offset))
        offset += size
    return places


def _fit(units: Sequence[int], capacity: int, blocks: int) -> bool:
    return not units or (max(units) <= capacity and _packed(units, capacity)[-1].block < blocks)
