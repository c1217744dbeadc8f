"""How a benchmark samples."""

from pathlib import Path
from typing import Any

from tierline.config.sampling import SamplingParams
from tierline.config.yaml_input import read_yaml_mapping
from tierline.errors import InputError

_NOT_APPLIED = {
    "max_tokens": "each dataset row gives its own output_tokens",
    "pad_id": "nothing is padded",
    "add_special_tokens": "a dataset's prompts always get the tokenizer's special tokens",
}


def read_sampling(
    path: Path | None, eos_id: int, seed: int | None, greedy: bool
) -> tuple[SamplingParams, dict[str, str]]:
    """The parameters, and the file's keys that are not applied. The file beats `eos_id`."""
    document = read_yaml_mapping(path) if path else None
    given: dict[str, Any] = {}
    for key, value in document.value.items() if document else ():
        if value is not None:
            given[str(key)] = value
    not_applied = {}
    for key in sorted(given.keys() & _NOT_APPLIED):
        not_applied[f"sampler_options.{key}"] = _NOT_APPLIED[key]
        del given[key]

    values = {"end_id": eos_id, "seed": seed, "max_tokens": None}
    if given.get("ignore_eos") is False and eos_id == -1:
        values["end_id"] = None
    try:
        # Text is made after the clock stops, unless stop strings need it sooner.
        params = SamplingParams(**{**values, "detokenize": "stop" in given, **given})
    except InputError as error:
        if document is None:
            raise
        keys = [key for key in given if str(error).startswith((key, f"unknown setting {key!r}"))]
        raise InputError(f"{document.place(tuple(keys[:1]))}: {error}") from None
    if params.structured_outputs:
        raise InputError(
            f"{path}: a benchmark's outputs have fixed lengths; remove structured_outputs"
        )
    return params.greedy_unless_asked() if greedy else params, not_applied
