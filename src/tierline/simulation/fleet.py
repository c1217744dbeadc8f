"""Replicas behind a router, in simulated time."""

from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

from tierline.core.groups import FullAttention
from tierline.core.request import Request
from tierline.simulation.replica import Engine, Replica
from tierline.simulation.routing import router_for
from tierline.simulation.stores import Store


@dataclass(frozen=True)
class Layout:
    engine: Engine
    replicas: int = 1
    policy: str = "round_robin"
    disk_blocks: int = 0  # of each replica
    remote_blocks: int = 0
    shares_disk: bool = False  # as replicas on one host do
    seed: int = 0  # for the router's ties

    def coarser(self, factor: int, longest: int) -> "Layout":
        """With so many blocks as one, where the model allows it. `longest` must still fit."""
        engine, groups, costs = self.engine, self.engine.groups, self.engine.costs
        if groups.recurrent or not all(isinstance(g, FullAttention) for g in groups.tables):
            return self
        groups = replace(groups, block_tokens=groups.block_tokens * factor)
        names = "host_block", "disk_block", "remote_block", "store_write", "fresh_block"
        engine = replace(
            engine,
            groups=groups,
            costs=replace(costs, **{name: getattr(costs, name) * factor for name in names}),
            primary_blocks=max(engine.primary_blocks // factor, groups.blocks_to_run(longest)),
            host_blocks=engine.host_blocks // factor,
        )
        stores = self.disk_blocks // factor, self.remote_blocks // factor
        return replace(self, engine=engine, disk_blocks=stores[0], remote_blocks=stores[1])


class Answer(NamedTuple):
    number: int
    tokens: "array[int]"  # the prompt, and then the output
    cached_tokens: int
    first_token: int  # when it came


class Fleet:
    """Whenever the time reaches `due` or a request is to be sent: finish, send, and then start."""

    def __init__(self, layout: Layout) -> None:
        engine, count = layout.engine, layout.replicas
        remote = Store(layout.remote_blocks) if layout.remote_blocks else None
        disks = [Store(layout.disk_blocks) if layout.disk_blocks else None for _ in range(count)]
        if layout.shares_disk:
            disks = disks[:1] * count
        self.replicas = [Replica(engine, disk, remote) for disk in disks]
        self._route = router_for(layout.policy, count, engine.groups.block_tokens, layout.seed)
        self._root = b"" if engine.settings.kv_cache_config.enable_block_reuse else None
        self._loads = [0] * count
        self._first_tokens: dict[int, int] = {}

    @property
    def due(self) -> int:
        return min([replica.due for replica in self.replicas])

    def finish_steps(self, now: int) -> list[Answer]:
        answers = []
        for index, replica in enumerate(self.replicas):
            for request in replica.finish_step(now) if replica.due <= now else ():
                self._first_tokens.setdefault(request.id, now)
                if request.finished:
                    self._loads[index] -= 1
                    first, cached = self._first_tokens.pop(request.id), request.cached_tokens or 0
                    answers.append(Answer(request.id, request.tokens, cached, first))
        return answers

    def send(self, number: int, prompt: "array[int]", outputs: int, now: int) -> None:
        """The prompt's array is taken over."""
        self._loads[index := self._route(prompt, self._loads)] += 1
        request = Request(number, prompt, len(prompt) + outputs, root=self._root)
        self.replicas[index].add(request, now)

    def start_steps(self, now: int) -> None:
        for replica in self.replicas:
            if replica.due <= now:
                replica.start_step(now)
