"""The part of a plan's file that describes the whole service, and not one replica."""

from typing import Literal

from pydantic import Field

from tierline.config.fields import Block
from tierline.config.sizes import Size

VERSION = 1
ROUTER_POLICIES = "cache_aware", "round_robin", "power_of_two", "consistent_hash"


class DeployConfig(Block):
    """But for the version, each is a flag of `deploy stack`."""

    version: Literal[1]
    replicas: int = Field(gt=0, le=100_000)
    policy: str = Field(pattern=f"^({'|'.join(ROUTER_POLICIES)})$")
    ranks_per_node: int = Field(gt=0, le=1024)
    cpus_per_rank: int = Field(gt=0, le=1024)
    gpus: bool
    memory: Size
    cache_size: Size | None = None
