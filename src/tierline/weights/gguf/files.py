"""A GGUF file, or a split set of them, in the place of a checkpoint's folder."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from tierline.errors import InputError, shown
from tierline.model.spec import ModelSpec
from tierline.weights.checkpoint import Checkpoint
from tierline.weights.gguf.architectures import ARCHITECTURES, config_of
from tierline.weights.gguf.description import ROPE_TENSORS, Description, stated
from tierline.weights.gguf.header import read_header
from tierline.weights.gguf.keys import Keys
from tierline.weights.gguf.names import renamed
from tierline.weights.gguf.naming import parts_of
from tierline.weights.gguf.rewrites import restore
from tierline.weights.gguf.tensors import tensors_of
from tierline.weights.gguf.vocabulary import Vocabulary
from tierline.weights.repository import Repository
from tierline.weights.tensor import Tensor


class GgufFiles:
    """Implements ModelFiles. The parts after the first are fetched only if they are needed."""

    def __init__(self, name: str, repository: Repository, filename: str) -> None:
        self.name, self._repository, self._parts = name, repository, parts_of(filename)
        self._first = read_header(repository.require(self._parts[0]))
        self._keys = Keys(self._first.path, self._first.keys)
        self._check_part(0, self._keys)
        self._architecture = self._keys.require("general.architecture", str)
        self._vocabulary = Vocabulary(self._keys)
        self.revision, self.is_local = repository.revision, repository.is_local
        self.location = f"{repository.location}/{self._parts[0]}"

    def find(self, filename: str) -> Path | None:
        return None

    def read_json(self, filename: str) -> dict[str, Any]:
        if filename == "config.json":
            return self.read_outline()[0]
        if filename == "generation_config.json":
            return stated(self._vocabulary.generation_config())
        return self._vocabulary.tokenizer_config() if filename == "tokenizer_config.json" else {}

    def read_outline(self) -> tuple[dict[str, Any], str]:
        keys = self._keys.under(self._architecture)
        outline = {
            "model_type": f"{self._architecture} of GGUF",
            "vocab_size": len(self._vocabulary) or keys.find("vocab_size", int),
            "max_position_embeddings": keys.find("context_length", int),
            "eos_token_id": self._vocabulary.generation_config()["eos_token_id"],
        }
        return outline, str(self._first.path)

    def read_config(self) -> tuple[dict[str, Any], str]:
        outline, source = self.read_outline()
        if self._architecture not in ARCHITECTURES:
            return outline, source
        config = config_of(self._architecture, self._description)
        if not all(isinstance(tensor.dtype, str) for tensor in self._tensors.values()):
            config["quantization_config"] = {"quant_method": "gguf"}
        return config | {"eos_token_id": outline["eos_token_id"]}, source

    def has_tokenizer(self) -> bool:
        return len(self._vocabulary) > 0

    def read_tokenizer(self) -> tuple[str, str]:
        source = f"the vocabulary in {self._first.path}"
        return msgspec.json.encode(self._vocabulary.tokenizer()).decode(), source

    def open_checkpoint(self, spec: ModelSpec) -> Checkpoint:
        if key := next((key for key in self._first.keys if ".hadamard." in key), None):
            raise InputError(
                f"{self._first.path}: {shown(key)} says that inputs are rotated, which is not"
                " supported"
            )
        tensors = {name: t for name, t in self._tensors.items() if name not in ROPE_TENSORS}
        spec = renamed(spec, tensors, self._description.draft_layers)
        restore(tensors, self._architecture, spec)
        return Checkpoint(self.name, spec, tensors, "gguf", "header", refuses_unused=True)

    @cached_property
    def _description(self) -> Description:
        return Description(self._keys.under(self._architecture), self._tensors)

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        tensors = tensors_of(self._first)
        for number, filename in enumerate(self._parts[1:], 1):
            header = read_header(self._repository.require(filename))
            self._check_part(number, Keys(header.path, header.keys))
            if name := next((name for name in header.entries if name in tensors), None):
                raise InputError(f"{shown(name)} is in both {tensors[name].path} and {header.path}")
            tensors |= tensors_of(header)
        if (count := self._keys.find("split.tensors.count", int)) not in (None, len(tensors)):
            raise InputError(
                f"{self._first.path} says that its set has {count} tensors, but it has"
                f" {len(tensors)}; check that the parts belong together"
            )
        return tensors

    def _check_part(self, number: int, keys: Keys) -> None:
        place, count = keys.find("split.no", int) or 0, keys.find("split.count", int) or 1
        if (place, count) != (number, len(self._parts)):
            raise InputError(
                f"{keys.path} is part {place + 1} of {count}, but its name makes it part"
                f" {number + 1} of {len(self._parts)}; keep all parts together, named like"
                f" NAME-00001-of-{count:05}.gguf"
            )
