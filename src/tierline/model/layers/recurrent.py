"""Records the layers that keep a state of fixed size: convolutions, the delta rule and Mamba-2."""

from collections.abc import Iterator, Sequence

from tierline.model.cached_operations import Convolution, DeltaRule, GatedConvolution, SelectiveScan
from tierline.model.heads import Heads, Segment
from tierline.model.layers.scope import Projection, Scope, Target
from tierline.model.mixers import DeltaRuleSpec, MambaSpec, ShortConvolutionSpec
from tierline.model.operations import Buffer, Linear, Norm, Operation, Split
from tierline.model.tensors import Slice, Weight

_PROJECTION, _OUTPUT = "recurrent input", "recurrent output"
_FIRST_STEP = 4  # the segments from here on have one value a head, which decides what is forgotten


def short_convolution(
    scope: Scope, spec: ShortConvolutionSpec, source: Buffer, target: Target
) -> Iterator[Operation]:
    count, size = spec.query_heads, spec.head_dim
    heads = Heads.whole(count, count, size, *[Segment(size)] * 3)
    buffer, output = Buffer("recurrent", heads.width), Buffer("attended", count * size)
    stored = scope.projection(["conv.in_proj"], heads.widths, source, spec.bias)  # b, c and x
    weights = _reordered(stored, (2, 0, 1))
    yield Linear(_PROJECTION, Split.HEADS, source, buffer, *weights, heads=heads)
    weight, bias = _taps(scope, "conv.conv", [output.width], spec.taps, spec.bias)
    yield GatedConvolution(buffer, heads, output=output, taps=spec.taps, weight=weight, bias=bias)
    yield scope.last(_OUTPUT, "conv.out_proj", spec.bias, output, target)


def delta_rule(
    scope: Scope, spec: DeltaRuleSpec, source: Buffer, target: Target
) -> Iterator[Operation]:
    heads = _heads(spec, scalars=2)
    buffer, output = Buffer("recurrent", heads.width), Buffer("attended", heads.widths[2])

    def projection(name: str, *widths: int) -> Slice:
        return scope.tensor(f"linear_attn.in_proj_{name}.weight", sum(widths), source.width)

    *qkv, z, a, b = heads.widths
    if spec.grouped_tensors:
        parts = projection("qkvz", *qkv, z).dealt(*(width // heads.kv for width in (*qkv, z)))
        parts += reversed(projection("ba", b, a).dealt(heads.group, heads.group))
    else:
        parts = projection("qkv", *qkv).split(*qkv)
        parts += projection("z", z), projection("a", a), projection("b", b)
    yield _project(source, buffer, heads, Projection(Weight(tuple(parts)), None))
    weight, bias = _taps(scope, "linear_attn.conv1d", qkv, spec.taps, has_bias=False)
    yield Convolution(buffer, heads, taps=spec.taps, weight=weight, bias=bias)
    yield DeltaRule(
        *(buffer, heads),
        output=output,
        log_rates=scope.precise_vector("linear_attn.A_log", heads.queries),
        step_bias=scope.precise_vector("linear_attn.dt_bias", heads.queries),
        norm=scope.precise_vector("linear_attn.norm.weight", heads.size),
        epsilon=scope.model.norm_epsilon,
    )
    yield scope.last(_OUTPUT, "linear_attn.out_proj", False, output, target)


def mamba(scope: Scope, spec: MambaSpec, source: Buffer, target: Target) -> Iterator[Operation]:
    heads, name = _heads(spec, scalars=1), spec.name
    c, b, x, z, step = heads.widths
    buffer, output = Buffer("recurrent", heads.width), Buffer("attended", x)
    stored = scope.projection([f"{name}.in_proj"], (z, x, b, c, step), source, spec.bias)
    yield _project(source, buffer, heads, _reordered(stored, (3, 2, 1, 0, 4)))
    stored = _taps(scope, f"{name}.conv1d", (x, b, c), spec.taps, spec.convolution_bias)
    weight, bias = _reordered(stored, (2, 1, 0))
    yield Convolution(buffer, heads, taps=spec.taps, weight=weight, bias=bias)
    yield SelectiveScan(
        *(buffer, heads),
        output=output,
        log_rates=scope.precise_vector(f"{name}.A_log", heads.queries),
        step_bias=scope.precise_vector(f"{name}.dt_bias", heads.queries),
        skip=scope.precise_vector(f"{name}.D", heads.queries),
        step_limits=spec.step_limits,
    )
    norm = Weight((scope.tensor(f"{name}.norm.weight", x),))
    yield Norm(output, output, norm, scope.model.norm_epsilon, groups=spec.key_heads)
    yield scope.last(_OUTPUT, f"{name}.out_proj", spec.bias, output, target)


def _heads(spec: DeltaRuleSpec | MambaSpec, scalars: int) -> Heads:
    segments = [Segment(spec.key_dim, shared=True)] * 2 + [Segment(spec.value_dim)] * 2
    segments += [Segment(1)] * scalars
    return Heads.whole(spec.query_heads, spec.key_heads, spec.value_dim, *segments)


def _project(source: Buffer, buffer: Buffer, heads: Heads, weights: Projection) -> Linear:
    steps = range(_FIRST_STEP, len(heads.segments))
    return Linear(_PROJECTION, Split.HEADS, source, buffer, *weights, heads=heads, sensitive=steps)


def _reordered(stored: Projection, order: Sequence[int]) -> Projection:
    def reordered(weight: Weight) -> Weight:
        return Weight(tuple(weight.parts[index] for index in order), precise=weight.precise)

    return Projection(reordered(stored.weight), stored.bias and reordered(stored.bias))


def _taps(scope: Scope, name: str, widths: Sequence[int], taps: int, has_bias: bool) -> Projection:
    weight = scope.flattened(f"{name}.weight", sum(widths), 1, taps)
    bias = scope.tensor(f"{name}.bias", sum(widths))
    return Projection(
        Weight(tuple(weight.split(*(width * taps for width in widths))), precise=True),
        Weight(tuple(bias.split(*widths)), precise=True) if has_bias else None,
    )
