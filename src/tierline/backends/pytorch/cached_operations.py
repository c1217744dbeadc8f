"""The PyTorch kernels of the operations that use the cache. Importing this registers them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tierline.backends.pytorch.kernels.interface import Factors, HeadNorms, Scores, State, Taps
from tierline.backends.pytorch.operations import Bound, bind
from tierline.backends.pytorch.workspace import Pass, Workspace
from tierline.model import cached_operations as ops


def _kv_view(op: ops.KvOperation, heads: int, workspace: Workspace) -> Callable[[Pass], Tensor]:
    """Gives a layer's part of the blocks, as the Kernels take it."""
    assert op.place is not None
    offset, tokens, size = op.place.offset, workspace.block_tokens, op.heads.size

    def view(step: Pass) -> Tensor:
        cache = step.cache
        # Kernels are compiled for a block's stride, which `view` would drop if there is one block.
        strides = cache.stride(0), tokens * size, size, 1
        shape = len(cache), heads, tokens, size
        return cache[:, offset // cache.element_size() :].as_strided(shape, strides)

    return view


def _table(op: ops.KvOperation) -> int:
    assert op.place is not None
    return op.place.table


def _scales(op: ops.KvOperation) -> tuple[float, float]:
    """By which the cached keys and values have been divided."""
    assert op.place is not None
    return op.place.key_scale, op.place.value_scale


@bind.register
def _rope_store(op: ops.RopeStore, workspace: Workspace) -> Bound:
    if op.value_norm and not op.norms:
        raise NotImplementedError("values are normed only along with the queries and keys")
    norms = HeadNorms(workspace.stack(op.norms), op.epsilon, op.value_norm) if op.norms else None
    angles = workspace.angles(op.rope) if op.rope else None
    cache, table = _kv_view(op, 2 * op.heads.kv * op.stores, workspace), _table(op)
    rope_store, (key_scale, value_scale) = workspace.kernels.rope_store, _scales(op)

    def run(step: Pass) -> None:
        rotation = step.rotation(angles) if angles else None
        stored = cache(step), step.batch.slots[table], (1 / key_scale, 1 / value_scale)
        rope_store(step[op.buffer], op.heads, norms, rotation, *stored)

    return run


@bind.register
def _attention(op: ops.Attention, workspace: Workspace) -> Bound:
    cache, table = _kv_view(op, 2 * op.heads.kv, workspace), _table(op)
    key_scale, value_scale = _scales(op)
    scores = Scores(
        op.scale * key_scale, op.window, op.score_cap, workspace.weight_or_none(op.sinks)
    )
    attend = workspace.kernels.attend

    def run(step: Pass) -> None:
        rows = step[op.buffer]
        output = attend(rows, op.heads, cache(step), step.batch.contexts[table], scores)
        output = output if value_scale == 1 else output * value_scale
        step[op.output] = output * rows[:, -output.shape[1] :].sigmoid() if op.gated else output

    return run


@bind.register
def _latent_attention(op: ops.LatentAttention, workspace: Workspace) -> Bound:
    key_up, value_up = workspace.stack(op.key_up).mT, workspace.stack(op.value_up).mT
    norm, angles = workspace.weight(op.norm), workspace.angles(op.rope)
    cache, table, kernels = _kv_view(op, 1, workspace), _table(op), workspace.kernels
    plain, size = key_up.shape[1:]
    scores = Scores(op.scale, latent=size)

    def run(step: Pass) -> None:
        queries, latent = step[op.buffer].unflatten(1, (op.heads.queries, -1)), step[op.latent]
        folded = (queries[:, :, :plain].transpose(0, 1) @ key_up).transpose(0, 1)
        normed = kernels.add_norm(latent[:, :size].contiguous(), None, 1.0, norm, op.epsilon)
        rotary = torch.cat([queries[:, :, plain:], latent[:, None, size:]], 1).float()
        low, high = (rotary[..., ::2], rotary[..., 1::2]) if op.interleaved else rotary.chunk(2, 2)
        cos, sin = (part[:, None] for part in step.rotation(angles))
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(folded.dtype)
        rows = torch.cat([torch.cat([folded, normed[:, None]], 1), turned], 2).flatten(1)
        kernels.rope_store(rows, op.heads, None, None, cache(step), step.batch.slots[table])
        latents = kernels.attend(rows, op.heads, cache(step), step.batch.contexts[table], scores)
        by_head = latents.unflatten(1, (-1, size)).transpose(0, 1)
        step[op.output] = (by_head @ value_up).transpose(0, 1).flatten(1).contiguous()

    return run


def _state_view(op: ops.StateOperation, workspace: Workspace) -> Callable[[Pass], State]:
    in_floats = [(block, offset // torch.float32.itemsize) for block, offset in op.places]
    places = workspace.constant(in_floats, torch.int32)

    def view(step: Pass) -> State:
        (before, after), memory = step.batch.contexts[-2:], step.cache.view(torch.float32)
        return State(memory, places, step.batch.runs, before.blocks, before.origins, after.origins)

    return view


def _convolver(
    op: ops.Convolution | ops.GatedConvolution, workspace: Workspace, silu: bool
) -> Callable[[Tensor, Pass], Tensor]:
    weights, bias = workspace.weight(op.weight), workspace.weight_or_none(op.bias)
    taps, state = Taps(weights.view(-1, op.taps), bias, silu), _state_view(op, workspace)
    convolve = workspace.kernels.convolve
    return lambda rows, step: convolve(rows, taps, state(step))


@bind.register
def _convolution(op: ops.Convolution, workspace: Workspace) -> Bound:
    convolve = _convolver(op, workspace, silu=True)

    def run(step: Pass) -> None:
        rows = step[op.buffer]
        step[op.buffer] = torch.cat([convolve(rows, step), rows[:, op.channels :]], 1)

    return run


@bind.register
def _gated_convolution(op: ops.GatedConvolution, workspace: Workspace) -> Bound:
    convolve = _convolver(op, workspace, silu=False)

    def run(step: Pass) -> None:
        x, b, c = step[op.buffer].float().chunk(3, 1)
        step[op.output] = c * convolve(b * x, step)

    return run


def _segments(op: ops.DeltaRule | ops.SelectiveScan, step: Pass) -> tuple[Tensor, ...]:
    """With the queries and keys as one."""
    queries, keys, *others = op.heads.widths
    return tuple(step[op.buffer].float().split([queries + keys, *others], 1))


@bind.register
def _delta_rule(op: ops.DeltaRule, workspace: Workspace) -> Bound:
    rates, bias = workspace.weight(op.log_rates).exp(), workspace.weight(op.step_bias)
    norm, state = workspace.weight(op.norm), _state_view(op, workspace)
    lengths = workspace.constant([op.key_dim**-0.5, 1.0], torch.float32)[:, None, None]
    kernels = workspace.kernels

    def run(step: Pass) -> None:
        both, values, gates, steps, gains = _segments(op, step)
        both = both.unflatten(1, (2, op.heads.kv, -1))
        both = (both * (both.square().sum(3, True) + 1e-6).rsqrt() * lengths).flatten(1)
        factors = Factors((-rates * functional.softplus(steps + bias)).exp(), gains.sigmoid(), True)
        results = kernels.recur(both, values, op.heads, factors, state(step))
        normed = kernels.add_norm(results.view(-1, op.heads.size), None, 1.0, norm, op.epsilon)
        step[op.output] = normed.view(results.shape) * functional.silu(gates)

    return run


@bind.register
def _selective_scan(op: ops.SelectiveScan, workspace: Workspace) -> Bound:
    rates, bias = workspace.weight(op.log_rates).exp(), workspace.weight(op.step_bias)
    skip = workspace.weight(op.skip).repeat_interleave(op.heads.size)
    state, recur = _state_view(op, workspace), workspace.kernels.recur

    def run(step: Pass) -> None:
        both, values, gates, steps = _segments(op, step)
        steps = functional.softplus(steps + bias).clamp(*op.step_limits)
        factors = Factors((-rates * steps).exp(), steps, corrects=False)
        results = recur(both, values, op.heads, factors, state(step))
        step[op.output] = (results + skip * values) * functional.silu(gates)

    return run
