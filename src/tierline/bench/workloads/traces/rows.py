"""The rows of a trace: lengths, and perhaps times and the ids of blocks, but no text."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from tierline.bench.workloads.table_rows import TableRow
from tierline.bench.workloads.traces.numbers import token_count, whole
from tierline.bench.workloads.traces.times import Time
from tierline.errors import InputError, shown

DEFAULT_TRACE_BLOCK = 512


class TraceFormat(NamedTuple):
    name: str
    inputs: str
    outputs: str
    time_unit: float | None  # in seconds; None where the format has dates, or no rule
    block: int = DEFAULT_TRACE_BLOCK  # the tokens that a hash id stands for
    marks: tuple[str, ...] = ()  # columns that tell it from a later format with the same lengths


_FORMATS = (
    TraceFormat("tierline", "input_length", "output_length", 1e-3, 16, ("trace_version",)),
    TraceFormat("bailian", "input_length", "output_length", 1, 16, ("parent_chat_id",)),
    TraceFormat("mooncake", "input_length", "output_length", 1e-3),
    TraceFormat("azure", "ContextTokens", "GeneratedTokens", None),
    TraceFormat("burstgpt", "Request tokens", "Response tokens", 1),
    TraceFormat("vidur", "num_prefill_tokens", "num_decode_tokens", 1),
    TraceFormat("usage", "prompt_tokens", "completion_tokens", None),
    TraceFormat("usage", "input_tokens", "output_tokens", None),
)
_SPELLINGS = {
    3600: "h hr hrs hour hours",
    60: "min mins minute minutes",
    1: "s sec secs second seconds",
    1e-3: "ms msec millis millisecond milliseconds",
    1e-6: "us usec micros microsecond microseconds",
    1e-9: "ns nsec nanos nanosecond nanoseconds",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
# The first of these that a row has is its time. A plain `time` beside another is often a duration.
_TIME_NAMES = "timestamp", "arrivaltime", "arrivedat", "datetime", "time"
_TIME = re.compile(f"({'|'.join(_TIME_NAMES)})(?:in)?(|utc|{'|'.join(_UNITS)})")
_PLURAL = re.compile(r"((?i:time|stamp)s|(TIME|STAMP)S)\b")  # `timestamps` names no unit
_COUNTED_IDS = 1 << 16  # beyond those that a row may have, for the message


class TraceRow(NamedTuple):
    input_length: int
    output_length: int | None
    ids: list[int | str]
    time: Time | None


@lru_cache(maxsize=256)
def bare_name(name: str) -> str:
    """A column's name without its case, spaces and marks. Both signs for micro become `u`."""
    return re.sub("[^a-z]", "", name[:200].casefold().replace("\u03bc", "u"))


@lru_cache(maxsize=8)
def trace_format(names: tuple[str, ...]) -> TraceFormat | None:
    bare = set(map(bare_name, names))
    return next(
        (
            known
            for known in _FORMATS
            if bare.issuperset(map(bare_name, (known.inputs, *known.marks)))
        ),
        None,
    )


@lru_cache(maxsize=8)
def time_column(names: tuple[str, ...]) -> tuple[str, float | None] | None:
    """Its name, and the unit that the name gives."""
    found = [(name, match) for name in names if (match := _TIME.fullmatch(bare_name(name)))]
    if not found:
        return None
    name, match = min(found, key=lambda column: _TIME_NAMES.index(column[1][1]))
    return name, None if match[2] == "s" and _PLURAL.search(name) else _UNITS.get(match[2])


def _id(value: Any) -> int | str:
    if isinstance(value, str) and value.isascii() and value:
        return int(value) if re.fullmatch("-?[0-9]{1,100}", value) else value
    # Larger ones have lost digits, and two ids could have become one.
    if type(value) is int or (type(whole(value)) is int and abs(value) <= 1 << 53):
        return int(value)
    raise InputError(f"hash_ids holds {shown(value)}; give whole numbers")


def _ids(value: Any, length: int, block: int) -> list[int | str]:
    most = -(-length // block)
    if isinstance(value, str):
        found = re.finditer(r"""[^][\s,;|'"]+""", value)
        value = [match[0] for match in islice(found, most + _COUNTED_IDS)]
    if not isinstance(value, list):
        raise InputError(f"hash_ids is {shown(value)}; give a list of whole numbers")
    if len(value) > most:
        count = f"{len(value)}{' or more' * (len(value) == most + _COUNTED_IDS)}"
        raise InputError(
            f"{count} hash_ids are too many for {length} tokens in blocks of {block};"
            " give the trace's own block with --trace_block_size"
        )
    return value if set(map(type, value)) <= {int} else list(map(_id, value))


@lru_cache(maxsize=32)
def _columns_called(name: str, names: tuple[str, ...]) -> list[str]:
    return [column for column in names if bare_name(column) == bare_name(name)]


def cell(cells: Mapping[str, Any], name: str) -> Any:
    """None if the row lacks it."""
    first, *others = _columns_called(name, tuple(cells)) or [name]
    for other in others:
        if cells[other] != cells[first]:
            raise InputError(f"both {shown(first)} and {shown(other)} could be {name}; keep one")
    return cells.get(first)


def trace_row(row: Mapping[str, Any], kind: TraceFormat, block: int, place: str) -> TraceRow:
    """The output's length is None if the row has no such column."""
    cells = {name: value for name, value in row.items() if value not in (None, "")}
    comma = isinstance(row, TableRow) and row.decimal_comma

    def length(name: str) -> int:
        if (value := cell(cells, name)) is None:
            raise InputError(f"{name} is missing; the row has {shown(cells, 200)}")
        return token_count(value, name, comma)

    if (version := whole(cells.get("trace_version", 1))) != 1:
        raise InputError(f"trace_version is {shown(version)}, which needs a later Tierline")
    inputs = length(kind.inputs)
    outputs = length(kind.outputs) if _columns_called(kind.outputs, tuple(row)) else None
    time = None
    if column := time_column(tuple(cells)):
        name, unit = column
        time = Time(cells[name], comma, unit or kind.time_unit, place, unit is not None)
    # A row without a prompt or an output is skipped, whatever its ids.
    ids = cell(cells, "hash_ids") if inputs and outputs != 0 else None
    return TraceRow(inputs, outputs, [] if ids is None else _ids(ids, inputs, block), time)
