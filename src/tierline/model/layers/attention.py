"""Records attention, over cached keys and values or over a cached latent."""

from collections.abc import Iterator
from dataclasses import replace

from tierline.model.cached_operations import Attention, LatentAttention, RopeStore
from tierline.model.heads import Heads, Segment
from tierline.model.layers.scope import Projection, Scope, Target
from tierline.model.mixers import AttentionSpec, LatentAttentionSpec, QkNormSpan
from tierline.model.operations import Buffer, Linear, Operation, QkNorm, ScaleQueries, Split
from tierline.model.tensors import Slice, Weight

_PROJECTION, _OUTPUT = "query, key, value", "attention output"
_LATENT_EPSILON = 1e-6  # whatever the model's other norms have


def attention(
    scope: Scope, spec: AttentionSpec, index: int, source: Buffer, target: Target
) -> Iterator[Operation]:
    size, epsilon, stores = spec.head_dim, scope.model.norm_epsilon, spec.kv_layer is None
    segments = [Segment(size), *[Segment(size, shared=True)] * (2 * stores)]
    segments += [Segment(size)] * spec.output_gate
    heads = Heads.whole(spec.query_heads, spec.kv_heads, size, *segments)
    queries, keys = heads.queries * size, heads.kv * size
    qkv, attended = Buffer("qkv", heads.width), Buffer("attended", queries)
    weights, values = _projection(scope, spec, source), range(2, 3 if stores else 2)
    yield Linear(_PROJECTION, Split.HEADS, source, qkv, *weights, heads=heads, sensitive=values)

    norms: tuple[Weight, ...] = ()
    if spec.qk_norm is QkNormSpan.HEAD:
        norms = tuple(scope.norm_weight(name, size) for name in spec.qk_norm_names[: 1 + stores])
    elif spec.qk_norm is QkNormSpan.ALL_HEADS:
        query_norm, key_norm = map(scope.norm_weight, spec.qk_norm_names, (queries, keys))
        columns = range(queries), range(queries, queries + keys)
        yield QkNorm(qkv, qkv, query_norm, key_norm, epsilon, *columns, heads)
    layer = index if spec.kv_layer is None else spec.kv_layer
    yield RopeStore(
        *(qkv, heads),
        layer=layer,
        rope=spec.rope,
        norms=norms,
        epsilon=epsilon,
        value_norm=spec.value_norm,
    )
    if spec.query_growth:
        yield ScaleQueries(qkv, heads, spec.query_growth)
    yield Attention(
        *(qkv, heads),
        output=attended,
        layer=layer,
        scale=spec.scale,
        window=spec.window,
        score_cap=spec.score_cap,
        sinks=scope.precise_vector(spec.sinks_name, heads.queries) if spec.sinks_name else None,
        gated=spec.output_gate,
    )
    yield scope.last(_OUTPUT, spec.output_name, spec.output_bias, attended, target)


def _projection(scope: Scope, spec: AttentionSpec, source: Buffer) -> Projection:
    """Of the queries, any keys and values, and any gates."""
    size, count = spec.head_dim, 3 if spec.kv_layer is None else 1
    outputs = [spec.query_heads * size * (1 + spec.output_gate), *[spec.kv_heads * size] * 2]
    weight, bias = scope.projection(spec.qkv_names[:count], outputs[:count], source, spec.qkv_bias)
    if not spec.output_gate:
        return Projection(weight, bias)

    def with_gates_last(stored: Weight) -> Weight:
        queries, gates = stored.parts[0].dealt(size, size)
        return Weight((queries, *stored.parts[1:], gates))

    return Projection(with_gates_last(weight), bias and with_gates_last(bias))


def latent_attention(
    scope: Scope, spec: LatentAttentionSpec, index: int, source: Buffer, target: Target
) -> Iterator[Operation]:
    count, turned = spec.query_heads, 2 * len(spec.rope.frequencies)
    latent = Buffer("latent", spec.latent_size + turned)
    linear = scope.by_columns(
        _PROJECTION, "self_attn.kv_a_proj_with_mqa", source, latent, spec.bias
    )
    yield replace(linear, sensitive=range(1))
    if spec.query_rank:
        rank = Buffer("query latent", spec.query_rank)
        yield scope.by_columns(_PROJECTION, "self_attn.q_a_proj", source, rank, spec.bias)
        yield replace(scope.norm("self_attn.q_a_layernorm", rank, rank), epsilon=_LATENT_EPSILON)
        source = rank
    heads = Heads.whole(count, 1, latent.width, Segment(spec.plain_dim + turned))
    queries, output = Buffer("qkv", heads.width), Buffer("attended", count * spec.value_dim)
    name = "self_attn.q_b_proj" if spec.query_rank else "self_attn.q_proj"
    weights = scope.projection([name], [heads.width], source)
    yield Linear(_PROJECTION, Split.HEADS, source, queries, *weights, heads=heads)

    key_up, value_up = _ups(scope, spec)
    yield LatentAttention(
        *(queries, heads),
        output=output,
        layer=index,
        latent=latent,
        folded=Buffer("folded queries", count * latent.width),
        attended=Buffer("attended latents", count * latent.width),
        norm=scope.norm_weight("self_attn.kv_a_layernorm", spec.latent_size),
        epsilon=_LATENT_EPSILON,
        rope=spec.rope,
        interleaved=spec.interleaved,
        scale=spec.scale,
        key_up=tuple(Weight((part,)) for part in key_up),
        value_up=tuple(Weight((part,)) for part in value_up),
    )
    yield scope.last(_OUTPUT, "self_attn.o_proj", spec.bias, output, target)


def _ups(scope: Scope, spec: LatentAttentionSpec) -> tuple[list[Slice], list[Slice]]:
    """By head: what takes a query into the latent's space, and what takes a result out of it."""
    count, size = spec.query_heads, spec.latent_size
    if spec.split_ups:
        keys = scope.tensor("self_attn.k_b_proj.weight", count, size, spec.plain_dim)
        values = scope.tensor("self_attn.v_b_proj.weight", count, spec.value_dim, size)
        return keys.split(*[size] * count), values.split(*[spec.value_dim] * count)
    sizes = [spec.plain_dim, spec.value_dim] * count
    ups = scope.tensor("self_attn.kv_b_proj.weight", sum(sizes), size).split(*sizes)
    return [part.transpose() for part in ups[::2]], ups[1::2]
