"""Whatever changes a model's arithmetic changes its description. tests/released pins the bytes."""

import math
from dataclasses import fields, is_dataclass, replace
from enum import Enum

import pytest

from tests.checkpoints import TINY
from tests.model.families.table import FAMILIES, NEMOTRON
from tierline.model.families import spec_from_config
from tierline.model.identity import describe
from tierline.model.mixers import QkNormSpan, QueryGrowth, ShortConvolutionSpec
from tierline.model.rope import Rope
from tierline.model.spec import BranchNorms, MlpSpec, Norms

# How tensors are named and first stored, and what only limits or informs.
NOT_ARITHMETIC = {"context", "dtype", "layouts", "notices", "skipped", "stated_mlp"}
NOT_ARITHMETIC |= {
    "aliases",
    "split_ups",
    "qkv_names",
    "output_name",
    "qk_norm_names",
    "gate_up_names",
    "down_name",
    "name",
}
# Values for what the model below lacks.
WHEN_ON = {
    "window": 8,
    "query_growth": QueryGrowth(0.1, 8),
    "qk_norm": QkNormSpan.HEAD,
    "rope": Rope((1.0,), 1.0),
    "kv_layer": 0,
    "norms": BranchNorms(*"abcd"),
    "mixer": ShortConvolutionSpec(1, 1, 2),
    **dict.fromkeys(["score_cap", "logit_cap"], 3.0),
    **dict.fromkeys(["latent", "shared_expert", "feed_forward"], MlpSpec(5)),
}


def variations(value, path=()):
    """The value with one thing changed at a time, however deep. A new kind of field fails here."""
    if is_dataclass(value):
        unused = {"kept_groups"} if getattr(value, "groups", None) == 1 else set()
        for name in sorted({field.name for field in fields(value)} - NOT_ARITHMETIC - unused):
            for where, other in variations(getattr(value, name), (*path, name)):
                yield where, replace(value, **{name: other})
    elif isinstance(value, Norms):
        for name, norm in value._asdict().items():
            yield (*path, name), value._replace(**{name: None if norm else "norm"})
    elif isinstance(value, BranchNorms):
        yield path, None
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            for where, other in variations(item, (*path, index)):
                yield where, (*value[:index], other, *value[index + 1 :])
    elif isinstance(value, Enum):
        yield from ((path, other) for other in type(value) if other is not value)
    elif isinstance(value, bool):
        yield path, not value
    elif isinstance(value, int | float):
        yield path, 7 if value in (0, math.inf) else value * 2
    else:
        yield path, None if value else "a" if path[-1].endswith("_name") else WHEN_ON[path[-1]]


@pytest.mark.parametrize(
    "changes",
    [
        *(FAMILIES[name] for name in ("glm4_moe", "gemma4_text", "gpt_oss", "qwen3_next", "lfm2")),
        FAMILIES["deepseek_v3"],
        NEMOTRON | {"moe_latent_size": 20},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_every_field_of_a_spec_is_in_its_description(changes):
    spec = spec_from_config(TINY | changes, "")
    changed = dict(variations(spec))
    assert ("layers", 0, "mixer", "query_heads") in changed
    assert [where for where, other in changed.items() if describe(other) == describe(spec)] == []


def test_a_length_or_a_name_is_not():
    spec = spec_from_config(TINY, "")
    layers = tuple(replace(x, mixer=replace(x.mixer, output_name="out")) for x in spec.layers)
    assert describe(replace(spec, context=7, dtype="float32", layers=layers)) == describe(spec)
