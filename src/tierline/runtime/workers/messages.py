"""What a driver and its ranks say to each other, as typed MessagePack. Nothing is ever pickled."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from tierline.backends.interface import ADJUSTMENT, Cost, Draw, Needs, Outcome
from tierline.cluster.placement import Placement
from tierline.core.plan import Plan
from tierline.core.transfers import Load, Save, Swap, Transfer
from tierline.machine import Memory, Processors
from tierline.model.parallel.layout import Layout
from tierline.storage.store import StoreCounters


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Open(_Message):
    """Find the checkpoint, and answer with a Survey."""

    settings: dict[str, Any]
    origins: dict[str, str]
    layout: Layout


class Survey(_Message):
    """What a rank needs and what its host has."""

    host: str
    node: int  # the same for ranks that share memory
    processors: Processors
    memory: Memory
    gpus: int
    needs: Needs
    model_digest: bytes  # of the architecture and the tensors' names, shapes and types
    files_digest: bytes  # equal only for the very same files


class Compare(_Message):
    """Hash one of several parts of the checkpoint, and answer with Digests."""

    parts: list[tuple[int, int]]  # for each rank, its part and how many there are


class Digests(_Message):
    by_tensor: dict[str, bytes]


class Prepare(_Message):
    """Load the weights, and answer with Prepared."""

    placements: list[Placement]


class Prepared(_Message):
    identity: bytes  # of this rank's part of a block; empty if no tier needs it


class WarmUp(_Message):
    """Answer with Warmed. This follows Prepare apart, since no rank may be missing from it."""


class Warmed(_Message):
    free_gpu_bytes: int


class Begin(_Message):
    """Start the tiers under the whole model's identity, and answer with Done."""

    identity: bytes
    blocks: int
    host_blocks: int


class Step(_Message):
    """The ranks of the last stage answer with Drawn."""

    plan: Plan
    draws: list[Draw]
    return_logits: bool


class Drawn(_Message):
    outcomes: list[tuple[int, Outcome]]  # each after its draw's index
    logits: bytes


class Move(_Message):
    """Every rank answers each Load with Arrived."""

    transfers: list[tuple[Swap | None, Save | None, Load | None]]

    @classmethod
    def of(cls, transfers: Sequence[Transfer]) -> "Move":
        return cls(
            [
                (
                    t if isinstance(t, Swap) else None,
                    t if isinstance(t, Save) else None,
                    t if isinstance(t, Load) else None,
                )
                for t in transfers
            ]
        )

    def unpacked(self) -> list[Transfer]:
        return [transfer for choice in self.transfers for transfer in choice if transfer]


class Arrived(_Message):
    request_id: int
    blocks: int


class Profile(_Message):
    """Answer with the Costs since the last Profile."""


class Costs(_Message):
    costs: list[Cost]


class Close(_Message):
    """Flush the stores, and answer with Done."""

    hurry: bool


class Status(_Message):
    """Comes before each Done, and now and then while it changes."""

    peak_bytes: int = 0
    device_peak_bytes: int = 0
    disk: StoreCounters = msgspec.field(default_factory=StoreCounters)
    folder_blocks: int = 0  # of every rank and model
    blocks_at_start: int = 0
    others_at_start: int = 0
    remote: StoreCounters = msgspec.field(default_factory=StoreCounters)


class Done(_Message):
    pass


class Notice(_Message):
    level: int
    text: str


class Refusal(_Message):
    """In place of an answer, before any Step."""

    reason: str


Command: TypeAlias = Open | Compare | Prepare | WarmUp | Begin | Step | Move | Profile | Close
Reply: TypeAlias = (
    Survey | Digests | Prepared | Warmed | Drawn | Arrived | Costs | Status | Done
) | (Notice | Refusal)


def _adjustments(kind: type, raw: bytes) -> Any:
    return np.frombuffer(raw, ADJUSTMENT)


encode = msgspec.msgpack.Encoder(enc_hook=lambda adjustments: adjustments.tobytes()).encode
decode_command = msgspec.msgpack.Decoder(Command, dec_hook=_adjustments).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
