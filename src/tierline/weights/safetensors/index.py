"""Reads safetensors files in small chunks.

The safetensors package maps whole files, which counts them against the process's memory, and has no
bfloat16 without PyTorch. The format is an 8-byte length, a JSON index of that length, and the data.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from tierline.errors import InputError, shown
from tierline.model.tensors import Slice
from tierline.textfile import read_json_object
from tierline.weights.repository import Repository
from tierline.weights.source import ELEMENT_BYTES, chunk_rows

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_MAX_INDEX_BYTES = 100_000_000  # the format's own limit
_MAX_NAME_BYTES = 255
_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^\w{1,32}\Z")]
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class _Tensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def _damaged(path: Path, symptom: str) -> InputError:
    return InputError(f"{path} is not a whole safetensors file ({symptom}); download it again")


def _check_coverage(path: Path, entries: Mapping[str, _Entry], data_bytes: int) -> None:
    """The format has no checksum, so only this shows that bytes were added or have shifted."""
    covered = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if not begin <= end <= data_bytes:
            raise _damaged(path, f"{shown(name)} lies outside it")
        if begin != covered:
            raise _damaged(path, f"{shown(name)} does not start where the tensor before it ends")
        covered = end
    if covered != data_bytes:
        raise _damaged(path, "it is longer than its tensors")


def _read_index(path: Path) -> dict[str, _Tensor]:
    try:
        with path.open("rb") as file:
            size, start = path.stat().st_size, file.read(8)
            if start == b"version ":
                raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
            length = int.from_bytes(start, "little")
            if length > min(size - 8, _MAX_INDEX_BYTES):
                raise _damaged(path, "its index is cut short")
            index = file.read(length)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None

    try:
        entries = {
            name: msgspec.json.decode(entry, type=_Entry)
            for name, entry in msgspec.json.decode(index, type=dict[str, msgspec.Raw]).items()
            if name != "__metadata__"
        }
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged(path, "its index cannot be read") from None
    _check_coverage(path, entries, size - 8 - length)

    tensors = {}
    for name, entry in entries.items():
        dtype, (begin, end) = _DTYPES.get(entry.dtype, entry.dtype), entry.data_offsets
        if dtype in ELEMENT_BYTES and end - begin != math.prod(entry.shape) * ELEMENT_BYTES[dtype]:
            raise _damaged(path, f"{shown(name)} has the wrong size")
        tensors[name] = _Tensor(path, dtype, entry.shape, 8 + length + begin)
    return tensors


def _weight_files(repository: Repository) -> list[Path]:
    if single := repository.find("model.safetensors"):
        return [single]
    if index := repository.find("model.safetensors.index.json"):
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise InputError(f"{index} has no weight_map; download it again")
        names = sorted(set(map(str, shards.values())))
        for name in names:
            if name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
                raise InputError(f"{index} names {shown(name)}, which is outside its folder")
            if not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
                raise InputError(f"{index} names {shown(name)}, which is no file's name")
        return [repository.require(name) for name in names]
    if repository.folder and (paths := sorted(repository.folder.glob("*.safetensors"))):
        return paths
    raise InputError(
        f"{repository.name} has no model.safetensors or model.safetensors.index.json. PyTorch .bin"
        " and GGUF weights are not read: save the model as safetensors, or set load_format to"
        " dummy to measure it with random weights"
    )


class Checkpoint:
    def __init__(self, repository: Repository) -> None:
        self._name = repository.name
        self.tensors: dict[str, _Tensor] = {}
        for path in _weight_files(repository):
            for name, tensor in _read_index(path).items():
                if (first := self.tensors.setdefault(name, tensor)) is not tensor:
                    raise InputError(f"{name} is in both {first.path} and {path}; remove one file")

    def check(self, parts: Iterable[Slice]) -> list[str]:
        """Refuses missing, misshapen and quantised tensors. Returns the names of unused ones."""
        unused = dict.fromkeys(self.tensors)
        for part in parts:
            unused.pop(part.name, None)
            if (tensor := self.tensors.get(part.name)) is None:
                raise InputError(
                    f"{self._name} has no tensor {part.name}, which its config.json calls for;"
                    " check that the weights are complete and belong to that config"
                )
            if tensor.dtype not in ELEMENT_BYTES:
                raise InputError(
                    f"{tensor.path}: {part.name} is {tensor.dtype}. Quantised and other types are"
                    " not supported; use the model's bfloat16, float16 or float32 checkpoint"
                )
            if tensor.shape != part.shape:
                raise InputError(
                    f"{tensor.path}: {part.name} has the shape {list(tensor.shape)}, but"
                    f" config.json calls for {list(part.shape)}; check that they belong together"
                )
        return [name for name in unused if not name.endswith("rotary_emb.inv_freq")]

    def dtype_of(self, part: Slice) -> str:
        return self.tensors[part.name].dtype

    def read(self, part: Slice) -> Iterator[tuple[NDArray[np.uint8], str]]:
        tensor = self.tensors[part.name]
        row_bytes = part.columns * ELEMENT_BYTES[tensor.dtype]
        chunks = chunk_rows(part, row_bytes)
        buffers = [np.empty(rows * row_bytes, np.uint8) for rows in chunks[:2]]
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + part.first_row * row_bytes)
                for index, rows in enumerate(chunks):
                    chunk = buffers[index % 2][: rows * row_bytes]
                    if file.readinto(chunk.data) != chunk.size:
                        raise _damaged(tensor.path, "it shrank while it was read")
                    yield chunk, tensor.dtype
        except OSError as error:
            raise InputError(f"cannot read {tensor.path}: {error.strerror}") from None
