"""Walks a Program's operations. Nothing here waits for the device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from tierline.backends.interface import StepCancelled
from tierline.backends.pytorch.batch import Batch
from tierline.backends.pytorch.device import Device
from tierline.backends.pytorch.kernels.interface import (
    ExpertWeights,
    HeadNorms,
    Heads,
    Rotation,
    Routing,
)
from tierline.backends.pytorch.weights import Stack
from tierline.backends.pytorch.world import World
from tierline.model import program as ops
from tierline.model.program import Buffer, Pattern


def heads_of(program: ops.Program) -> Heads:
    spec, queries = program.spec, program.shard.query_heads
    group = spec.query_heads // spec.kv_heads
    kv = len(program.shard.kv_heads)
    return Heads(len(queries), kv, spec.head_dim, group, queries.start % group)


@dataclass(slots=True)
class _Pass:
    """`values[RESIDUAL]` is what has yet to be added to `residual`, which the next norm does."""

    residual: Tensor
    values: dict[Buffer, Tensor] = field(default_factory=dict)
    scale: float = 1.0  # of that addend
    batch: Batch = field(init=False)
    cache: Tensor = field(init=False)
    rotation: Rotation = field(init=False)
    routing: Routing = field(init=False)
    selected: Tensor = field(init=False)


_Bound: TypeAlias = Callable[[_Pass], None]


def _take_handover(body: list[ops.Operation], index: int) -> ops.Collective | None:
    """Removes an operation that moves the residual itself, as a body's first and last may."""
    op = body[index]
    if isinstance(op, ops.Collective) and op.pattern is not Pattern.SUM:
        del body[index]
        return op
    return None


class Executor:
    """A step is `receive`, `run_layers`, `hand_on` and then `logits`. A graph holds the second."""

    def __init__(
        self,
        program: ops.Program,
        weights: Mapping[Stack, Tensor],
        device: Device,
        world: World,
        expert_rows: int | None,
    ) -> None:
        self.cancelled = False
        self.context_ranks = program.shard.parts // len(program.shard.rows)
        self._program, self._weights, self._world = program, weights, world
        self._place, self._kernels = device.place, device.kernels
        self._heads, self._expert_rows = heads_of(program), expert_rows
        frequencies = program.spec.rope.frequencies
        self._frequencies = torch.tensor(frequencies, dtype=torch.float64, device=device.place)
        body = list(program.body)
        self._first, self._last = _take_handover(body, 0), _take_handover(body, -1)
        self._layers, self._head = list(map(self._bind, body)), list(map(self._bind, program.head))

    def padded(self, rows: int) -> int:
        """The context ranks divide a step's rows equally."""
        return rows + -rows % self.context_ranks

    def new_residual(self, rows: int) -> Tensor:
        shape = rows // self.context_ranks, self._program.spec.hidden_size
        return torch.zeros(shape, dtype=torch.float32, device=self._place)

    def receive(self, residual: Tensor) -> None:
        if self._first:
            self._world.run(self._first, residual)

    def run_layers(self, batch: Batch, residual: Tensor, cache: Tensor) -> None:
        own = _Pass(residual)
        angles, scale = batch.positions[:, None] * self._frequencies, self._program.spec.rope.scale
        own.rotation = Rotation(*((scale * f(angles)).float() for f in (torch.cos, torch.sin)))
        own.batch, own.cache = batch, cache
        self._walk(self._layers, own)
        residual.add_(own.values[Buffer.RESIDUAL], alpha=own.scale)

    def hand_on(self, residual: Tensor) -> Tensor:
        """In the last stage, gives every row's residual."""
        return self._world.run(self._last, residual) if self._last else residual

    def logits(self, residual: Tensor, rows: Tensor) -> Tensor:
        """In float32, for this rank's share of the rows."""
        own = _Pass(residual)
        own.selected = rows
        self._walk(self._head, own)
        logits, scale = own.values[Buffer.LOGITS].float(), self._program.spec.logit_scale
        return logits if scale == 1 else logits.mul_(scale)

    def close(self) -> None:
        """Lets go of the weights now, since the bound operations keep this object alive."""
        self._layers, self._head, self._weights = [], [], {}

    def _walk(self, operations: list[_Bound], own: _Pass) -> None:
        for operation in operations:
            if self.cancelled:
                raise StepCancelled
            operation(own)

    def _bind(self, op: ops.Operation) -> _Bound:
        weights = self._weights
        match op:
            case ops.Embed():
                return partial(self._embed, op, weights[op.table,][0])
            case ops.Norm():
                return partial(self._norm, op, weights[op.weight,][0])
            case ops.Linear():
                bias = weights[op.bias,][0] if op.bias else None
                return partial(self._linear, op, weights[op.weight,][0], bias)
            case ops.RopeStore():
                norms = None
                if op.query_norm and op.key_norm:
                    norms = HeadNorms(weights[op.query_norm, op.key_norm], op.epsilon)
                return partial(self._rope_store, op, norms)
            case ops.Attention():
                return partial(self._attend, op)
            case ops.Route():
                return partial(self._route, op)
            case ops.Experts():
                held = ExpertWeights(weights[op.gate_up], weights[op.down], op.shard.first_expert)
                return partial(self._experts, op, held)
            case ops.Collective():
                return partial(self._collective, op)
            case ops.SelectRows():
                return partial(self._select, op)
            case ops.Exchange():
                raise ValueError("this backend takes Programs from shard_with_sums")

    def _embed(self, op: ops.Embed, table: Tensor, own: _Pass) -> None:
        tokens = own.batch.tokens
        if len(table) == self._program.spec.vocab_size:
            found = table.index_select(0, tokens)
        else:
            tokens = tokens - op.first_token
            nearest = tokens.clamp(0, len(table) - 1)
            found = table.index_select(0, nearest) * (nearest == tokens)[:, None]
        own.residual.zero_()
        own.values[op.output], own.scale = found, op.scale

    def _norm(self, op: ops.Norm, weight: Tensor, own: _Pass) -> None:
        rows, addend = own.residual, own.values.pop(op.input, None)
        if op.input is not Buffer.RESIDUAL:
            assert addend is not None
            rows, addend = addend, None
        own.values[op.output] = self._kernels.add_norm(rows, addend, own.scale, weight, op.epsilon)

    def _linear(self, op: ops.Linear, weight: Tensor, bias: Tensor | None, own: _Pass) -> None:
        """The scale is applied in float32, by whatever takes the product."""
        product = functional.linear(own.values[op.input], weight, bias)
        gated = op.epilogue is ops.Epilogue.GATE
        own.values[op.output] = self._kernels.gate(product) if gated else product
        own.scale = op.scale

    def _rope_store(self, op: ops.RopeStore, norms: HeadNorms | None, own: _Pass) -> None:
        rows, cache = own.values[op.input], own.cache[:, op.layer]
        self._kernels.rope_store(rows, self._heads, norms, own.rotation, cache, own.batch.slots)

    def _attend(self, op: ops.Attention, own: _Pass) -> None:
        own.values[op.output] = self._kernels.attend(
            own.values[op.input], self._heads, own.cache[:, op.layer], own.batch.context, op.scale
        )

    def _route(self, op: ops.Route, own: _Pass) -> None:
        mixture, logits = self._program.spec.mixture, own.values[op.input]
        assert mixture is not None
        own.routing = self._kernels.route(logits, mixture.experts_per_token, op.renormalise)

    def _experts(self, op: ops.Experts, held: ExpertWeights, own: _Pass) -> None:
        rows = own.values[op.input]
        chunks = (tensor.split(self._expert_rows or len(rows)) for tensor in (rows, *own.routing))
        mixed = [
            self._kernels.mix(chunk, Routing(experts, weights), held)
            for chunk, experts, weights in zip(*chunks, strict=True)
        ]
        own.values[op.output] = torch.cat(mixed) if len(mixed) > 1 else mixed[0]
        own.scale = op.scale

    def _collective(self, op: ops.Collective, own: _Pass) -> None:
        result = self._world.run(op, own.values[op.buffer])
        if op.pattern is Pattern.SUM and len(result) > len(own.residual):
            shard = self._program.shard
            result = result.chunk(self.context_ranks)[shard.rows.start // len(shard.rows)]
        own.values[op.buffer] = result

    def _select(self, op: ops.SelectRows, own: _Pass) -> None:
        own.values[op.output] = own.residual.index_select(0, own.selected)
