"""Every family on four ranks: bit for bit on the native backend, and closely on PyTorch."""

from itertools import product

import pytest

from tests.backends.pytorch.agreement import ExactTrial, Trial
from tests.checkpoints import prompt_of
from tests.cluster.launched import launched
from tests.model.families.table import FAMILIES
from tests.model.families.test_every_family import TYPES
from tests.model.parallel.test_layouts import sizes
from tierline import SamplingParams

# A model without experts ignores ep.
LAYOUTS = ["tp2 cp2 ep2", "tp4", "cp4 ep4", "tp2 pp2 ep2", "cp2 pp2", "tp4 ep4"]


def cases(*types, every=1):
    """Families take the layouts in turn. `make test-large` has every combination."""
    for (row, family), (place, layout) in product(enumerate(FAMILIES), enumerate(LAYOUTS)):
        for index, chosen in enumerate(product(*types)):
            has_turn = all(index == (row + row // len(LAYOUTS)) % len(each) for each in types)
            is_quick = has_turn and row % every == 0
            is_quick &= place == (row // every + 3 * len(types)) % len(LAYOUTS)
            yield pytest.param(
                family, layout, *chosen, marks=[] if is_quick else [pytest.mark.large]
            )


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    with launched(tmp_path_factory) as ranks:
        yield ranks


@pytest.mark.parametrize(("family", "layout", "types"), list(cases(TYPES, every=3)))
def test_a_layout_changes_no_native_bit(
    four_ranks, make_llm, saved, tmp_path, family, layout, types
):
    trial = ExactTrial(make_llm, saved(family), tmp_path, load_format="auto", **TYPES[types])
    trial.check(four_ranks.maker(make_llm, "native"), max_num_tokens=33, **sizes(layout))


@pytest.mark.parametrize(("family", "layout"), list(cases(every=9)))
def test_pytorch_agrees(four_ranks, make_llm, saved, tmp_path, family, layout):
    trial = Trial(make_llm, saved(family), tmp_path, load_format="auto")
    trial.check(four_ranks.maker(make_llm), max_num_tokens=33, **sizes(layout))


def test_plans_too_long_for_one_mpi_message(four_ranks, make_llm):
    llm = four_ranks.maker(make_llm)(**sizes("tp4"), max_num_tokens=8192)
    params = SamplingParams(max_tokens=2, repetition_penalty=1.1, ignore_eos=True)
    results = llm.generate([prompt_of(200, seed) for seed in range(64)], params)
    assert [len(result.outputs[0].token_ids) for result in results] == [2] * 64
