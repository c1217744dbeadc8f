"""The one decoder definition. It runs once, at load, and records a Program."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import assert_never

from tierline.model import mixers
from tierline.model import operations as ops
from tierline.model.layers import attention, feed_forward, layer_embeddings, recurrent
from tierline.model.layers.scope import Scope, Target
from tierline.model.operations import Buffer, Epilogue, Linear, Operation, Split
from tierline.model.program import Program
from tierline.model.spec import Activation, Curve, MlpSpec, ModelNames, ModelSpec, Norms
from tierline.model.tensors import Slice, Weight


def tables(spec: ModelSpec, tensor_names: Container[str]) -> tuple[Slice, Slice]:
    """The embedding and the output layer, as a checkpoint that has both stores them."""
    names, shape = _names(spec, tensor_names), (spec.vocab_size, spec.hidden_size)
    embedding, output = f"{names.embedding}.weight", f"{names.output}.weight"
    return Slice.whole(embedding, *shape), Slice.whole(output, *shape)


def record(spec: ModelSpec, tensor_names: Container[str] = ()) -> Program:
    """The checkpoint's `tensor_names` tell which of the spec's layouts it has."""
    names = _names(spec, tensor_names)
    embedding, output = tables(spec, tensor_names)
    if spec.tied_embeddings:
        only_output = output.name in tensor_names and embedding.name not in tensor_names
        embedding = output = output if only_output else embedding
    residual, normed = Buffer("residual", spec.hidden_size), Buffer("normed", spec.hidden_size)
    logits = Buffer("logits", spec.vocab_size)
    scope_of = partial(Scope, spec, tensor_names=tensor_names)
    layers = tuple(
        tuple(_Layer(scope_of(f"{names.layers}.{index}."), index, residual).operations())
        for index in range(len(spec.layers))
    )
    cap = Activation(Curve.SOFT_CAP, limit=spec.logit_cap) if spec.logit_cap else None
    table, scale = Weight((output,)), spec.logit_scale
    head = (
        ops.SelectRows(residual, normed),
        scope_of("").norm(names.final_norm, normed, normed),
        Linear(
            "output layer", Split.VOCABULARY, normed, logits, table, scale=scale, activation=cap
        ),
    )
    embed = ops.Embed(residual, Weight((embedding,)), spec.embedding_scale)
    prelude: tuple[Operation, ...] = ()
    if spec.layer_embedding_size:
        around_layers = names.layers[: names.layers.rfind(".") + 1]
        prelude = tuple(layer_embeddings.prelude(scope_of(around_layers), embed))
    return Program(spec, residual, logits, (embed,), layers, (), head, prelude=prelude)


def _names(spec: ModelSpec, tensor_names: Container[str]) -> ModelNames:
    present = (names for names in spec.layouts if f"{names.final_norm}.weight" in tensor_names)
    return next(present, spec.layouts[0])


class _Layer:
    def __init__(self, scope: Scope, index: int, residual: Buffer) -> None:
        self._scope, self._index, self._residual = scope, index, residual
        self._spec = scope.model.layers[index]

    def operations(self) -> Iterator[Operation]:
        spec, scope = self._spec, self._scope
        if spec.mixer:
            yield from self._branch(spec.mixer_norms, partial(self._mixer, spec.mixer))
        if spec.feed_forward:
            compute = (
                partial(feed_forward.mlp, scope, spec.feed_forward)
                if isinstance(spec.feed_forward, MlpSpec)
                else partial(feed_forward.mixture, scope, spec.feed_forward, self._residual)
            )
            yield from self._branch(spec.feed_forward_norms, compute)
        if scope.model.layer_embedding_size:
            compute = partial(layer_embeddings.layer_input, scope, self._index)
            yield from self._branch(Norms(after="post_per_layer_input_norm"), compute)
        if spec.output_scale_name:
            yield ops.Scale(self._residual, scope.precise_vector(spec.output_scale_name, 1))

    def _branch(
        self, norms: Norms, compute: Callable[[Buffer, Target], Iterator[Operation]]
    ) -> Iterator[Operation]:
        """residual += scale * after(compute(before(residual)))"""
        source = residual = self._residual
        if norms.before:
            source = Buffer("normed", residual.width)
            yield self._scope.norm(norms.before, residual, source)
        if not norms.after:
            yield from compute(source, Target(residual, Epilogue.ADD, self._spec.residual_scale))
            return
        branch = Buffer("branch", residual.width)
        yield from compute(source, Target(branch))
        yield self._scope.norm(norms.after, branch, branch)
        yield ops.Add(branch, residual, self._spec.residual_scale)

    def _mixer(self, spec: mixers.MixerSpec, source: Buffer, target: Target) -> Iterator[Operation]:
        match spec:
            case mixers.AttentionSpec():
                return attention.attention(self._scope, spec, self._index, source, target)
            case mixers.LatentAttentionSpec():
                return attention.latent_attention(self._scope, spec, self._index, source, target)
            case mixers.ShortConvolutionSpec():
                return recurrent.short_convolution(self._scope, spec, source, target)
            case mixers.DeltaRuleSpec():
                return recurrent.delta_rule(self._scope, spec, source, target)
            case mixers.MambaSpec():
                return recurrent.mamba(self._scope, spec, source, target)
        assert_never(spec)
