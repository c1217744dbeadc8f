"""The setups that a plan chooses among, and what each costs."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tierline.bench.planning.capacity.calibration import Calibration
from tierline.bench.planning.tiers import Sizing, TierBlocks, ladder
from tierline.config.resolve import Configuration
from tierline.config.sizes import GIB, format_size
from tierline.config.step_time import SERVER_STEP_TIME
from tierline.errors import InputError, shown
from tierline.simulation.fleet import Layout
from tierline.simulation.routing import POLICIES

TIERS = "remote", "disk", "host", "primary"
# The first of each is the server's default.
CHOICES: dict[str, tuple[Any, ...]] = {
    "policy": POLICIES,
    "max_step_time": (SERVER_STEP_TIME, "2x", "12x", "30x"),
    "max_batch_size": (256, 64, 16, 4),
    "max_num_tokens": (2048, 256),
}
_STEP_LIMITS = tuple(CHOICES)[1:]


class Setup(NamedTuple):
    """Sizes are in blocks. All but the remote tier's are for each replica."""

    replicas: int
    policy: str
    max_step_time: str
    max_batch_size: int
    max_num_tokens: int
    primary: int
    host: int
    disk: int
    remote: int

    @property
    def tiers(self) -> TierBlocks:
        return TierBlocks(self.primary, self.host, self.disk)

    @property
    def step_limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STEP_LIMITS}


class Prices(NamedTuple):
    """For an hour: of a replica, and of a GiB of cache in memory, on disk and in Valkey."""

    replica: float
    memory: float = 0
    disk: float = 0
    remote: float = 0


def parse_prices(text: str) -> Prices:
    prices: dict[str, float] = {}
    for part in filter(None, re.split("[, ]+", re.sub(" *= *", "=", text.lower()))):
        match = re.fullmatch(rf"({'|'.join(Prices._fields)})=\$?([0-9]*\.?[0-9]+(e-[0-9])?)", part)
        if not match or match[1] in prices or float(match[2]) > 1e12:
            raise ValueError(f"{shown(part)} is not as in replica=0.5,memory=0.004,disk=0.0001")
        prices[match[1]] = float(match[2])
    if not prices.get("replica"):
        raise ValueError("give a replica's price too, as in replica=0.5")
    return Prices(**{"remote": prices.get("memory", 0), **prices})


@dataclass(frozen=True)
class Bounds:
    """Each is a flag of the same name. Sizes are in bytes."""

    replicas: int | None
    max_replicas: int
    policy: str | None
    max_memory: int | None
    max_disk_size: int
    remote_cache_size: int | None
    max_remote_size: int
    network_speed: float  # in gigabits a second
    prices: Prices | None


class Space:
    """What was given has a single choice."""

    def __init__(
        self,
        config: Configuration,
        sizing: Sizing,
        calibration: Calibration,
        bounds: Bounds,
        useful: int,
        context: int,
    ) -> None:
        """No tier could fill more than `useful` blocks. A server should take `context` tokens."""
        self._sizing, self._machine, self.prices = sizing, calibration.machine, bounds.prices
        footprint, tables = sizing.footprint, len(sizing.groups.tables)
        self._tables, self._remote_bytes = tables, footprint.remote_block_bytes * tables
        sending = footprint.block_bytes * 8 / (bounds.network_speed * 1e9)
        self._costs = replace(
            calibration.costs, remote_block=calibration.costs.disk_block + sending
        )
        whole_context = sizing.blocks_to_run(context)
        self.useful = max(useful, whole_context)
        self.replicas = range(bounds.replicas or 1, (bounds.replicas or bounds.max_replicas) + 1)
        self.choices, given = dict(CHOICES), config.given() | {"policy": bounds.policy or "auto"}
        if not config.settings.enable_chunked_prefill:
            self.choices |= {
                name: CHOICES[name][:1] for name in ("max_step_time", "max_num_tokens")
            }
        self.choices |= {
            name: (given[name],) for name in CHOICES if given.get(name, "auto") != "auto"
        }
        self.sizes = self._sizes_in_memory(bounds, whole_context)
        disk, reuses = sizing.current.disk, config.settings.kv_cache_config.enable_block_reuse
        most_disk = footprint.disk_blocks(bounds.max_disk_size * reuses) // tables
        self.sizes["disk"] = [disk] if disk else self._optional(most_disk)
        if (remote := bounds.remote_cache_size) is not None:
            if 0 < remote < self._remote_bytes:
                raise InputError("--remote_cache_size is less than one block; give 0 for none")
            self.sizes["remote"] = [remote // self._remote_bytes]
        else:
            self.sizes["remote"] = self._optional(
                bounds.max_remote_size * reuses // self._remote_bytes
            )

    def _optional(self, most: int) -> list[int]:
        most = min(most, self.useful)
        return [0, *ladder(self._sizing.least, most)] if most >= self._sizing.least else [0]

    def _sizes_in_memory(self, bounds: Bounds, whole_context: int) -> dict[str, list[int]]:
        """A CPU needs no host tier, since that is the same memory as its first tier."""
        sizing, machine, current = self._sizing, self._machine, self._sizing.current
        memory = bounds.max_memory or machine.memory_bytes
        each = sizing.footprint.ranks * sizing.block_bytes
        room = (memory - machine.base_bytes) // each
        if machine.gpu:
            most = machine.gpu_cache_bytes // sizing.block_bytes
            primary = [min(most, current.primary) if sizing.is_primary_given else most]
            host = [current.host] if current.host else self._optional(room)
        else:
            most = max(sizing.least, min(room - current.host, self.useful))
            least = min(whole_context, most)
            primary = [current.primary] if sizing.is_primary_given else ladder(least, most)
            host = [current.host]
        if primary[0] < sizing.least:
            needed, has = (format_size(n * sizing.block_bytes) for n in (sizing.least, primary[0]))
            raise InputError(
                f"the longest request needs a first tier of {needed}, but it has {has}; raise its"
                " size, or lower --max_seq_len"
            )
        if (blocks := host[0] + (0 if machine.gpu else primary[0])) > room:
            base, cache = format_size(machine.base_bytes), format_size(blocks * each)
            raise InputError(
                f"a replica takes {base} and a cache of at least {cache}, but has"
                f" {format_size(memory)} of memory; raise --max_memory, or make the cache smaller"
            )
        return {"primary": primary, "host": host}

    def setup(self, size: int) -> Setup:
        """The fewest replicas, the defaults, and each tier's least (0) or greatest (-1) size."""
        values = {name: choices[0] for name, choices in self.choices.items()}
        values |= {tier: self.sizes[tier][size] for tier in TIERS}
        return Setup(self.replicas[0], **values)

    def layout_of(self, setup: Setup) -> Layout:
        layout = self._sizing.layout_for(setup.tiers, self._costs, **setup.step_limits)
        remote = setup.remote * self._tables
        return replace(layout, replicas=setup.replicas, policy=setup.policy, remote_blocks=remote)

    def bytes_of(self, setup: Setup) -> dict[str, int]:
        """The first two are for each rank. `memory` is all that a replica takes of its host's."""
        sizing, machine = self._sizing, self._machine
        primary, host = (blocks * sizing.block_bytes for blocks in (setup.primary, setup.host))
        cache = sizing.footprint.ranks * (host + (0 if machine.gpu else primary))
        return {
            "primary_bytes": primary,
            "host_bytes": host,
            "disk_bytes": sizing.disk_bytes(setup.disk),
            "remote_bytes": setup.remote * self._remote_bytes,
            "memory_bytes": machine.base_bytes + cache,
        }

    def price_of(self, setup: Setup) -> float:
        """For an hour. Without prices, the count of replicas."""
        prices, sizes = self.prices or Prices(1), self.bytes_of(setup)
        cache = prices.memory * (sizes["memory_bytes"] - self._machine.base_bytes)
        each = prices.replica + (cache + prices.disk * sizes["disk_bytes"]) / GIB
        return setup.replicas * each + prices.remote * sizes["remote_bytes"] / GIB
