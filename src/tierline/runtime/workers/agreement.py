"""Makes sure that every rank has the same checkpoint, before any of them loads it."""

import hashlib
import json
from collections.abc import Callable, Sequence

from blake3 import blake3

from tierline.errors import InputError
from tierline.model.identity import describe
from tierline.model.tensors import Slice
from tierline.runtime.model import Weights
from tierline.runtime.workers.messages import Compare, Digests, Survey
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.rearranging import read_rearranged
from tierline.weights.source import WeightSource


def _type_name(source: WeightSource, part: Slice) -> str:
    if (quantization := source.quantization_of(part)) is None:
        return source.dtype_of(part)
    return quantization.coding.label if quantization.coding else quantization.name


def model_digest(weights: Weights) -> bytes:
    parts = (part for weight in weights.program.weights() for part in weight.parts)
    tensors = [(part.name, part.shape, _type_name(weights.source, part)) for part in parts]
    described = describe(weights.program.spec), tensors, weights.program.cache_scales
    return hashlib.sha256(json.dumps(described).encode()).digest()


def files_digest(weights: Weights) -> bytes:
    if not isinstance(weights.source, Checkpoint):
        return b""
    statuses = (path.stat() for path in sorted({t.path for t in weights.source.tensors.values()}))
    marks = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
    return hashlib.sha256(json.dumps(marks).encode()).digest()


def tensor_digests(weights: Weights, index: int, count: int) -> Digests:
    """Of every `count`th slice that the whole model reads."""
    parts = [part for weight in weights.program.weights() for part in weight.parts]
    digests = {}
    for number, part in list(enumerate(parts))[index::count]:
        hasher = blake3()
        for chunk, _ in read_rearranged(weights.source, part):
            hasher.update(chunk.data)
        digests[f"{part.name} {number}"] = hasher.digest()
    return Digests(digests)


def check_agreement(
    model: str, surveys: Sequence[Survey], compare: Callable[[Compare], Sequence[Digests]]
) -> None:
    """Ranks that see the very same files need no comparing. Other copies are hashed in full."""

    def refusal(ranks: Sequence[int], difference: str) -> InputError:
        hosts = ", ".join(dict.fromkeys(surveys[rank].host for rank in ranks))
        return InputError(
            f"{model} on {hosts} (rank {ranks[0]}) differs from that on {surveys[0].host} (rank 0)"
            f" in {difference}; give every host the same checkpoint"
        )

    if others := [r for r, s in enumerate(surveys) if s.model_digest != surveys[0].model_digest]:
        raise refusal(others, "its config.json, or the shapes or types of its tensors")
    copies: dict[bytes, list[int]] = {}
    for rank, survey in enumerate(surveys):
        copies.setdefault(survey.files_digest, []).append(rank)
    if len(copies) == 1:
        return
    sharers = [copies[survey.files_digest] for survey in surveys]
    answers = compare(
        Compare([(group.index(rank), len(group)) for rank, group in enumerate(sharers)])
    )
    digests = [
        {name: digest for rank in ranks for name, digest in answers[rank].by_tensor.items()}
        for ranks in copies.values()
    ]
    odd = [
        (r, found) for r, found in zip(copies.values(), digests, strict=True) if found != digests[0]
    ]
    if odd:
        name = next(name for name, digest in odd[0][1].items() if digest != digests[0][name])
        raise refusal([ranks[0] for ranks, _ in odd], f"the values of {name.rpartition(' ')[0]}")
