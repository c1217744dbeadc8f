"""The safetensors reader, against the library that defines the format."""

import json
import math

import pytest
import safetensors
from hypothesis import example, given
from hypothesis import strategies as st

from tests.fuzz.caps import capped
from tests.fuzz.mutations import JSON_VALUES, mutations
from tierline import InputError
from tierline.model.tensors import Slice
from tierline.weights.repository import Repository
from tierline.weights.safetensors.index import stored_tensors

SIZES = {"BF16": 2, "F16": 2, "F32": 4, "I8": 1, "F64": 8}
READ_AS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
TENSORS = st.dictionaries(
    st.text(max_size=4),
    st.tuples(st.sampled_from(list(SIZES)), st.lists(st.integers(0, 4), max_size=3)),
    max_size=4,
)
PAIR = {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}


def file_of(index, data, padding=0):
    header = json.dumps(index).encode() + b" " * padding
    return len(header).to_bytes(8, "little") + header + data


@st.composite
def contents(draw):
    """A valid index, in any order, and its data."""
    entries, end = [], 0
    for name, (dtype, shape) in draw(TENSORS).items():
        begin, end = end, end + math.prod(shape) * SIZES[dtype]
        entries.append((name, {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}))
    entries += draw(st.sampled_from([[], [("__metadata__", {"format": "pt", "shape": "any"})]]))
    return dict(draw(st.permutations(entries))), draw(st.randoms(use_true_random=True)).randbytes(
        end
    )


@st.composite
def valid_files(draw):
    return file_of(*draw(contents()), padding=draw(st.integers(0, 7)))


@st.composite
def files_with_a_wrong_index(draw):
    index, data = draw(contents().filter(lambda content: content[0]))
    for _ in range(draw(st.integers(1, 3))):
        holder = index
        key = draw(st.sampled_from(list(holder)))
        while isinstance(holder[key], dict | list) and holder[key] and draw(st.integers(0, 5)):
            holder = holder[key]
            key = draw(
                st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
            )
        old = holder[key]
        near = [old + 2, old - 2, -old, old % 99 + 0.5, str(old)] if type(old) is int else [[old]]
        holder[key] = draw(st.sampled_from(near) | JSON_VALUES)
    return file_of(index, data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read_by_us(folder, content):
    """Each tensor of a type that models use. A tensor is read in two slices."""
    (folder / "model.safetensors").write_bytes(content)
    with capped():
        tensors = {}
        for name, tensor in stored_tensors(Repository(str(folder))).items():
            if tensor.dtype in READ_AS.values() and tensor.shape and all(tensor.shape):
                whole = Slice.whole(name, *tensor.shape)
                parts = map(whole.narrowed, (range(1), range(1, whole.rows)))
                data = b"".join(bytes(chunk) for part in parts for chunk, _ in tensor.read(part))
                tensors[name] = tensor.dtype, list(tensor.shape), data
    return tensors


def read_by_the_library(content):
    return {
        name: (READ_AS[tensor["dtype"]], tensor["shape"], bytes(tensor["data"]))
        for name, tensor in safetensors.deserialize(content)
        if tensor["dtype"] in READ_AS and tensor["shape"] and all(tensor["shape"])
    }


def without_what_is_never_read(content):
    """We pass over metadata and other types of tensor, which the library checks too."""
    end = 8 + int.from_bytes(content[:8], "little")
    index = json.loads(content[8:end].decode(errors="replace"))
    index.pop("__metadata__", None)
    for name, entry in index.items():
        index[name] = {key: entry[key] for key in PAIR}
        if entry["dtype"] not in READ_AS or not all(entry["shape"]):
            begin, stop = entry["data_offsets"]
            index[name] |= {"dtype": "U8", "shape": [stop - begin]}
            index[name]["shape"] += [0] * (entry["dtype"] in READ_AS)
    return file_of(index, content[end:])


@given(valid_files())
def test_a_valid_file_gives_the_librarys_tensors(folder, content):
    assert read_by_us(folder, content) == read_by_the_library(content)


@given(files_with_a_wrong_index() | mutations(valid_files()))
@example(file_of({"a": PAIR}, b"abcd", 1).replace(b"\x3e", b"\x3d", 1))  # the data shift by one
@example(file_of({"a": PAIR}, b"a\r\ncd"))  # copied as text
@example(file_of({"a": PAIR, "b": {**PAIR, "data_offsets": [2, 6]}}, b"abcdef"))
@example(file_of({"a": {**PAIR, "shape": [-1, -2]}}, b"abcd"))
@example(file_of({"a": {**PAIR, "shape": "2", "data_offsets": [0.5, "4"]}}, b"abcd"))
@example(file_of({"a": {**PAIR, "shape": [1 << 62] * 100_000}}, b"abcd"))
def test_a_damaged_file_is_refused_unless_the_library_reads_the_same(folder, content):
    try:
        tensors = read_by_us(folder, content)
    except InputError:
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(content)
    else:
        assert tensors == read_by_the_library(without_what_is_never_read(content))
