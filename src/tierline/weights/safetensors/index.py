"""Finds the tensors in safetensors files.

The safetensors package maps whole files, which counts them against the process's memory, and has no
bfloat16 without PyTorch. The format is an 8-byte length, a JSON index of that length, and the data.
"""

import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from tierline.errors import InputError, shown
from tierline.textfile import read_json_object
from tierline.weights.repository import Repository
from tierline.weights.tensor import StoredTensor, opened

# Each with its name here and its size. Tensors of other types can only be passed over.
_DTYPES = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F8_E4M3": ("fp8", 1),
    "F8_E8M0": ("uint8", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
}
_MAX_INDEX_BYTES = 100_000_000  # the format's own limit
_MAX_NAME_BYTES = 255
_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^\w{1,32}\Z")]
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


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


def _read_index(path: Path) -> dict[str, StoredTensor]:
    with opened(path) as file:
        size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_INDEX_BYTES):
            raise _damaged(path, "its index is cut short")
        index = file.read(length)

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
        (dtype, each), (begin, end) = _DTYPES.get(entry.dtype, (entry.dtype, 0)), entry.data_offsets
        if each and end - begin != math.prod(entry.shape) * each:
            raise _damaged(path, f"{shown(name)} has the wrong size")
        tensors[name] = StoredTensor(path, dtype, entry.shape, 8 + length + begin)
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
        " weights are not read: save the model as safetensors, or set load_format to dummy to"
        f" measure it with random weights. For GGUF files, add a label: {repository.name}:Q4_K_M"
    )


def stored_tensors(repository: Repository) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(repository):
        for name, tensor in _read_index(path).items():
            if (first := tensors.setdefault(name, tensor)) is not tensor:
                raise InputError(f"{name} is in both {first.path} and {path}; remove one file")
    return tensors
