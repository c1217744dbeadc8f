"""The layout of a disk tier's folder, and the locks through which processes share it."""

import contextlib
import errno
import fcntl
import os
import re
import stat
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from tierline.storage import block_file

FOLDER_NAME = f"tierline-kv-v{block_file.VERSION}"
OVERHEAD_BYTES = 3 * 4096  # the ledger and the two folders
SCRATCH_PREFIX = "tierline-scratch-"  # of folders that last for one benchmark
LOCK_TIMEOUT = 30.0
_LEASE = re.compile(r"budget-([0-9]{1,20})")
_TOTALS = struct.Struct("<4Q")
_OPEN = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK


@dataclass
class Totals:
    """Raised before a file is written and lowered after one is removed, so never too low."""

    charged: int = 0
    blocks: int = 0
    writes: int = 0
    removals: int = 0


class Ledger:
    """The folder's totals. It exists only while its lock is held."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        stored = _parse(os.pread(descriptor, 64, 0))
        self.intact = stored is not None
        self.totals = stored or Totals()

    def store(self) -> None:
        fields = _TOTALS.pack(*(max(0, value) for value in astuple(self.totals)))
        os.pwrite(self._descriptor, fields + _checksum(fields), 0)


def _checksum(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(4, "little")


def _parse(content: bytes) -> Totals | None:
    fields, checksum = content[: _TOTALS.size], content[_TOTALS.size : _TOTALS.size + 4]
    return Totals(*_TOTALS.unpack(fields)) if checksum == _checksum(fields) else None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


class Folder:
    """Everything is in one subfolder of the user's path, under names that are plainly ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = path / FOLDER_NAME
        self.blocks = self.root / "blocks"
        self.draft = self.root / "draft"
        self.ledger = self.root / "ledger"
        self._lease: int | None = None

    def path_of(self, name: str) -> str:
        return f"{self.blocks}/{name}"

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        for folder in (self.root, self.blocks):
            with contextlib.suppress(FileExistsError):
                folder.mkdir(0o700)
            status = self.check_real(folder)
            if status.st_uid != os.geteuid() and status.st_uid != self._owner_of_new_files():
                raise PermissionError(errno.EPERM, f"{folder} belongs to another user")
            if status.st_mode & 0o077:
                folder.chmod(stat.S_IMODE(status.st_mode) & ~0o077)
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, f"{folder} is not writable")

    @staticmethod
    def check_real(folder: Path) -> os.stat_result:
        if not stat.S_ISDIR((status := folder.lstat()).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, f"{folder} is a link or a file, not a folder")
        return status

    def _owner_of_new_files(self) -> int:
        """Network volumes may map every user to one."""
        with tempfile.TemporaryFile(dir=self.path) as probe:
            return os.fstat(probe.fileno()).st_uid

    def scan(self) -> Iterator[tuple[str, os.stat_result]]:
        """The name and status of each block file."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.blocks) as entries:
            for entry in entries:
                if block_file.NAME.fullmatch(entry.name):
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if stat.S_ISREG(status.st_mode):
                        yield entry.name, status

    @contextlib.contextmanager
    def locked(self) -> Iterator[Ledger]:
        """Every change to the folder happens in here. The lock dies with its process."""
        deadline, pause = time.monotonic() + LOCK_TIMEOUT, 1e-4
        while True:
            try:
                descriptor = os.open(self.ledger, _OPEN, 0o600)
            except FileNotFoundError:
                self.create()
                descriptor = os.open(self.ledger, _OPEN, 0o600)
            try:
                if _try_lock(descriptor, fcntl.LOCK_EX) and _is_at(descriptor, self.ledger):
                    try:
                        yield Ledger(descriptor)
                    finally:
                        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share it
                    return
            finally:
                os.close(descriptor)
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, f"another process keeps {self.ledger} locked")
            time.sleep(pause)
            pause = min(2 * pause, 2e-3)

    def peek(self) -> Totals | None:
        """The totals, read without the lock."""
        try:
            with self.ledger.open("rb") as file:
                return _parse(file.read(64))
        except OSError:
            return None

    def lease(self, budget: int) -> None:
        """Binds every process in the folder to this budget until `end_lease`. Needs the lock."""
        path = self.root / f"budget-{budget}"
        if self._lease is None or not _is_at(self._lease, path):
            self.end_lease()
            self._lease = os.open(path, _OPEN, 0o600)
            _try_lock(self._lease, fcntl.LOCK_SH)

    def end_lease(self) -> None:
        if self._lease is not None:
            os.close(self._lease)
            self._lease = None

    def leased_budgets(self, below: int | None = None) -> list[int]:
        """Those of running processes. Removes the leases that have ended. Needs the lock."""
        budgets = []
        for path in self.root.iterdir():
            if (match := _LEASE.fullmatch(path.name)) and (below is None or int(match[1]) < below):
                descriptor = os.open(path, _OPEN, 0o600)
                try:
                    if _try_lock(descriptor, fcntl.LOCK_EX):
                        path.unlink()
                    else:
                        budgets.append(int(match[1]))
                finally:
                    os.close(descriptor)
        return budgets
