"""Names the executor's operations, and adds up their costs over the layers."""

from collections.abc import Sequence

from tierline.backends.interface import Cost
from tierline.model import program as ops

_NAMES = {
    ops.Embed: "embedding and angles",
    ops.Norm: "norms",
    ops.RopeStore: "rope and store",
    ops.Attention: "attention",
    ops.Route: "router",
    ops.Experts: "experts",
    ops.Exchange: "exchange with ranks",
    ops.SelectRows: "output layer",
}
_LINEAR_NAMES = {
    ops.Buffer.HEADS: "query, key, value",
    ops.Buffer.INNER: "gate and up",
    ops.Buffer.ROUTER: "router",
    ops.Buffer.LOGITS: "output layer",
}


def _name(op: ops.Operation) -> str:
    if not isinstance(op, ops.Linear):
        return _NAMES[type(op)]
    if op.output is ops.Buffer.RESIDUAL:
        return "down" if op.input is ops.Buffer.INNER else "attention output"
    return _LINEAR_NAMES[op.output]


def costs_by_kind(
    program: ops.Program, entries: Sequence[tuple[float, float, int, int]]
) -> list[Cost]:
    names = [*map(_name, program.body + program.head), "sampling"]
    by_name: dict[str, list[tuple[float, float, int, int]]] = {}
    for name, entry in zip(names, entries, strict=True):
        by_name.setdefault(name, []).append(entry)
    return [Cost(name, *map(sum, zip(*own, strict=True))) for name, own in by_name.items()]
