"""The rows of a trace: lengths, and perhaps times and the ids of blocks, but no text."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tierline.bench.table_rows import Header, TableRow
from tierline.bench.traces.numbers import token_count, whole
from tierline.bench.traces.times import Time
from tierline.errors import InputError, shown


class _Format(NamedTuple):
    name: str
    inputs: str
    outputs: str
    time_unit: float | None


_FORMATS = (
    _Format("mooncake", "input_length", "output_length", 1e-3),
    _Format("azure", "ContextTokens", "GeneratedTokens", None),
    _Format("burstgpt", "Request tokens", "Response tokens", 1),
)
_UNITS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "milliseconds": 1e-3, "us": 1e-6, "ns": 1e-9}
_TIME = re.compile(f"(?:timestamp|time|datetime|arrivaltime)(|utc|{'|'.join(_UNITS)})")


class TraceRow(NamedTuple):
    input_length: int
    output_length: int
    ids: list[int | str]
    time: Time | None


@lru_cache(maxsize=256)
def _bare(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def trace_format(names: Iterable[str]) -> _Format | None:
    bare = set(map(_bare, names))
    return next((own for own in _FORMATS if _bare(own.inputs) in bare), None)


TRACE_HEADER = Header(
    lambda names: trace_format(names) is not None,
    "the columns of Mooncake (input_length), Azure (ContextTokens) or BurstGPT (Request tokens)",
)


def _id(value: Any) -> int | str:
    if isinstance(value, str) and value.isascii() and value:
        return int(value) if re.fullmatch("-?[0-9]{1,100}", value) else value
    # Larger ones have lost digits, and two ids could have become one.
    if type(value) is int or (type(whole(value)) is int and abs(value) <= 1 << 53):
        return int(value)
    raise InputError(f"hash_ids holds {shown(value)}; give whole numbers")


def _ids(value: Any) -> list[int | str]:
    if isinstance(value, str):
        value = re.findall(r"""[^][\s,;|'"]+""", value)
    if not isinstance(value, list):
        raise InputError(f"hash_ids is {shown(value)}; give a list of whole numbers")
    return value if set(map(type, value)) <= {int} else list(map(_id, value))


def trace_row(row: Mapping[str, Any], kind: _Format, place: str) -> TraceRow:
    cells = {_bare(name): value for name, value in row.items() if value not in (None, "")}
    comma = isinstance(row, TableRow) and row.decimal_comma
    lengths = []
    for name in (kind.inputs, kind.outputs):
        if _bare(name) not in cells:
            raise InputError(f"{name} is missing")
        lengths.append(token_count(cells[_bare(name)], name, comma))
    time = None
    if found := next(filter(None, map(_TIME.fullmatch, cells)), None):
        unit = _UNITS.get(found[1])
        time = Time(cells[found[0]], comma, unit or kind.time_unit, place, unit is not None)
    return TraceRow(lengths[0], lengths[1], _ids(cells.get("hashids", [])), time)
