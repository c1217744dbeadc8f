"""One block on disk: its name, its bytes, and its place in the order of eviction.

docs/disk-format.md describes the format. Files of a released version must stay readable.
"""

import errno
import fcntl
import mmap
import os
import re
import stat
import struct
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from tierline.core.retention import DEFAULT_PRIORITY, ORDINARY, Standing
from tierline.storage.memory import Bytes

VERSION = 1
NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.kv")
_MAGIC = b"TIERLINE"
_FIELDS = struct.Struct("<8sQQ8s32s")  # magic, version, payload length, namespace, key
HEADER_BYTES = _FIELDS.size + 32  # the checksum follows the fields
_PAGE = 4096
_DIRECT_BYTES = 256 << 10  # a smaller file would wait for the disk longer than it saves
_FOLDER_ENTRY_BYTES = 256
_CHECKED_AT_ONCE = 4 << 20

_PRIORITY_MARK = 500
_LONGEST_STANDING = 5 * 365 * 86_400 * 10**6
_CLOCK_SLACK = 60 * 10**6


class DamagedBlock(Exception):
    """The file is not what its name promises. The message says how."""


def name_of(namespace: bytes, key: bytes) -> str:
    return f"{namespace.hex()}-{key.hex()}.kv"


def charge(file_bytes: int) -> int:
    """What a file counts against the budget: whole pages, and its share of the folder."""
    return -(-file_bytes // _PAGE) * _PAGE + _FOLDER_ENTRY_BYTES


def _fields(name: str, payload_bytes: int) -> bytes:
    namespace, key = map(bytes.fromhex, name.removesuffix(".kv").split("-"))
    return _FIELDS.pack(_MAGIC, VERSION, payload_bytes, namespace, key)


def header_of(name: str, payload: Bytes, secret: bytes | None = None) -> bytes:
    """With a secret of 32 bytes, its checksum is a message authentication code."""
    fields = _fields(name, payload.size)
    checksum = blake3(fields, key=secret) if secret else blake3(fields)
    return fields + checksum.update(payload.data).digest()


class Image:
    """A file's bytes in memory, placed so that the disk can take them from there."""

    def __init__(self, payload_bytes: int) -> None:
        self.content = np.frombuffer(mmap.mmap(-1, HEADER_BYTES + payload_bytes), np.uint8)
        self.payload = self.content[HEADER_BYTES:]

    def seal(self, name: str, secret: bytes | None = None) -> None:
        self.content[:HEADER_BYTES] = np.frombuffer(header_of(name, self.payload, secret), np.uint8)


def _write_direct(descriptor: int, content: Bytes) -> int:
    """Passes the page cache by, at a fraction of the CPU time. Returns how far that got."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        return os.write(descriptor, content[: content.size // _PAGE * _PAGE].data)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def write(path: str, image: Image) -> None:
    """There is no fsync: a block that a power cut tears fails its checksum, and is recomputed."""
    content = image.content
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        done = _write_direct(descriptor, content) if content.size >= _DIRECT_BYTES else 0
        while done < content.size:
            done += os.pwrite(descriptor, content[done:].data, done)
    finally:
        os.close(descriptor)


def _open(path: str) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, flags | getattr(os, "O_NOATIME", 0))
    except PermissionError:
        return os.open(path, flags)  # O_NOATIME is for a file's owner alone


def read(path: str, into: Bytes | None = None) -> None:
    """Checks the file, and leaves its payload in `into`. Raises DamagedBlock or OSError."""
    descriptor = _open(path)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise DamagedBlock("it is not a regular file")
        length, head = status.st_size - HEADER_BYTES, os.read(descriptor, HEADER_BYTES)
        if len(head) < HEADER_BYTES or not head.startswith(_MAGIC):
            raise DamagedBlock("it has no block header")
        if _FIELDS.unpack_from(head)[2] != length or (into is not None and into.size != length):
            raise DamagedBlock("it has the wrong length")
        if not head.startswith(fields := _fields(path.rpartition("/")[2], length)):
            raise DamagedBlock("its header is that of another block")
        buffer = np.empty(min(length, _CHECKED_AT_ONCE), np.uint8) if into is None else into
        checksum, done = blake3(fields), 0
        while done < length:
            part = buffer if into is None else buffer[done:]
            if not (count := os.readv(descriptor, [part.data])):
                break
            checksum.update(part[:count].data)
            done += count
    finally:
        os.close(descriptor)
    if done != length or head != fields + checksum.digest():
        raise DamagedBlock("its checksum does not match")


class Recency(NamedTuple):
    """Kept in the file's times, so that every process sees it and a scan opens no file."""

    standing: Standing
    stamp: int

    @classmethod
    def of(cls, status: os.stat_result, now: int) -> "Recency":
        stamp, rest = divmod(status.st_mtime_ns, 1000)
        until, mark = divmod(status.st_atime_ns, 1000)
        marked = rest == 0 and 0 <= mark - _PRIORITY_MARK <= 100
        standing = Standing(mark - _PRIORITY_MARK, until).at(now) if marked else ORDINARY
        # A file from the future would otherwise outrank every new block.
        return cls(standing, stamp if stamp <= now + _CLOCK_SLACK else 0)

    @property
    def rank(self) -> tuple[int, int]:
        return self.standing.priority, self.stamp

    def or_higher(self, other: "Recency", now: int) -> "Recency":
        return Recency(self.standing.or_higher(other.standing, now), max(self.stamp, other.stamp))

    def record(self, path: str) -> None:
        priority, until = self.standing
        accessed = modified = self.stamp * 1000
        if priority != DEFAULT_PRIORITY:
            latest = self.stamp + _LONGEST_STANDING
            accessed = min(until or latest, latest) * 1000 + _PRIORITY_MARK + priority
        os.utime(path, ns=(accessed, modified), follow_symlinks=False)
