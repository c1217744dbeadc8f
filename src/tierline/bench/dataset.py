"""Reads trtllm-bench's dataset format."""

from array import array
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tierline.bench.json_rows import read_rows
from tierline.config.foreign import NO_IMAGES, NO_LORA
from tierline.errors import InputError, shown
from tierline.runtime.model import Model

_REFUSED_KEYS = {
    "lora_request": NO_LORA,
    "media_paths": NO_IMAGES,
    "turns": "multi-turn rows are not supported",
}


@dataclass(frozen=True, slots=True)
class Sample:
    tokens: "array[int]"
    output_tokens: int
    place: str  # where it came from, for messages

    @property
    def length(self) -> int:
        return len(self.tokens) + self.output_tokens


def _whole(value: Any) -> Any:
    """Undoes what data frames and spreadsheets do to whole numbers: 16.0 and "16"."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        return int(value)
    return value


def _sample(row: dict[str, Any], place: str, model: Model) -> Sample:
    for key, reason in _REFUSED_KEYS.items():
        if row.get(key):
            raise InputError(f"{reason}; remove {key}")
    if "output_tokens" not in row:
        raise InputError("output_tokens is missing; give the number of tokens to generate")
    output_tokens = _whole(row["output_tokens"])
    if type(output_tokens) is not int or output_tokens < 1:
        raise InputError(f"output_tokens is {shown(output_tokens)}; give a whole number above 0")

    for key in ("input_ids", "logits"):
        if (ids := row.get(key)) not in (None, []):
            if not isinstance(ids, list):
                raise InputError(f"{key} is {shown(ids)}; give a list of token ids")
            return Sample(model.checked_tokens(map(_whole, ids), key), output_tokens, place)
    if not isinstance(prompt := row.get("prompt"), str):
        raise InputError("there is no prompt; give input_ids as token ids, or prompt as text")
    return Sample(model.prompt_tokens(prompt), output_tokens, place)


def read_dataset(path: Path, model: Model, limit: int | None = None) -> list[Sample]:
    samples = []
    for line, row in islice(read_rows(path), limit):
        try:
            samples.append(_sample(row, f"{path}:{line}", model))
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    if not samples:
        raise InputError(f"{path} has no rows; `prepare-dataset` makes a dataset")
    return samples
