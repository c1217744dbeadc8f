"""Decides which of a checkpoint's codes are multiplied as they are, the same on every rank."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby

import numpy as np

from tierline.backends.native import _kernels
from tierline.model.cached_operations import LatentAttention
from tierline.model.operations import Buffer, Epilogue, Experts, Linear, Multiply, Operation, Split
from tierline.model.program import Program
from tierline.model.tensors import Slice, Weight
from tierline.weights.coding import Coding
from tierline.weights.source import WeightSource


class Codings:
    """A matrix has one coding, so layers whose parts differ are cut into several."""

    def __init__(self, whole: Program, source: WeightSource, dequantizes: bool) -> None:
        self._source, self._dequantizes, self._expanded = source, dequantizes, set[str]()
        unfit = chain.from_iterable(map(self._unfit, whole.body))
        self._expanded = {part.name for weight in unfit for part in weight.parts}

    def of(self, part: Slice) -> Coding | None:
        """None if the part is floats, or is turned into them."""
        if self._dequantizes or part.transposed is not None or part.name in self._expanded:
            return None
        quantization = self._source.quantization_of(part)
        if not (quantization and (coding := quantization.coding)):
            return None
        groups = (plane.group for plane in coding.planes if plane)
        fits = all(group % _kernels.LANES == 0 or group >= part.columns for group in groups)
        return coding if fits else None

    def with_gates_apart(self, whole: Program) -> Program:
        return whole.with_each_operation(self._gate_apart)

    def with_segments_apart(self, shard: Program) -> Program:
        return shard.with_each_operation(self._segments_apart)

    def _kind(self, part: Slice) -> tuple[Coding | None, bool]:
        """Dequantised parts stay apart from floats, since a mixture of types takes float32."""
        return self.of(part), self._source.quantization_of(part) is not None

    def _unfit(self, op: Operation) -> Iterator[Weight]:
        match op:
            case Linear(split=Split.NONE):  # a router's choice should not turn on rounded inputs
                yield op.weight
            case LatentAttention():
                yield from op.key_up + op.value_up
            case Experts():
                for weights in op.gate_up, op.down:
                    each = [set(map(self.of, weight.parts)) for weight in weights]
                    kinds = {coding and coding.is_float for coding in chain(*each)}
                    if len(kinds) > 1 or max(map(len, each)) > 1:
                        yield from weights

    def _gate_apart(self, op: Operation) -> Iterator[Operation]:
        if not (isinstance(op, Linear) and op.weight.gated) or self._is_uniform(op.weight):
            yield op
            return
        ups = Buffer("ups", op.output.width)
        yield replace(op.of_parts(range(1)), epilogue=Epilogue.STORE)
        yield replace(
            op.of_parts(range(1, 2)),
            epilogue=Epilogue.STORE,
            activation=None,
            output=ups,
            first_column=0,
        )
        yield Multiply(op.output, ups, 0, 1.0)

    def _segments_apart(self, op: Operation) -> Iterator[Operation]:
        if not isinstance(op, Linear) or self._is_uniform(op.weight):
            yield op
            return
        stop = 0
        for _, alike in groupby(op.weight.parts, self._kind):
            yield op.of_parts(range(stop, stop := stop + len(list(alike))))

    def _is_uniform(self, weight: Weight) -> bool:
        return len(set(map(self._kind, weight.parts))) == 1


def finely_rounded(program: Program) -> set[Weight]:
    """The weights whose inputs are rounded in groups of 16, and not 32.

    An outlying channel coarsens its whole group. These few layers cause half of that loss.
    """
    layers = (op for op in (*program.body, *program.head) if isinstance(op, Linear))
    return {op.weight for op in layers if op.split in (Split.HEADS, Split.VOCABULARY)}


def coded_layout(coding: Coding, inputs: int, is_fine: bool) -> _kernels.CodedLayout:
    dtypes = _kernels.Dtype
    planes = [(dtypes[p.dtype], p.group) if p else (dtypes.float32, 0) for p in coding.planes]
    order = np.frombuffer(coding.order, np.int32) if coding.order else None
    dtype = dtypes.fp8 if coding.is_float else dtypes.coded
    return _kernels.CodedLayout(
        dtype, inputs, coding.bits, list(coding.table), planes, order, is_fine
    )
