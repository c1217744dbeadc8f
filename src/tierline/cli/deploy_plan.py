"""Reads the file that `plan-capacity` writes, for `deploy stack --plan`."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tierline.config.deploy import DeployConfig
from tierline.config.fields import describe
from tierline.config.resolve import from_file, resolve
from tierline.errors import InputError


def read_plan(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of `stack`'s flags, and one replica's settings."""
    settings = resolve(assignments := from_file(path)).given()
    if not (block := settings.pop("deploy", None)):
        raise InputError(f"{path} has no deploy block; `tierline bench plan-capacity` writes one")
    try:
        flags = DeployConfig.model_validate(block).model_dump(
            exclude={"version"}, exclude_none=True
        )
    except ValidationError as failure:
        raise InputError(f"{path}: deploy: {describe(failure)}") from None
    flags |= {name: str(flags[name]) for name in flags.keys() & {"memory", "cache_size"}}
    named = {assignment.name for assignment in assignments}  # not what the environment gives
    return flags, {name: value for name, value in settings.items() if name in named}
