"""The GGUF reader, from the header to the last tensor."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.caps import capped
from tests.fuzz.mutations import mutations
from tests.weights.gguf.writing import tiny_llama, write
from tierline import InputError
from tierline.config.settings import Settings
from tierline.runtime import Model
from tierline.weights.gguf.architectures import ARCHITECTURES
from tierline.weights.rearranging import read_floats

KEYS, TENSORS = tiny_llama("Q4_0", "Q6_K", layers=1)
# Keys that one architecture or another reads, and tensors whose presence decides something.
NAMES = [
    *(key.removeprefix("llama.") for key in KEYS if key.startswith("llama.")),
    *("nextn_predict_layers", "expert_count", "expert_used_count", "feed_forward_length"),
    *(
        f"attention.{name}"
        for name in (
            "sliding_window",
            "sliding_window_pattern",
            "key_length",
            "key_length_swa",
            "shared_kv_layers",
            "kv_lora_rank",
        )
    ),
    *(
        f"rope.{name}"
        for name in ("dimension_count", "freq_base", "scaling.type", "scaling.factor")
    ),
    *(
        f"ssm.{name}"
        for name in ("time_step_rank", "inner_size", "group_count", "state_size", "conv_kernel")
    ),
]
EXTRAS = [
    "rope_freqs.weight",
    *(f"blk.0.{n}" for n in ("ssm_a", "ffn_gate_inp.weight", "attn_q.bias", "attn_qkv.weight")),
]
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 4, 32, 4096, 1 << 22, (1 << 31) - 1])
VALUES = (
    NUMBERS
    | st.floats(width=32)
    | st.booleans()
    | st.sampled_from(["yarn", "llama", "gemma4", None, ["a"]])
    | st.lists(NUMBERS, min_size=1, max_size=2)
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "a.gguf"


@pytest.fixture(scope="module")
def header_and_data(path):
    content, start = write(path, KEYS, TENSORS).read_bytes(), gguf.GGUFReader(path).data_offset
    assert is_read(path)  # which also imports all that reading takes
    return content[:start], content[start:]


def is_read(path):
    """Any other failure than a refusal passes through."""
    try:
        model = Model(settings := Settings(model=path))
        program, source, _ = model.open_weights(settings)
        for part in (part for weight in program.weights() for part in weight.parts):
            assert (
                sum(chunk.size for chunk, _ in read_floats(source, part))
                == 4 * part.rows * part.columns
            )
        if model.tokenizer:
            model.tokenizer.decode(model.tokenizer.encode("the hen"))
    except InputError:
        return False
    return True


@given(st.data())
def test_a_damaged_header_is_read_or_refused(path, header_and_data, drawing):
    header, data = header_and_data
    path.write_bytes(drawing.draw(mutations(st.just(header))) + data)
    with capped():
        is_read(path)


@given(st.data())
def test_a_file_that_is_cut_is_refused(path, header_and_data, drawing):
    content = b"".join(header_and_data)
    path.write_bytes(content[: drawing.draw(st.integers(0, len(content) - 1))])
    with capped():
        assert not is_read(path)


@given(
    st.sampled_from(list(ARCHITECTURES)),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4),
    st.dictionaries(
        st.sampled_from([key for key in KEYS if key.startswith("tok")]), VALUES, max_size=1
    ),
    st.dictionaries(
        st.sampled_from(EXTRAS), st.sampled_from([(1,), (16,), (256,), (2, 32)]), max_size=2
    ),
)
def test_any_values_are_read_or_refused(
    path, header_and_data, architecture, changes, others, extras
):
    own = dict.fromkeys(NAMES[-5:], 4) | {key[6:]: KEYS[key] for key in KEYS if key[:6] == "llama."}
    keys = KEYS | {f"{architecture}.{name}": value for name, value in (own | changes).items()}
    added = {name: (np.ones(shape, np.float32), None) for name, shape in extras.items()}
    write(path, keys | others | {"general.architecture": architecture}, TENSORS | added)
    with capped():
        is_read(path)
