"""Turns the whole model's Program into one rank's.

Every linear layer is split by its outputs, and ranks only ever copy values to each other. So each
value comes from the same operations as on a single rank.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tierline.model.layout import Layout, even_part
from tierline.model.program import (
    Attention,
    Buffer,
    Embed,
    Epilogue,
    Exchange,
    Experts,
    ExpertShard,
    Linear,
    Operation,
    Parcel,
    Program,
    Region,
    RopeStore,
    Routes,
    Shard,
    Weight,
)

# Columns are dealt out in whole panels of the native kernels.
_COLUMN_UNIT = 16

RegionOf = Callable[[int], Region]  # by rank


def shard(program: Program, layout: Layout, rank: int) -> Program:
    return program if layout.size == 1 else _Sharder(program, layout, rank).program()


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _scaled(heads: range, size: int, offset: int = 0) -> range:
    return range(offset + heads.start * size, offset + heads.stop * size)


def _narrowed(weight: Weight, *rows: range) -> Weight:
    """Takes one range for each part, or one for them all."""
    each = rows if len(rows) > 1 else rows * len(weight.parts)
    parts = (part.narrowed(own) for part, own in zip(weight.parts, each, strict=True))
    return replace(weight, parts=tuple(parts))


def _narrowed_linear(op: Linear, *rows: range) -> Linear:
    bias = op.bias and _narrowed(op.bias, *rows)
    return replace(op, weight=_narrowed(op.weight, *rows), bias=bias)


def _layers_of(operations: Iterable[Operation]) -> Iterator[tuple[int, Operation]]:
    """Each operation with its layer. A layer ends with its second addition to the residual."""
    additions = 0
    for op in operations:
        yield additions // 2, op
        additions += isinstance(op, Experts) or (
            isinstance(op, Linear) and op.epilogue is Epilogue.RESIDUAL
        )


class _Sharder:
    def __init__(self, whole: Program, layout: Layout, rank: int) -> None:
        self.whole, self.spec, self.layout, self.rank = whole, whole.spec, layout, rank
        self.place = layout.place(rank)
        self.layers = layout.layers_of(self.place.stage)
        self.peers = layout.ranks_of(self.place.stage)
        self.tensor_peers = [r for r in self.peers if self.rows(r) == self.rows(rank)]
        self.context_peers = [r for r in self.peers if layout.place(r).tensor == self.place.tensor]
        self.all_rows = range(layout.stage_size)
        self.heads_buffer = Buffer.OWN_HEADS if layout.context > 1 else Buffer.HEADS
        # The heads whose projections it computes, for itself and its context peers.
        ends = self.queries(self.context_peers[0]), self.queries(self.context_peers[-1])
        self.projected = range(ends[0].start, ends[1].stop)

    def program(self) -> Program:
        layout, rank = self.layout, self.rank
        residual = (Region(self.rows(rank), range(self.spec.hidden_size)),)
        body: list[Operation] = []
        head: list[Operation] = []
        if self.place.stage > 0:
            routes = Routes(receives=(Parcel((rank - layout.stage_size,), residual),))
            body += self.exchange(Buffer.RESIDUAL, routes)
        for layer, op in _layers_of(self.whole.body):
            if layer in self.layers:
                body += self.convert(op)
        if self.place.stage < layout.stages - 1:
            routes = Routes(sends=(Parcel((rank + layout.stage_size,), residual),))
            body += self.exchange(Buffer.RESIDUAL, routes)
        else:
            body += self.gather_rows(Buffer.RESIDUAL)
            head += (new for op in self.whole.head for new in self.convert(op))

        queries = self.queries(rank)
        widths = {**self.whole.widths, Buffer.HEADS: self.heads_width(self.projected)}
        widths[self.heads_buffer] = self.heads_width(queries)
        rows = layout.stage_size, self.rows(rank), self.draws(rank)
        own = Shard(self.layers, queries, self.keys(queries), *rows)
        return Program(self.spec, widths, tuple(body), tuple(head), own)

    def rows(self, rank: int) -> range:
        return even_part(
            self.layout.stage_size, self.layout.place(rank).context, self.layout.context
        )

    def draws(self, rank: int) -> range:
        part = self.rows(rank)[self.layout.place(rank).tensor]
        return range(part, part + 1)

    def columns(self, width: int, rank: int) -> range:
        return even_part(width, self.layout.place(rank).tensor, self.layout.tensor, _COLUMN_UNIT)

    def queries(self, rank: int) -> range:
        return even_part(self.spec.query_heads, rank - self.peers.start, len(self.peers))

    def keys(self, queries: range) -> range:
        """The KV heads that these query heads read. Neighbouring ranks may both have one."""
        group = self.spec.query_heads // self.spec.kv_heads
        return range(queries.start // group, queries[-1] // group + 1)

    def heads_width(self, queries: range) -> int:
        return (len(queries) + 2 * len(self.keys(queries))) * self.spec.head_dim

    def routes(self, peers: Iterable[int], has: RegionOf, wants: RegionOf) -> Routes:
        """Brings each peer what it wants, where no two have the same."""

        def between(source: int, target: int) -> Region | None:
            region = Region(*map(_overlap, has(source), wants(target)))
            return region if source != target and all(region) else None

        targets: dict[Region, list[int]] = {}
        receives = []
        for peer in peers:
            if region := between(self.rank, peer):
                targets.setdefault(region, []).append(peer)
            if region := between(peer, self.rank):
                receives.append(Parcel((peer,), (region,)))
        sends = (Parcel(tuple(ranks), (region,)) for region, ranks in targets.items())
        return Routes(tuple(sends), tuple(receives))

    def exchange(self, buffer: Buffer, routes: Routes) -> Iterator[Exchange]:
        if any(routes):
            yield Exchange(buffer, buffer, routes)

    def gather_columns(self, buffer: Buffer) -> Iterator[Exchange]:
        width = self.whole.widths[buffer]
        wanted = self.draws if buffer is Buffer.LOGITS else self.rows
        routes = self.routes(
            self.tensor_peers,
            has=lambda rank: Region(self.rows(rank), self.columns(width, rank)),
            wants=lambda rank: Region(wanted(rank), range(width)),
        )
        return self.exchange(buffer, routes)

    def gather_rows(self, buffer: Buffer) -> Iterator[Exchange]:
        columns = range(self.whole.widths[buffer])
        routes = self.routes(
            self.context_peers,
            has=lambda rank: Region(self.rows(rank), columns),
            wants=lambda rank: Region(self.all_rows, columns),
        )
        return self.exchange(buffer, routes)

    def convert(self, op: Operation) -> Iterator[Operation]:
        match op:
            case Embed():
                yield self.embed(op)
            case Linear(output=Buffer.HEADS):
                yield from self.project(op)
            case Linear(output=Buffer.ROUTER):
                yield op
                yield from self.gather_rows(op.input)
                yield from self.gather_rows(op.output)
            case Linear():
                own = self.columns(self.whole.widths[op.output], self.rank)
                yield replace(_narrowed_linear(op, own), first_column=own.start)
                yield from self.gather_columns(op.output)
            case RopeStore():
                yield replace(op, input=self.heads_buffer, layer=op.layer - self.layers.start)
            case Attention():
                yield from self.attend(op)
            case Experts():
                yield self.experts(op)
                yield from self.gather_columns(op.output)
            case _:
                yield op

    def embed(self, op: Embed) -> Embed:
        tokens, columns = partial(self.columns, self.spec.vocab_size), range(self.spec.hidden_size)
        routes = self.routes(
            self.tensor_peers,
            has=lambda rank: Region(tokens(rank), columns),
            wants=lambda rank: Region(range(self.spec.vocab_size), columns),
        )
        own = tokens(self.rank)
        return replace(op, table=_narrowed(op.table, own), first_token=own.start, routes=routes)

    def project(self, op: Linear) -> Iterator[Operation]:
        size, queries, keys = self.spec.head_dim, self.projected, self.keys(self.projected)
        yield _narrowed_linear(op, *(_scaled(heads, size) for heads in (queries, keys, keys)))
        if self.layout.context == 1:
            return

        def columns_for(rank: int) -> tuple[range, ...]:
            """Where the rank's queries, keys and values are among those projected here."""
            own, first_key = self.queries(rank), (len(queries) - keys.start) * size
            return (
                _scaled(own, size, -queries.start * size),
                _scaled(self.keys(own), size, first_key),
                _scaled(self.keys(own), size, first_key + len(keys) * size),
            )

        def regions(rows: range, columns: Iterable[range]) -> tuple[Region, ...]:
            return tuple(Region(rows, own) for own in columns)

        packed, end = [], 0
        for columns in columns_for(self.rank):
            packed.append(range(end, end := end + len(columns)))
        sends = (
            Parcel((r,), regions(self.rows(self.rank), columns_for(r))) for r in self.context_peers
        )
        receives = (Parcel((r,), regions(self.rows(r), packed)) for r in self.context_peers)
        yield Exchange(Buffer.HEADS, Buffer.OWN_HEADS, Routes(tuple(sends), tuple(receives)))

    def attend(self, op: Attention) -> Iterator[Operation]:
        size, width = self.spec.head_dim, self.whole.widths[op.output]
        layer, first = op.layer - self.layers.start, self.queries(self.rank).start * size
        yield replace(op, input=self.heads_buffer, layer=layer, first_column=first)
        routes = self.routes(
            self.peers,
            has=lambda rank: Region(self.all_rows, _scaled(self.queries(rank), size)),
            wants=lambda rank: Region(self.rows(rank), range(width)),
        )
        yield from self.exchange(op.output, routes)

    def experts(self, op: Experts) -> Experts:
        count, groups, hidden = len(op.down), self.layout.experts, self.spec.hidden_size
        inner, group_size = op.down[0].parts[0].columns, len(self.peers) // groups

        def held(width: int, rank: int) -> Region:
            group, member = divmod(rank - self.peers.start, group_size)
            columns = even_part(width, member, group_size, _COLUMN_UNIT)
            return Region(even_part(count, group, groups), columns)

        experts, inner_columns = held(inner, self.rank)
        outputs = held(hidden, self.rank).columns
        inner_routes = self.routes(
            self.peers,
            has=partial(held, inner),
            wants=lambda rank: Region(held(inner, rank).rows, range(inner)),
        )
        output_routes = self.routes(
            self.peers,
            has=partial(held, hidden),
            wants=lambda rank: Region(range(count), self.columns(hidden, rank)),
        )
        starts = experts.start, inner_columns.start, outputs.start
        return replace(
            op,
            gate_up=tuple(_narrowed(op.gate_up[index], inner_columns) for index in experts),
            down=tuple(_narrowed(op.down[index], outputs) for index in experts),
            shard=ExpertShard(
                self.columns(hidden, self.rank), *starts, inner_routes, output_routes
            ),
        )
