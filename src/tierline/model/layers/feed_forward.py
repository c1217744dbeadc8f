"""Records an MLP, or a mixture of experts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tierline.model import operations as ops
from tierline.model.layers.scope import Scope, Target
from tierline.model.operations import Buffer, Epilogue, Linear, Operation, Split
from tierline.model.spec import BranchNorms, ExpertNames, MixtureSpec, MlpSpec
from tierline.model.tensors import Slice, Weight

_UP, _DOWN = "gate and up", "down"


def mlp(scope: Scope, spec: MlpSpec, source: Buffer, target: Target) -> Iterator[Operation]:
    inner = Buffer("inner", spec.inner_size)
    outputs = [inner.width] * (1 + spec.gated)
    weights = scope.projection(spec.gate_up_names, outputs, source, spec.bias, spec.gated)
    epilogue = Epilogue.GATE if spec.gated else Epilogue.STORE
    yield Linear(_UP, Split.COLUMN, source, inner, *weights, epilogue, activation=spec.activation)
    yield scope.last(_DOWN, spec.down_name, spec.bias, inner, target)


def mixture(
    scope: Scope, spec: MixtureSpec, residual: Buffer, source: Buffer, target: Target
) -> Iterator[Operation]:
    shared, experts = Buffer("shared expert", source.width), _Experts(scope, spec)
    if spec.shared_expert:
        yield from mlp(scope, spec.shared_expert, source, Target(shared))
    if spec.shared_gate_name:
        gate = Buffer("shared gate", 1)
        weight, _ = scope.projection([spec.shared_gate_name], [1], source)
        yield Linear("router", Split.NONE, source, gate, weight)
        yield ops.SigmoidGate(shared, gate)
    if spec.norms:
        yield scope.norm(spec.norms.after_shared, shared, shared)
        yield from experts.between_norms(spec.norms, residual, target)
    elif spec.latent:
        yield experts.router(source)
        yield from experts.in_latent(spec.latent, source, target)
    else:
        yield experts.router(source)
        yield experts.run(source, target)
    if spec.shared_expert:
        yield ops.Add(shared, target.buffer, target.scale)


class _Experts:
    def __init__(self, scope: Scope, spec: MixtureSpec) -> None:
        def is_stored(names: ExpertNames) -> bool:
            return scope.prefix + names.down.format(expert=0) in scope.tensor_names

        self._scope, self._spec, self._logits = scope, spec, Buffer("router", spec.experts)
        self._names = next(filter(is_stored, spec.layouts), spec.layouts[0])

    def router(self, source: Buffer) -> Linear:
        scope, spec, name = self._scope, self._spec, self._names.router
        rows = scope.tensor(name, spec.experts, source.width)
        bias = Weight((scope.tensor(name.removesuffix("weight") + "bias", spec.experts),))
        weights = Weight((rows,), precise=spec.float32_router), bias if spec.bias else None
        return Linear("router", Split.NONE, source, self._logits, *weights)

    def between_norms(
        self, norms: BranchNorms, residual: Buffer, target: Target
    ) -> Iterator[Operation]:
        assert target == Target(target.buffer), "a norm has to follow such experts"
        scope, normed = self._scope, Buffer("experts' input", residual.width)
        weight = Weight((scope.tensor(norms.router, residual.width),))
        yield ops.Norm(residual, normed, weight, scope.model.norm_epsilon)
        yield replace(self.router(normed), scale=residual.width**-0.5)
        yield scope.norm(norms.before_experts, residual, normed)
        yield self.run(normed, target)
        yield scope.norm(norms.after_experts, target.buffer, target.buffer)

    def in_latent(self, latent: MlpSpec, source: Buffer, target: Target) -> Iterator[Operation]:
        inputs, outputs = (Buffer(f"experts' {end}", latent.inner_size) for end in ("in", "out"))
        yield self._scope.by_columns(_UP, latent.gate_up_names[0], source, inputs, latent.bias)
        yield self.run(inputs, Target(outputs))
        yield self._scope.last(_DOWN, latent.down_name, latent.bias, outputs, target)

    def run(self, source: Buffer, target: Target) -> ops.Experts:
        spec, width = self._spec, source.width
        gate_up, down = zip(*(self._weights(i, width) for i in range(spec.experts)), strict=True)
        gate_up_biases, down_biases = self._biases(width) if spec.bias else ((), ())
        return ops.Experts(
            *(source, self._logits, target.buffer),
            gated=spec.gated,
            gate_up=tuple(Weight(tuple(parts), spec.gated) for parts in gate_up),
            down=tuple(Weight((part,)) for part in down),
            router=spec.router,
            choice_bias=self._by_expert(spec.choice_bias_name),
            epilogue=target.epilogue,
            scale=target.scale,
            shard=ops.ExpertShard(range(width)),
            activation=spec.activation,
            gate_up_biases=gate_up_biases,
            down_biases=down_biases,
            expert_scales=self._by_expert(spec.expert_scales_name),
        )

    def _by_expert(self, name: str | None) -> Weight | None:
        return self._scope.precise_vector(name, self._spec.experts) if name else None

    def _weights(self, index: int, width: int) -> tuple[list[Slice], Slice]:
        """An expert's gate, if it has one, and its up; and then its down."""
        names, spec, inner = self._names, self._spec, self._spec.inner_size

        def matrix(name: str, rows: int, columns: int) -> Slice:
            if not names.are_stacked:
                return self._scope.tensor(name.format(expert=index), rows, columns)
            if names.transposed:
                rows, columns = columns, rows
            stack = self._scope.tensor(name, spec.experts, rows, columns)
            held = stack.narrowed(range(index * rows, (index + 1) * rows))
            return held.transpose() if names.transposed else held

        down = matrix(names.down, width, inner)
        if not spec.gated:
            return [matrix(names.up, inner, width)], down
        if names.gate != names.up:
            return [matrix(names.gate, inner, width), matrix(names.up, inner, width)], down
        return self._gate_and_up(matrix(names.up, 2 * inner, width)), down

    def _gate_and_up(self, both: Slice) -> list[Slice]:
        return both.dealt(1, 1) if self._names.alternating else both.split(*[both.rows // 2] * 2)

    def _biases(self, width: int) -> tuple[tuple[Weight, ...], tuple[Weight, ...]]:
        names, count, inner = self._names, self._spec.experts, self._spec.inner_size

        def each(name: str, size: int) -> list[Slice]:
            stem = name.removesuffix("_blocks")
            bias = (
                stem.removesuffix("weight") + "bias" if stem.endswith(".weight") else f"{stem}_bias"
            )
            return self._scope.flattened(bias, count, size).split(*[size] * count)

        gate_up: Iterable[Sequence[Slice]]
        if names.gate == names.up:
            gate_up = map(self._gate_and_up, each(names.up, 2 * inner))
        else:
            gate_up = zip(each(names.gate, inner), each(names.up, inner), strict=True)
        return (
            tuple(Weight(tuple(parts), gated=True) for parts in gate_up),
            tuple(Weight((part,)) for part in each(names.down, width)),
        )
