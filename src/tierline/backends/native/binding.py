"""Turns a Program's operations into the executor's, with their weights' addresses."""

from typing import assert_never

from tierline.backends.native import _kernels
from tierline.backends.native.packing import PackedWeights
from tierline.model import program as ops


def _range(own: range) -> _kernels.Range:
    return _kernels.Range(own.start, own.stop)


def _parcel(parcel: ops.Parcel) -> _kernels.Parcel:
    regions = [_kernels.Region(_range(rows), _range(columns)) for rows, columns in parcel.regions]
    return _kernels.Parcel(parcel.ranks, regions)


def _routes(routes: ops.Routes) -> _kernels.Routes:
    return _kernels.Routes(list(map(_parcel, routes.sends)), list(map(_parcel, routes.receives)))


def _expert_shard(shard: ops.ExpertShard) -> _kernels.ExpertShard:
    starts = shard.first_expert, shard.first_inner, shard.first_output
    routes = _routes(shard.inner_routes), _routes(shard.output_routes)
    return _kernels.ExpertShard(*starts, _range(shard.columns), *routes)


def _bind(op: ops.Operation, weights: PackedWeights) -> "_kernels._Operation":
    match op:
        case ops.Embed():
            table = weights.matrix(op.table)
            return _kernels.Embed(op.output, table, op.scale, op.first_token, _routes(op.routes))
        case ops.Norm():
            return _kernels.Norm(op.input, op.output, weights.norm(op.weight), op.epsilon)
        case ops.Linear():
            matrix, bias = weights.matrix(op.weight), weights.bias(op.bias)
            epilogue = _kernels.Epilogue[op.epilogue.name]
            return _kernels.Linear(
                op.input, op.output, matrix, bias, epilogue, op.scale, op.first_column
            )
        case ops.RopeStore():
            norms = weights.norm(op.query_norm), weights.norm(op.key_norm)
            return _kernels.RopeStore(op.input, op.layer, *norms, op.epsilon)
        case ops.Attention():
            return _kernels.Attention(op.input, op.output, op.layer, op.scale, op.first_column)
        case ops.Route():
            return _kernels.Route(op.input, op.renormalise)
        case ops.Experts():
            gate_up, down = ([weights.matrix(w) for w in group] for group in (op.gate_up, op.down))
            shard = _expert_shard(op.shard)
            return _kernels.Experts(op.input, op.output, gate_up, down, op.scale, shard)
        case ops.Exchange():
            return _kernels.Exchange(op.input, op.output, _routes(op.routes))
        case ops.SelectRows():
            return _kernels.SelectRows(op.input, op.output)
        case ops.Collective():
            raise ValueError("the native backend's ranks never add up each other's values")
    assert_never(op)


def bind_program(program: ops.Program, weights: PackedWeights) -> _kernels.Program:
    spec, shard = program.spec, program.shard
    group = spec.query_heads // spec.kv_heads
    rows = shard.parts, _range(shard.rows), _range(shard.draws)
    return _kernels.Program(
        buffer_widths=[program.widths[buffer] for buffer in ops.Buffer],
        body=[_bind(op, weights) for op in program.body],
        head=[_bind(op, weights) for op in program.head],
        logits=ops.Buffer.LOGITS,
        query_heads=len(shard.query_heads),
        experts_per_token=spec.mixture.experts_per_token if spec.mixture else 0,
        rope_frequencies=spec.rope.frequencies,
        rope_scale=spec.rope.scale,
        shard=_kernels.Shard(*rows, group, shard.query_heads.start % group),
    )
