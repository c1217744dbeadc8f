"""Movements of blocks between tiers. They are carried out in order, before the next Plan."""

from typing import NamedTuple, TypeAlias

from tierline.core.retention import Standing


class Swap(NamedTuple):
    """A block of the first tier changes hands. The two host slots may be the same one."""

    block: int
    save_to: int | None  # the slot for what the block holds now
    restore_from: int | None  # the slot with what it is to hold


class Save(NamedTuple):
    """Puts a block in each store, or renews it there. It stays as it is until its next Swap."""

    key: bytes
    block: int
    standing: Standing
    stamp: int  # microseconds; the lowest goes first within a priority


class Load(NamedTuple):
    """Fills blocks that one request holds, from stores. `Scheduler.finish_load` must follow."""

    request_id: int
    keys: tuple[bytes, ...]
    blocks: tuple[int, ...]
    remote: tuple[int, ...] = ()  # the places of those that the remote tier has, and not the disk
    seconds: float = 0  # after which those are given up; the owner sets it


class LookUp(NamedTuple):
    """Asks which of these the remote tier has. `Scheduler.finish_look_up` must follow."""

    request_id: int
    keys: tuple[bytes, ...]


Transfer: TypeAlias = Swap | Save | Load
