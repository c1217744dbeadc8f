"""What the names of GGUF files say: which model each holds, and which part of it."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tierline.errors import InputError, shown

DEFAULT_LABEL = "Q4_K_M"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Towers for images, draft layers and calibration data lie beside the models.
_NO_MODEL = re.compile(r"mmproj|^mtp-|^(?!.*q\d_).*imatrix", re.IGNORECASE)


def parts_of(filename: str) -> list[str]:
    """All parts of the set that this file belongs to, in order."""
    if (match := _PART.fullmatch(filename)) is None:
        return [filename]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, max(1, int(count)) + 1)]


def models_among(filenames: Iterable[str]) -> list[str]:
    """The first part of each."""
    names = (name for name in filenames if name.lower().endswith(".gguf"))
    return sorted({parts_of(n)[0] for n in names if not _NO_MODEL.search(PurePosixPath(n).name)})


def choose(source: str, models: list[str], label: str | None) -> str:
    """Without a label, it takes the default one if it can, and otherwise the first model."""
    pattern = re.compile(rf"(^|[-_./]){re.escape(label or DEFAULT_LABEL)}[-./]", re.IGNORECASE)
    if matches := [name for name in models if pattern.search(name)]:
        return min(matches, key=lambda name: len(_PART.sub(r"\1\4", PurePosixPath(name).name)))
    if models and label is None:
        return models[0]
    found = f"it has {shown(', '.join(models), 600)}" if models else "it has none at all"
    raise InputError(f"{source} has no GGUF file with the label {shown(label)}; {found}")
