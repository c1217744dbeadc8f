"""Blocks in Valkey or Redis, which replicas share.

docs/disk-format.md describes the keys and values. Those of a released version must stay readable.
"""

import hmac
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from blake3 import blake3

from tierline.storage.block_file import HEADER_BYTES, DamagedBlock, Image, header_of
from tierline.storage.memory import Bytes
from tierline.storage.remote.connection import Connection
from tierline.storage.store import BlockStore, Entry

VERSION = 1
_LIFE_SECONDS = 7 * 86_400  # without one, a store that evicts only what expires would fill up
_REMEMBERED_NAMES = 1 << 16


def _derived(secret: str | None, purpose: str) -> bytes | None:
    if secret is None:
        return None
    context = f"tierline remote tier {VERSION} {purpose}"
    return blake3(secret.encode(errors="surrogateescape"), derive_key_context=context).digest()


class _Recent:
    """A set that forgets its oldest members."""

    def __init__(self) -> None:
        self._names = OrderedDict[str, None]()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def set(self, name: str, is_member: bool) -> None:
        self._names.pop(name, None)
        if is_member:
            self._names[name] = None
            if len(self._names) > _REMEMBERED_NAMES:
                self._names.popitem(last=False)


class RemoteStore(BlockStore):
    """The store evicts by its own policy. Asking for a value's length counts as a use there."""

    label, batch_bytes = "remote", 2 << 20

    def __init__(self, url: str, password: str | None, secret: str | None) -> None:
        super().__init__()
        self._naming, self._signing = _derived(secret, "names"), _derived(secret, "blocks")
        self._stored, self._damaged = _Recent(), _Recent()
        self.connection = Connection(url, password, self.fault)

    def believes_stored(self, name: str) -> bool:
        return name in self._stored

    def look_up(self, names: Sequence[str]) -> list[bool]:
        lengths = self.connection.run([("STRLEN", self._key(name)) for name in names])
        self._note_refusals("look for a block", lengths)
        pairs = zip(names, lengths, strict=True)
        return [
            type(size) is int and size > 0 and name not in self._damaged for name, size in pairs
        ]

    def load_all(self, names: Sequence[str], buffer: Bytes) -> Iterator[Bytes | None]:
        last = HEADER_BYTES + buffer.size  # one more than a block has, and no more than that
        values = self.connection.run([("GETRANGE", self._key(name), 0, last) for name in names])
        self._note_refusals("read a block", values)
        for name, value in zip(names, values, strict=True):
            is_there = value and isinstance(value, bytes)
            yield self._checked(name, value, buffer.size) if is_there else None

    def renew_all(self, entries: Sequence[Entry]) -> list[bool]:
        found = self.look_up([entry.name for entry in entries])
        for entry, is_stored in zip(entries, found, strict=True):
            self._stored.set(entry.name, is_stored)
        stored = compress(entries, found)
        self.connection.run([("EXPIRE", self._key(name), _LIFE_SECONDS) for name, _ in stored])
        return found

    def save_all(self, entries: Sequence[Entry], images: Sequence[Image]) -> None:
        if not self.connection.is_up:
            self.count(dropped_writes=len(entries))
            return
        commands = []
        for (name, _), image in zip(entries, images, strict=True):
            image.seal(self._hidden(name), self._signing)
            commands.append(("SET", self._key(name), image.content.data, "EX", _LIFE_SECONDS))
        answers = self.connection.run(commands)
        self._note_refusals("write a block", answers)
        for (name, _), image, answer in zip(entries, images, answers, strict=True):
            if answer is True:
                self._stored.set(name, True)
                self._damaged.set(name, False)
                self.count(written_bytes=image.payload.size)
            else:
                self.count(dropped_writes=1)

    def close(self) -> None:
        self.connection.close()

    def _hidden(self, name: str) -> str:
        """Without the secret, nobody can tell whether a prompt that they guess is stored."""
        if self._naming is None:
            return name
        return f"{name[:16]}-{blake3(name.encode(), key=self._naming).hexdigest()}.kv"

    def _key(self, name: str) -> str:
        return f"tierline:{VERSION}:{self._hidden(name).removesuffix('.kv')}"

    def _checked(self, name: str, value: bytes, size: int) -> Bytes | None:
        payload = np.frombuffer(value, np.uint8)[HEADER_BYTES:]
        expected = header_of(self._hidden(name), payload, self._signing)
        if payload.size == size and hmac.compare_digest(value[:HEADER_BYTES], expected):
            self.count(read_bytes=size)
            return payload
        self._damaged.set(name, True)
        self.fault("read a block", DamagedBlock("it is damaged or forged"))
        return None

    def _note_refusals(self, action: str, answers: Sequence[object]) -> None:
        if refusals := [answer for answer in answers if isinstance(answer, Exception)]:
            # Only its kind, since the client quotes the command, and each would be new.
            self.fault(action, Exception(type(refusals[0]).__name__), len(refusals))
