"""Byte counts as people write and read them."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

GIB = 1 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(value: str) -> int:
    if not (match := _SIZE.fullmatch(value.strip().replace("_", ""))):
        raise ValueError("give a number of bytes, or a size such as 512MB or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


Size = Annotated[
    int,
    Field(ge=0, lt=1 << 63),
    BeforeValidator(lambda value: parse_size(value) if isinstance(value, str) else value),
    WithJsonSchema({"type": ["integer", "string"], "minimum": 0, "examples": ["1GiB", "512MB"]}),
]


def format_size(size: int) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} B"
