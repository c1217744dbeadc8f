"""Reads the keys and the list of tensors at the start of a GGUF file.

The gguf package takes many seconds over a large vocabulary, and believes every count in the file.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tierline.errors import InputError, shown
from tierline.weights.tensor import opened

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS, MAX_TENSORS = 1 << 14, 1 << 16
MAX_STRINGS = 1 << 21  # in all arrays together
_MAX_NAME_BYTES, _MAX_DIMENSIONS = 1 << 10, 4
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    shape: tuple[int, ...]  # outermost first
    type_id: int
    offset: int  # in the file


class Header(NamedTuple):
    path: Path
    keys: dict[str, Any]  # an array of numbers is a NumPy array
    entries: dict[str, Entry]
    file_bytes: int


def damaged(path: Path, symptom: str) -> InputError:
    return InputError(f"{path} is not a whole GGUF file ({symptom}); download it again")


def read_header(path: Path) -> Header:
    with opened(path) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise damaged(path, "it does not start with GGUF")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Reader(path, data).header()
            except struct.error:
                raise damaged(path, "its header is cut short") from None


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)
        self._end, self._strings_left = min(len(data), MAX_HEADER_BYTES), MAX_STRINGS

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
            raise InputError(f"{self._path} is {kind}; Tierline reads little-endian GGUF 2 and 3")
        tensors, count = self._count("tensors", MAX_TENSORS), self._count("keys", MAX_KEYS)
        keys: dict[str, Any] = {}
        for _ in range(count):
            name = self._new_name(keys)
            keys[name] = self._value(name, self._number("I"))
        entries: dict[str, Entry] = {}
        for _ in range(tensors):
            name = self._new_name(entries)
            if not 0 < (dimensions := self._number("I")) <= _MAX_DIMENSIONS:
                raise damaged(self._path, f"{shown(name)} has {dimensions} dimensions")
            shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
            entries[name] = Entry(shape, self._number("I"), self._number("Q"))
        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"its alignment is {shown(alignment)}")
        if name := next((name for name, entry in entries.items() if entry.offset % alignment), ""):
            raise damaged(self._path, f"{shown(name)} is not aligned")
        start = -(-self._at // alignment) * alignment
        placed = {name: e._replace(offset=start + e.offset) for name, e in entries.items()}
        return Header(self._path, keys, placed, len(self._data))

    def _take(self, size: int) -> bytes:
        if size > self._end - self._at:
            raise self._overrun()
        self._at += size
        return self._data[self._at - size : self._at]

    def _overrun(self) -> InputError:
        if self._end == len(self._data):
            return damaged(self._path, "its header is cut short")
        return damaged(self._path, f"its header would be over {MAX_HEADER_BYTES >> 20} MiB")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _count(self, what: str, most: int) -> int:
        if (count := int(self._number("Q"))) > most:
            raise damaged(self._path, f"it claims {count:,} {what}, where the limit is {most:,}")
        return count

    def _new_name(self, known: dict[str, Any]) -> str:
        name = self._take(self._count("bytes in a name", _MAX_NAME_BYTES)).decode(errors="replace")
        if name in known or not name.isprintable():
            raise damaged(self._path, f"the name {shown(name)} is repeated or garbled")
        return name

    def _value(self, name: str, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._strings(1)[0]
        if kind == _ARRAY and (kind := self._number("I")) == _STRING:
            self._strings_left -= (count := self._count(f"strings in {name}", self._strings_left))
            return self._strings(count)
        if kind not in _NUMBERS:
            raise damaged(self._path, f"{shown(name)} has the unknown type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[str]:
        """Most of a header is a vocabulary, so this loop makes no call that it can avoid."""
        data, end, limit, length_at = self._data, self._at, self._end, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            if (end := start + length_at(data, end)[0]) > limit:
                raise self._overrun()
            strings.append(data[start:end].decode(errors="replace"))
        self._at = end
        return strings
