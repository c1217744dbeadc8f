"""Finds what a model's name stands for: a checkpoint's folder, or GGUF files."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tierline.errors import InputError, shown
from tierline.model.spec import ModelSpec
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.gguf.files import GgufFiles
from tierline.weights.gguf.header import MAGIC
from tierline.weights.gguf.naming import choose, models_among, parts_of
from tierline.weights.repository import Repository
from tierline.weights.safetensors.opening import open_safetensors
from tierline.weights.tensor import opened

logger = logging.getLogger(__name__)


class ModelFiles(Protocol):
    """A Repository, or something that answers as one with the same model in it would."""

    name: str
    revision: str | None
    is_local: bool
    location: str  # names the same files from any working folder

    def find(self, filename: str) -> Path | None: ...

    def read_json(self, filename: str) -> dict[str, Any]: ...

    def read_config(self) -> tuple[dict[str, Any], str]:
        """With what messages should call it."""

    def read_outline(self) -> tuple[dict[str, Any], str]:
        """As read_config, but it need have only the sizes and tokens that a client uses."""

    def has_tokenizer(self) -> bool: ...

    def read_tokenizer(self) -> tuple[str, str]:
        """The text of tokenizer.json, with what messages should call it."""


def open_model_files(
    name: str,
    revision: str | None = None,
    cache: str | None = None,
    expected: Sequence[str] = ("config.json",),
) -> ModelFiles:
    """A folder or a repository without any of the `expected` files is searched for GGUF files."""
    place, filename, label = _split(name, revision)
    repository = Repository(place, revision, cache)
    if filename is None:
        if label is None and _has_any(repository, expected):
            return repository
        if not (models := models_among(repository.list_files())) and label is None:
            return repository
        filename = choose(place, models, label)
        logger.info("Using %s of %s", filename, place)
    return GgufFiles(name, repository, filename)


def open_checkpoint(files: ModelFiles, config: Mapping[str, Any], spec: ModelSpec) -> Checkpoint:
    if isinstance(files, GgufFiles):
        return files.open_checkpoint(spec)
    assert isinstance(files, Repository)
    return open_safetensors(files, config, spec)


def local_model_files(name: str) -> tuple[Path | None, list[Path]]:
    """Any config.json, and the files that may hold weights. It never asks the hub."""
    place, filename, label = _split(name)
    if (folder := Repository(place).folder) is None:
        return None, []
    config = folder / "config.json"
    if filename:
        return None, [path for part in parts_of(filename) if (path := folder / part).exists()]
    if config.exists() and label is None:
        return config, list(folder.glob("*.safetensors"))
    return None, [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]


def _split(name: str, revision: str | None = None) -> tuple[str, str | None, str | None]:
    """Into a folder or a repository, and either a file in that or the label of one."""
    # Unlike pathlib, these raise nothing for a name that cannot be a path.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return name, None, None
    is_gguf = name.lower().endswith(".gguf")
    if os.path.isfile(path):  # noqa: PTH113
        with opened(Path(path)) as file:
            if not is_gguf and file.read(len(MAGIC)) != MAGIC:
                raise InputError(
                    f"{name} is a file; give the folder that holds config.json and the safetensors"
                    " weights, or a GGUF file"
                )
        return str(Path(path).parent), Path(path).name, None
    if is_gguf:
        words = name.split("/", 2)
        is_path = name[0] in "/.~" or (not revision and os.path.isdir(words[0]))  # noqa: PTH112
        if len(words) < 3 or is_path:
            raise InputError(f"there is no file {shown(name, 300)}; check the model's path")
        return "/".join(words[:2]), words[2], None
    place, colon, label = name.rpartition(":")
    return (place, None, label) if colon and label and "/" not in label else (name, None, None)


def _has_any(repository: Repository, filenames: Sequence[str]) -> bool:
    try:
        return any(map(repository.find, filenames))
    except InputError:  # the hub is out of reach
        if models_among(repository.downloaded_files()):
            return False
        raise
