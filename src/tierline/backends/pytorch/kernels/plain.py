"""The Kernels in plain PyTorch, for the CPU. They are also the reference for the Triton ones."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from tierline.backends.pytorch.kernels.interface import (
    Context,
    ExpertWeights,
    Factors,
    HeadNorms,
    Rotation,
    Routing,
    Scores,
    State,
    Taps,
    Tiling,
)
from tierline.model.cached_operations import CONVOLUTION_UNIT
from tierline.model.heads import Heads
from tierline.model.spec import Activation, Curve, RouterSpec, Scoring


def tiling(heads: Heads, element_bytes: int) -> Tiling:
    return Tiling(tile_rows=256)


def add_norm(
    residual: Tensor, addend: Tensor | None, scale: float, weight: Tensor, epsilon: float
) -> Tensor:
    if addend is not None:
        residual.add_(addend, alpha=scale)
    normed = functional.rms_norm(residual.float(), weight.shape, weight.float(), epsilon)
    return normed.to(weight.dtype)


def _curve(x: Tensor, activation: Activation) -> Tensor:
    match activation.curve:
        case Curve.SILU:
            return functional.silu(x)
        case Curve.GELU:
            return functional.gelu(x, approximate="tanh")
        case Curve.RELU_SQUARED:
            return x.relu().square()
        case Curve.SOFT_CAP:
            return (x / activation.limit).tanh() * activation.limit
        case Curve.CLAMPED_SILU:
            x = x.clamp(max=activation.limit)
            return x * (activation.slope * x).sigmoid()


def activate(rows: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return _curve(rows.float(), activation).to(rows.dtype)
    gates, ups = rows.float().tensor_split(2, 1)
    if activation.curve is Curve.CLAMPED_SILU:
        ups = ups.clamp(-activation.limit, activation.limit) + 1
    return (_curve(gates, activation) * ups).to(rows.dtype)


def rope_store(
    rows: Tensor,
    heads: Heads,
    norms: HeadNorms | None,
    rotation: Rotation | None,
    cache: Tensor,
    slots: Tensor,
    factors: tuple[float, float] = (1.0, 1.0),
) -> None:
    by_head = rows.view(len(rows), -1, heads.size)
    cuts = [heads.queries + count for count in (0, heads.kv, cache.shape[1])]
    queries, keys, values, _ = by_head.float().tensor_split(cuts, 1)

    def turned(part: Tensor, index: int) -> Tensor:
        if norms:
            weight = norms.weights[index].float()
            part = functional.rms_norm(part, weight.shape, weight, norms.epsilon)
        if rotation is None:
            return part
        cos, sin, pairs = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
        low, high, still = part.tensor_split([pairs, 2 * pairs], 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, still], 2)

    by_head[:, : heads.queries] = turned(queries, 0)
    if not cache.shape[1]:
        return
    if norms and norms.values:
        values = functional.rms_norm(values, [heads.size], None, norms.epsilon)
    live, dtype, tokens = slots >= 0, _numbers_in(cache), cache.shape[2]
    stored = torch.cat([turned(keys, 1) * factors[0], values * factors[1]], 1)[live]
    stored = stored.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    cache[slots[live] // tokens, :, slots[live] % tokens] = stored.view(cache.dtype)


def _numbers_in(cache: Tensor) -> torch.dtype:
    return torch.float8_e4m3fn if cache.dtype == torch.uint8 else cache.dtype


def attend(rows: Tensor, heads: Heads, cache: Tensor, context: Context, scores: Scores) -> Tensor:
    queries = rows.view(len(rows), -1, heads.size)[:, : heads.queries].float().transpose(0, 1)
    output = queries.new_zeros(heads.queries, len(rows), scores.latent or heads.size)
    kv_heads = (torch.arange(heads.queries) + heads.skipped) // heads.group
    size, origins = cache.shape[2], context.origins.tolist()
    for first, count, position, request in context.singles.tolist() + context.tiles.tolist():
        if (end := position + count) == 0:
            continue
        start, origin = max(0, position + 1 - (scores.window or end)), origins[request]
        blocks = context.blocks[origin + start // size : origin - (-end // size)]
        stored = cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)
        stored = stored[:, start % size :][:, : end - start].view(_numbers_in(cache)).float()
        behind = torch.arange(position, end)[:, None] - torch.arange(start, end)
        hidden = (behind < 0) | (behind >= (scores.window or end))
        for kv_head in range(heads.kv):
            own, keys = (kv_heads == kv_head).nonzero()[:, 0], stored[kv_head]
            weights = _softmax(queries[own, first : first + count] @ keys.T, hidden, own, scores)
            values = keys[:, : scores.latent] if scores.latent else stored[heads.kv + kv_head]
            output[own, first : first + count] = weights @ values
    return output.transpose(0, 1).flatten(1).to(rows.dtype).contiguous()


def _softmax(products: Tensor, hidden: Tensor, heads: Tensor, scores: Scores) -> Tensor:
    products = products * scores.scale
    if scores.cap:
        products = (products / scores.cap).tanh() * scores.cap
    products = products.masked_fill(hidden, -torch.inf)
    if scores.sinks is None:
        return products.softmax(2)
    sinks = scores.sinks[heads, None, None].expand(-1, products.shape[1], 1)
    return torch.cat([products, sinks], 2).softmax(2)[:, :, :-1]


def _each_request(state: State, sizes: list[int]) -> Iterator[tuple[slice, Tensor]]:
    """Its rows, and a copy of its units end to end, which is stored when the next is asked for."""
    blocks, places = state.blocks.tolist(), state.places.tolist()

    def units(table: int) -> list[Tensor]:
        each = zip(places, sizes, strict=True)
        return [state.memory[blocks[table + i], at : at + size] for (i, at), size in each]

    for first, count, position, request in state.runs.tolist():
        if count:
            before, after = (units(int(table[request])) for table in (state.before, state.after))
            values = torch.cat(before) if position else torch.zeros(sum(sizes))
            yield slice(first, first + count), values
            for unit, part in zip(after, values.split(sizes), strict=True):
                unit.copy_(part)


def convolve(rows: Tensor, taps: Taps, state: State) -> Tensor:
    channels, earlier = len(taps.weights), taps.weights.shape[1] - 1
    output = torch.zeros(len(rows), channels)
    widths = [len(unit) for unit in taps.weights.split(CONVOLUTION_UNIT)]
    sizes = [earlier * width for width in widths]
    for own, values in _each_request(state, sizes):
        units = [unit.view(earlier, -1) for unit in values.split(sizes)]
        inputs = torch.cat([torch.cat(units, 1), rows[own, :channels].float()])
        sums = (inputs.unfold(0, earlier + 1, 1) * taps.weights).sum(2)
        sums = sums if taps.bias is None else sums + taps.bias
        output[own] = functional.silu(sums) if taps.silu else sums
        for unit, last in zip(units, inputs[-earlier:].split(widths, 1), strict=True):
            unit.copy_(last)
    return output


def recur(
    queries_keys: Tensor, values: Tensor, heads: Heads, factors: Factors, state: State
) -> Tensor:
    kv_heads = (torch.arange(heads.queries) + heads.skipped) // heads.group
    queries, keys = queries_keys.unflatten(1, (2, heads.kv, 1, -1))[:, :, kv_heads].unbind(1)
    values, key_dim = values.unflatten(1, (heads.queries, 1, heads.size)), keys.shape[3]
    output = torch.zeros(values.shape)
    for own, flat in _each_request(state, [key_dim * heads.size] * heads.queries):
        matrices = flat.view(heads.queries, key_dim, heads.size)
        for row in range(own.start, own.stop):
            matrices *= factors.decays[row, :, None, None]
            update = values[row] - keys[row] @ matrices if factors.corrects else values[row]
            matrices += keys[row].mT * (factors.gains[row, :, None, None] * update)
            output[row] = queries[row] @ matrices
    return output.flatten(1)


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def route(logits: Tensor, router: RouterSpec, bias: Tensor | None) -> Routing:
    if router.scoring is Scoring.SOFTMAX:
        scores, ranking = logits.float().softmax(1), logits
    else:
        scores = logits.float().sigmoid()
        ranking = scores if bias is None else scores + bias
    if router.kept_groups < router.groups:
        by_group = ranking.view(len(ranking), router.groups, -1)
        kept = _best(by_group.topk(2).values.sum(2), router.kept_groups)
        penalties = by_group.new_full(by_group.shape[:2], -torch.inf).scatter_(1, kept, 0)
        ranking = (by_group + penalties[:, :, None]).flatten(1)
    experts = _best(ranking, router.experts_per_token)
    weights = scores.gather(1, experts)
    if router.renormalise:
        weights = weights / (weights.sum(1, True) + router.epsilon)
    return Routing(experts.int(), weights * router.scale)


def mix(rows: Tensor, routing: Routing, experts: ExpertWeights) -> Tensor:
    output = torch.zeros_like(rows, dtype=torch.float32)
    for expert in routing.experts.unique().tolist():
        if 0 <= (index := expert - experts.first_expert) < len(experts.down):
            members, choices = (routing.experts == expert).nonzero(as_tuple=True)
            first, second = (
                None if bias is None else bias[index]
                for bias in (experts.gate_up_bias, experts.down_bias)
            )
            inner = functional.linear(rows[members], experts.gate_up[index], first)
            inner = activate(inner, experts.activation, experts.gated)
            product = functional.linear(inner, experts.down[index], second)
            output.index_add_(0, members, product * routing.weights[members, choices, None])
    return output.to(rows.dtype)
