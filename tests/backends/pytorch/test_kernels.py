"""Each Triton kernel against its plain form: in Triton's interpreter, and on a GPU."""

import itertools
import random

import pytest
import torch

from tierline.backends.pytorch.batch import Packer
from tierline.backends.pytorch.kernels import attention, fused, plain, recurrent
from tierline.backends.pytorch.kernels.interface import (
    ExpertWeights,
    Factors,
    HeadNorms,
    Rotation,
    Routing,
    Scores,
    State,
    Taps,
)
from tierline.core.plan import Plan, Span
from tierline.model.cache_layout import Tables
from tierline.model.heads import Heads
from tierline.model.spec import SILU, Activation, Curve, RouterSpec, Scoring

# The interpreter cannot compute in bfloat16.
CASES = [
    *(pytest.param(("cpu", dtype), id=f"interpreted {dtype}") for dtype in ("float32", "float16")),
    *(
        pytest.param(("cuda", dtype), id=f"cuda {dtype}", marks=pytest.mark.gpu)
        for dtype in ("float32", "float16", "bfloat16")
    ),
]
HEADS = {
    "llama": Heads(queries=8, kv=2, size=128, group=4, skipped=0),
    "odd shard": Heads(queries=4, kv=2, size=12, group=3, skipped=1),
    "no groups": Heads(queries=2, kv=2, size=80, group=1, skipped=0),
    "one large group": Heads(queries=20, kv=1, size=16, group=20, skipped=0),
}
SPECS = RouterSpec, Activation, ExpertWeights  # not for comparing
ACTIVATIONS = [Activation(curve, 1.7, 1.5) for curve in Curve]


class Trial:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, getattr(torch, dtype)
        torch.manual_seed(0)

    def random(self, *shape, spread=1.0):
        return (spread * torch.randn(shape)).to(self.dtype)

    def compare(self, name, *arguments):
        """The results, and the arguments afterwards. Values near 1 may be a few roundings off."""

        def outcome(kernels, device):
            copies = self.moved(arguments, device)
            result = getattr(kernels, name)(*copies)
            after = tuple(None if isinstance(x, SPECS) else x for x in copies)
            return self.moved((result, after), "cpu")

        found, expected = outcome(fused, self.device), outcome(plain, "cpu")
        bound = max(4 * torch.finfo(self.dtype).eps, 1e-5)
        torch.testing.assert_close(found, expected, atol=bound, rtol=bound, equal_nan=True)
        return found

    def moved(self, value, device):
        if isinstance(value, tuple):
            items = [self.moved(item, device) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


@pytest.fixture(params=CASES)
def trial(request):
    return Trial(*request.param)


@pytest.mark.parametrize("width", [36, 4096])
def test_add_norm(trial, width):
    residual, weight = torch.randn(3, width), trial.random(width)
    for addend in (trial.random(3, width), None):
        trial.compare("add_norm", residual, addend, 0.6, weight, 1e-2)
    trial.compare("add_norm", trial.random(3, width), None, 1.0, weight, 1e-2)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.curve.name)
def test_activate(trial, activation):
    for gated in {True, activation.curve is Curve.CLAMPED_SILU}:
        trial.compare("activate", trial.random(3, 2 * 1100), activation, gated)


@pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("turned", [1, 0.75, 0], ids=["whole", "partial", "no rope"])
def test_rope_store(trial, heads, normed, turned):
    rows, angles = (
        trial.random(4, (heads.queries + 2 * heads.kv) * heads.size),
        torch.rand(4, 1) * 9,
    )
    angles = angles * torch.rand(int(turned * heads.size) // 2)
    norms = HeadNorms(trial.random(2, heads.size), 1e-2) if normed else None
    cache = torch.full((3, 2 * heads.kv, 4, heads.size), torch.nan, dtype=trial.dtype)
    slots = torch.tensor([9, -1, 0, 3], dtype=torch.int32)
    rotation = Rotation(0.9 * angles.cos(), 0.9 * angles.sin()) if turned else None
    _, after = trial.compare("rope_store", rows, heads, norms, rotation, cache, slots)
    assert after[4].isfinite().sum() == 3 * 2 * heads.kv * heads.size


@pytest.mark.parametrize("stored", [4, 2, 0], ids=["values", "latent", "queries alone"])
def test_rope_store_of_other_rows(trial, stored):
    heads, slots = HEADS["odd shard"], torch.tensor([5, 0], dtype=torch.int32)
    rows = trial.random(2, (2 * heads.queries + stored) * heads.size)  # with gates
    norms = HeadNorms(trial.random(2 if stored else 1, heads.size), 1e-2, values=stored == 4)
    cache = torch.full((2, stored, 4, heads.size), torch.nan, dtype=trial.dtype)
    rotation = Rotation(torch.rand(2, 6), torch.rand(2, 6))
    trial.compare("rope_store", rows, heads, norms, rotation, cache, slots)


def test_a_float16_cache_saturates(trial):
    heads, cache = Heads(1, 1, 2, 1, 0), torch.zeros(1, 2, 2, 2, dtype=torch.float16)
    rows, rotation = torch.full((1, 6), -1e6), Rotation(torch.ones(1, 1), torch.zeros(1, 1))
    slots = torch.zeros(1, dtype=torch.int32)
    _, after = trial.compare("rope_store", rows, heads, None, rotation, cache, slots)
    assert after[4][0, :, 0].tolist() == [[-65504] * 2] * 2


def test_a_float8_cache_rounds_as_pytorch_does(trial):
    heads, codes = Heads(1, 1, 128, 1, 0), torch.arange(127, dtype=torch.uint8)
    numbers = torch.cat([codes.view(torch.float8_e4m3fn).float(), torch.tensor([600.0, 9e3])])
    halfway = (numbers[:-1] + numbers[1:]) / 2
    rows = torch.stack(
        [torch.cat([halfway, -halfway, 2 * halfway * near]) for near in (1, 0.99, 1.01)]
    )
    cache, slots = torch.zeros(1, 2, 4, 128, dtype=torch.uint8), torch.arange(3, dtype=torch.int32)
    _, after = trial.compare(
        "rope_store", rows.to(trial.dtype), heads, None, None, cache, slots, (1.0, 0.5)
    )
    assert after[4][0, 0, 0, :5].tolist() == [128, 130, 130, 132, 132]


def attention_step(trial, heads, block_tokens, spans, padding):
    """Requests in scattered blocks of a cache that is NaN wherever nothing was stored."""
    counts = [-(-(position + rows) // block_tokens) for position, rows in spans]
    free = iter((1 + torch.randperm(sum(counts))).tolist())
    cache = torch.full((1 + sum(counts), 2 * heads.kv, block_tokens, heads.size), torch.nan)
    plan = []
    for (position, rows), count in zip(spans, counts, strict=True):
        blocks = tuple(itertools.islice(free, count))
        plan.append(Span(0, position, (0,) * rows, (blocks,), False, 0, ()))
        for start, block in zip(range(0, position + rows, block_tokens), blocks, strict=True):
            cache[block, :, : position + rows - start].normal_()
    packer = Packer(block_tokens, fused.tiling(heads, trial.dtype.itemsize))
    shape, values = packer.pack(Plan(tuple(plan)), sum(rows for _, rows in spans) + padding)
    rows = trial.random(shape.rows, (heads.queries + 2 * heads.kv) * heads.size)
    context = shape.batch_in(torch.from_numpy(values)).contexts[0]
    return rows, heads, cache.to(trial.dtype), context, Scores(heads.size**-0.5)


@pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize(("programs", "block_tokens"), [(1, 2), (18, 128)], ids=["whole", "split"])
def test_attention(trial, monkeypatch, heads, programs, block_tokens):
    monkeypatch.setattr(attention, "_WANTED_PROGRAMS", programs)
    spans = [(150, 1), (0, 3), (61, 70), (0, 1)]
    output, _ = trial.compare("attend", *attention_step(trial, heads, block_tokens, spans, 1))
    assert output.isfinite().all()
    assert not output[-1].any()


@pytest.mark.parametrize("window", [1, 70])
def test_attention_with_a_window_a_cap_and_sinks(trial, monkeypatch, window):
    monkeypatch.setattr(attention, "_WANTED_PROGRAMS", 18)
    heads, spans = HEADS["odd shard"], [(200, 1), (0, 3), (100, 40)]
    rows, _, cache, context, scores = attention_step(trial, heads, 8, spans, 1)
    cache[context.blocks[: (201 - window) // 8]] = torch.nan  # the first request has let go of them
    scores = scores._replace(window=window, cap=2.0, sinks=torch.randn(heads.queries))
    output, _ = trial.compare("attend", rows, heads, cache, context, scores)
    assert output.isfinite().all()


def test_latent_attention_with_more_heads_than_lanes(trial, monkeypatch):
    monkeypatch.setattr(attention, "_most_lanes", lambda heads, element_bytes: 16)
    heads = Heads(queries=20, kv=1, size=40, group=40, skipped=10)
    rows, _, cache, context, scores = attention_step(trial, heads, 8, [(70, 1), (5, 3)], 1)
    latents = cache[:, :1].contiguous()
    output, _ = trial.compare("attend", rows, heads, latents, context, scores._replace(latent=34))
    assert output.shape[1] == 20 * 34


def recurrent_step(sizes):
    """A new request, one that moves its state, one that updates it in place, and a padding row."""
    tables = [((0, 1), (0, 1)), ((2, 3), (5, 4)), ((6, 7), (6, 7))]
    spans = [
        Span(0, position, (0,) * rows, ((0,), *state), False, 0, (), (0, 0, 0))
        for (position, rows), state in zip([(0, 19), (32, 2), (7, 1)], tables, strict=True)
    ]
    packer = Packer(64, fused.tiling(HEADS["llama"], 2), Tables(state_blocks=2))
    shape, values = packer.pack(Plan(tuple(spans)), 23)
    batch = shape.batch_in(torch.from_numpy(values))
    places = [(unit % 2, unit // 2 * max(sizes)) for unit in range(len(sizes))]
    memory = torch.randn(8, len(sizes) * max(sizes))
    memory[:2] = torch.nan
    _, before, after = batch.contexts
    places = torch.tensor(places, dtype=torch.int32)
    return State(memory, places, batch.runs, before.blocks, before.origins, after.origins)


@pytest.mark.parametrize(("taps", "extras"), [(4, True), (2, False)])
def test_convolve(trial, taps, extras):
    state = recurrent_step([(taps - 1) * 256, (taps - 1) * 44])
    weights = Taps(torch.randn(300, taps), torch.randn(300) if extras else None, extras)
    rows = trial.random(23, 310)
    output, _ = trial.compare("convolve", rows, weights, state)
    assert output.isfinite().all()


@pytest.mark.parametrize("corrects", [False, True])
def test_recur(trial, monkeypatch, corrects):
    monkeypatch.setattr(recurrent, "_STATE_VALUES", 128)  # so that a head takes two programs
    heads, key_dim = HEADS["odd shard"], 10
    both, values = torch.randn(23, 4 * key_dim) / 4, torch.randn(23, 4 * heads.size)
    factors = Factors(torch.rand(23, 4), torch.rand(23, 4), corrects)
    state = recurrent_step([key_dim * heads.size] * 4)
    output, _ = trial.compare("recur", both, values, heads, factors, state)
    assert output.isfinite().all()


def test_one_request_splits_its_context_as_far_as_it_can(trial):
    trial.compare("attend", *attention_step(trial, Heads(2, 1, 16, 2, 0), 32, [(2200, 1)], 0))


def test_a_long_context_among_many_short_ones_is_still_split(trial, monkeypatch):
    monkeypatch.setattr(attention, "_WANTED_PROGRAMS", 16)  # fewer than there are requests
    spans = [(3, 1)] * 20 + [(700, 1)] + [(0, 1)] * 13
    step = attention_step(trial, Heads(2, 1, 16, 2, 0), 32, spans, 2)
    assert step[3].first_splits.diff().tolist() == [1] * 20 + [11] + [1] * 15
    trial.compare("attend", *step)


@pytest.mark.parametrize("requests", [1, 2, 32, 33, 256, 2048])
def test_splits_fit_a_shape_that_ignores_the_lengths(requests):
    packer, rng = Packer(1 << 20, fused.tiling(Heads(32, 8, 128, 4, 0), 2)), random.Random(0)
    mixed = [rng.randrange(1 << rng.randrange(17)) for _ in range(requests)]
    for positions in [0] * requests, [100_000] * requests, mixed, [100_000] + [50] * (requests - 1):
        plan = Plan(tuple(Span(0, position, (0,), ((0,),), False, 0, ()) for position in positions))
        shape, values = packer.pack(plan, requests)
        assert shape == packer.pack(Plan(()), requests)[0]
        context = shape.batch_in(torch.from_numpy(values)).contexts[0]
        splits, owners = context.first_splits.diff(), context.split_owners
        assert owners[owners >= 0].bincount().tolist() == splits.tolist()
        assert 1 <= splits.min() <= splits.max() <= 32
    assert splits[0] == 32


@pytest.mark.parametrize("trial", [CASES[1], CASES[-1]], indirect=True)
def test_a_block_whose_offset_overflows_int32(trial):
    heads, slots = HEADS["llama"], torch.full((4,), -1, dtype=torch.int32)
    rows, _, small, context, scale = attention_step(trial, heads, 32, [(0, 3), (70, 1)], 0)
    rotation = Rotation(torch.ones(4, heads.size // 2), torch.zeros(4, heads.size // 2))

    def run(skipped):
        """On the CPU, the skipped blocks take no memory."""
        cache = small.new_empty(skipped + len(small), *small.shape[1:], device=trial.device)
        cache[skipped:] = small
        far = context._replace(blocks=context.blocks + skipped)
        slots[:3] = 32 * far.blocks[0] + torch.arange(3)
        own = trial.moved((rows, rotation, slots, far), trial.device)
        fused.rope_store(own[0], heads, None, own[1], cache, own[2])
        return fused.attend(own[0], heads, cache, own[3], scale).cpu()

    assert torch.equal(run((1 << 31) // small[0].numel()), run(0))


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("experts", "count"), [(5, 3), (128, 8), (2, 2)])
def test_route(trial, experts, count, renormalise):
    ties = trial.random(4, experts).round()
    trial.compare("route", ties, RouterSpec(count, renormalise), None)


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("experts", "groups", "kept"), [(5, 1, 1), (12, 4, 2), (160, 8, 3)])
def test_route_by_sigmoids(trial, experts, groups, kept, renormalise):
    router = RouterSpec(3, renormalise, Scoring.SIGMOID, 2.5, groups, kept)
    trial.compare("route", trial.random(6, experts), router, torch.randn(experts) / 4)
    trial.compare("route", torch.zeros(1, experts), router, None)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_of_nan_still_gets_distinct_experts(trial):
    logits = torch.full((1, 5), torch.nan, dtype=trial.dtype, device=trial.device)
    assert fused.route(logits, RouterSpec(3, True), None).experts.tolist() == [[0, 1, 2]]
    grouped = RouterSpec(3, True, Scoring.SIGMOID, groups=5, kept_groups=2)
    assert fused.route(logits.repeat(1, 2), grouped, None).experts.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("rows", "hidden", "inner", "held"),
    [(1, 36, 21, range(5)), (20, 80, 70, range(1, 4)), (200, 16, 16, range(3, 5))],
)
@pytest.mark.parametrize("kind", ["plain", "clamped, with biases", "no gate"])
def test_mix(trial, rows, hidden, inner, held, kind):
    favourite = torch.tensor([0, -9, 0, 0, 9])  # one expert gets no row, and one gets them all
    routing = Routing(*plain.route(torch.randn(rows, 5) + favourite, RouterSpec(3, False), None))
    routing = routing._replace(weights=0.3 + torch.rand(rows, 3) / 3)
    gate_up = trial.random(
        len(held), inner if kind == "no gate" else 2 * inner, hidden, spread=hidden**-0.5
    )
    down = trial.random(len(held), hidden, inner, spread=inner**-0.5)
    experts = ExpertWeights(gate_up, down, held.start, SILU)
    if kind == "no gate":
        experts = experts._replace(activation=Activation(Curve.RELU_SQUARED))
    elif kind != "plain":
        biases = (trial.random(*matrices.shape[:2], spread=0.3) for matrices in (gate_up, down))
        experts = ExpertWeights(*experts[:3], Activation(Curve.CLAMPED_SILU, 1.7, 1.0), *biases)
    output, _ = trial.compare("mix", trial.random(rows, hidden), routing, experts)
    assert output.abs().max() > 0.1
