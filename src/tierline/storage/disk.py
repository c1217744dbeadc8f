"""Blocks in a folder, within a budget that holds across models and processes."""

import contextlib
import errno
import logging
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tierline.storage import block_file
from tierline.storage.block_file import DamagedBlock, Image, Recency
from tierline.storage.folder import OVERHEAD_BYTES, Folder, Ledger, Totals
from tierline.storage.memory import Bytes
from tierline.storage.removal import remove_blocks
from tierline.storage.store import BlockStore, Entry
from tierline.storage.victims import Victims

logger = logging.getLogger(__name__)

# The cache stops growing when the volume has less than this much free, or a twentieth of its size.
_FREE_BYTES = 256 << 20


def now() -> int:
    return time.time_ns() // 1000


def least_budget(*parts: int) -> int:
    """For one block, whose parts of these sizes each have a file."""
    return OVERHEAD_BYTES + sum(block_file.charge(block_file.HEADER_BYTES + part) for part in parts)


def blocks_within(budget: int, *parts: int) -> int:
    return max(0, budget - OVERHEAD_BYTES) // (least_budget(*parts) - OVERHEAD_BYTES)


class DiskStore(BlockStore):
    """The files are the truth. What is known of them here only says which to evict, and is checked
    against each file before that is removed.
    """

    label = "disk"

    def __init__(self, folder: Folder, budget: int) -> None:
        """Raises OSError if the folder cannot be used. Later faults are only counted."""
        self.folder, self.budget = folder, budget
        super().__init__()
        self.totals = Totals()  # as this process last left them
        self._known: dict[str, int] = {}  # each file's charge
        self._damaged: set[str] = set()
        self._victims = Victims()
        self._unseen_writes = self._unseen_removals = 0  # by others, since the last scan
        try:
            self._open()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                self.close()
                raise
            self.fault("write to its folder", error)
        self.blocks_at_start = Counter(name[:16] for name in self._known)  # by namespace

    def _open(self) -> None:
        self.folder.create()
        with self.folder.locked() as ledger:
            self.folder.draft.unlink(missing_ok=True)
            self._scan(ledger)
            if not (surplus := self._surplus(ledger)):
                self._join(ledger)
                return
            with contextlib.suppress(OSError):  # on a full volume, removing must still go ahead
                self._store(ledger)
        self._shrink(surplus)
        with self.folder.locked() as ledger:
            self._scan(ledger)
            self._join(ledger)

    def _surplus(self, ledger: Ledger) -> dict[str, tuple[int, int]]:
        """The files that are over the budget, with their ranks. Call this right after a scan."""
        excess, moment, surplus = ledger.totals.charged - self._room(), now(), {}
        while excess > 0 and (victim := self._victims.pop(moment)):
            rank, name = victim
            surplus[name] = rank
            excess -= self._known[name]
        return surplus

    def _shrink(self, surplus: dict[str, tuple[int, int]]) -> None:
        """Comes before the lease, or other writers would evict all this in one hold of the lock."""
        logger.info(
            "The disk tier is over its budget, so %d of its %d blocks are being removed",
            *(len(surplus), len(self._known)),
        )

        def was_used_since(name: str, status: os.stat_result) -> bool:
            return Recency.of(status, now()).rank > surplus[name]

        self.count(evictions=remove_blocks(self.folder, list(surplus), was_used_since))

    def _join(self, ledger: Ledger) -> None:
        """From here on, the folder is within this budget."""
        self.folder.leased_budgets()
        self._make_room(ledger, 0, None)
        self.folder.lease(self.budget)
        self._store(ledger)

    def _room(self) -> int:
        return min([self.budget, *self.folder.leased_budgets(self.budget)]) - OVERHEAD_BYTES

    def _spare_on_volume(self) -> int | None:
        """How much the cache may still grow. None for a volume that does not know its size."""
        volume = shutil.disk_usage(self.folder.root)
        return volume.free - min(_FREE_BYTES, volume.total // 20) if volume.total else None

    def room_on_volume(self) -> int | None:
        """The largest budget that could be filled now, if that is known."""
        try:
            spare = self._spare_on_volume()
        except OSError:
            return None
        return None if spare is None else OVERHEAD_BYTES + self.totals.charged + max(0, spare)

    def close(self) -> None:
        self.folder.end_lease()

    def look_up(self, names: Sequence[str]) -> list[bool]:
        return list(map(self.has, names))

    def load_all(self, names: Sequence[str], buffer: Bytes) -> Iterator[Bytes | None]:
        return (buffer if self.load(name, buffer) else None for name in names)

    def renew_all(self, entries: Sequence[Entry]) -> list[bool]:
        return [self.renew(*entry) for entry in entries]

    def save_all(self, entries: Sequence[Entry], images: Sequence[Image]) -> None:
        for (name, recency), image in zip(entries, images, strict=True):
            self.save(name, image, recency)

    def has(self, name: str) -> bool:
        """Whether a load is worth trying."""
        if name in self._damaged:
            return False
        return name in self._known or os.access(self.folder.path_of(name), os.F_OK)

    def believes_stored(self, name: str) -> bool:
        """Like `has`, without asking the volume."""
        return name in self._known and name not in self._damaged

    def load(self, name: str, into: Bytes) -> bool:
        try:
            block_file.read(self.folder.path_of(name), into)
        except (OSError, DamagedBlock) as error:
            if not isinstance(error, FileNotFoundError) or self._is_lost(name):
                self.fault("read a block", error)
            if name in self._known or not isinstance(error, FileNotFoundError):
                self._damaged.add(name)
            return False
        self.count(read_bytes=into.size)
        return True

    def renew(self, name: str, recency: Recency) -> bool:
        """Raises a stored block's rank. Returns False if it has to be saved instead."""
        path, moment = self.folder.path_of(name), now()
        try:
            if name in self._damaged:
                return False
            status = os.lstat(path)
            recency = recency.or_higher(Recency.of(status, moment), moment)
            recency.record(path)
        except OSError:
            return False
        self._victims.watch(name, recency)
        return True

    def save(self, name: str, image: Image, recency: Recency) -> None:
        image.seal(name)
        try:
            with self.folder.locked() as ledger:
                self._catch_up(ledger)
                try:
                    if not self.renew(name, recency):
                        self._save(ledger, name, image, recency)
                finally:
                    self._store(ledger)
        except OSError as error:
            self.fault("write a block", error)
            self.count(dropped_writes=1)

    def _save(self, ledger: Ledger, name: str, image: Image, recency: Recency) -> None:
        folder, charge = self.folder, block_file.charge(image.content.size)
        folder.lease(self.budget)
        if not folder.blocks.is_dir():
            folder.create()
            self._scan(ledger)
        folder.draft.unlink(missing_ok=True)  # a killed writer's
        try:
            self._remove(ledger, name, os.lstat(folder.path_of(name)))  # a damaged one
        except FileNotFoundError:
            self._miss(ledger, name)
        if not self._make_room(ledger, charge, recency):
            self.count(evictions=1)
            return
        short = (spare := self._spare_on_volume()) is not None and spare < charge
        if short and not self._make_room(ledger, charge, recency, ledger.totals.charged):
            raise OSError(errno.ENOSPC, "the volume is nearly full")

        # Its bytes are charged first and the block is counted last. So a kill at any point leaves
        # no file uncharged, and no block that looks lost.
        ledger.totals.charged += charge
        try:
            ledger.store()
            block_file.write(str(folder.draft), image)
            recency.record(str(folder.draft))
            folder.draft.replace(folder.path_of(name))
        except OSError:
            folder.draft.unlink(missing_ok=True)
            ledger.totals.charged -= charge
            raise
        ledger.totals.blocks += 1
        ledger.totals.writes += 1
        self._known[name] = charge
        self._damaged.discard(name)
        self._victims.add(name, recency)
        self.count(written_bytes=image.payload.size)

    def _make_room(
        self, ledger: Ledger, charge: int, incoming: Recency | None, room: int | None = None
    ) -> bool:
        """Evicts until the charge fits, but nothing that ranks above the incoming block."""
        if room is None:
            room = self._room()
        moment, scanned = now(), False
        while ledger.totals.charged + charge > room:
            if (victim := self._victims.pop(moment)) is None:
                if scanned:
                    return False
                self._scan(ledger)
                scanned = True
                continue
            believed_rank, name = victim
            try:
                status = os.lstat(self.folder.path_of(name))
            except FileNotFoundError:
                self._miss(ledger, name)
                continue
            if (recency := Recency.of(status, moment)).rank != believed_rank:
                self._victims.add(name, recency)
            elif incoming and recency.rank > incoming.rank:
                self._victims.add(name, recency)
                return False
            elif stat.S_ISDIR(status.st_mode):
                self._miss(ledger, name)
            else:
                self._remove(ledger, name, status)
                self.count(evictions=1)
        return True

    def _remove(self, ledger: Ledger, name: str, status: os.stat_result) -> None:
        path, charge = Path(self.folder.path_of(name)), block_file.charge(status.st_size)
        if not stat.S_ISREG(status.st_mode):
            path.unlink()
            self._miss(ledger, name)
            return
        charge = min(charge, self._known.pop(name, charge))
        ledger.totals.blocks -= 1
        ledger.totals.removals += 1
        with contextlib.suppress(OSError):  # on a full volume, removing must still go ahead
            self._store(ledger)
        path.unlink()
        ledger.totals.charged -= charge

    def _miss(self, ledger: Ledger, name: str) -> None:
        if self._known.pop(name, None) and not self._unseen_removals:
            self._scan(ledger)  # somebody deletes files by hand, so the totals are too high

    def _is_lost(self, name: str) -> bool:
        """Whether a file is missing that no process has evicted."""
        seen, current = self.totals, self.folder.peek()
        evicted = self._unseen_removals or (current and current.removals > seen.removals)
        return name in self._known and not evicted

    def _catch_up(self, ledger: Ledger) -> None:
        """Scans when others have changed an eighth of the folder, so a change costs O(1)."""
        self._unseen_writes += abs(ledger.totals.writes - self.totals.writes)
        self._unseen_removals += abs(ledger.totals.removals - self.totals.removals)
        unseen = self._unseen_writes + self._unseen_removals
        if not ledger.intact or unseen > len(self._known) // 8:
            self._scan(ledger)

    def _scan(self, ledger: Ledger) -> None:
        moment, known, victims = now(), {}, Victims()
        for name, status in self.folder.scan():
            known[name] = block_file.charge(status.st_size)
            victims.add(name, Recency.of(status, moment))
        # Those that a load has missed were counted then.
        lost = ledger.totals.blocks - len(known) - len(self._damaged - known.keys())
        if lost > 0:
            self.fault("find blocks that it stored", FileNotFoundError("they were deleted"), lost)
        self._known, self._victims = known, victims
        self._damaged &= known.keys()
        self._unseen_writes = self._unseen_removals = 0
        ledger.totals.charged, ledger.totals.blocks = sum(known.values()), len(known)

    def _store(self, ledger: Ledger) -> None:
        self.totals = replace(ledger.totals)
        ledger.store()
