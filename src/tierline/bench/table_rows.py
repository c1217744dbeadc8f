"""Streams the rows of a file that is either JSON or a table, as spreadsheets save one."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tierline.bench.json_rows import MAX_ROW_CHARACTERS, NOT_A_ROW, json_rows, starts_json
from tierline.errors import InputError, shown
from tierline.textfile import open_text

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50
_PADDING = " \t\n\ufeff\x1a"


class Header(NamedTuple):
    matches: Callable[[Sequence[str]], bool]
    described: str


class TableRow(dict[str, Any]):
    decimal_comma = False  # whether a comma within a number may be the decimal mark


def _lines(file: TextIO, path: Path, start: str) -> Iterator[str]:
    *whole, rest = io.StringIO(start, newline="\n")
    yield from whole
    line, number = (
        rest if rest.endswith("\n") else rest + file.readline(MAX_ROW_CHARACTERS),
        len(whole),
    )
    while line:
        number += 1
        if len(line) >= MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}:{number}: this row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
            )
        yield line
        line = file.readline(MAX_ROW_CHARACTERS)


def _check_titles(titles: Sequence[str], delimiter: str, columns: int, path: Path) -> None:
    for number, title in enumerate(titles, 1):
        cells = [cell.strip(_PADDING + '"') for cell in title.split(delimiter)]
        if len(cells) == columns and sum(map(str.isdecimal, cells)) > 1:
            raise InputError(f"{path}:{number}: this row looks like data, but is above the header")


def _find_header(lines: Iterator[str], header: Header, path: Path) -> tuple[int, str, list[str]]:
    titles: list[str] = []
    for number, line in enumerate(islice(lines, _MOST_TITLE_ROWS), 1):
        if line.lstrip().startswith('{"'):  # JSON below something that is not
            break
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if header.matches(names := [cell.strip(_PADDING) for cell in cells]):
                _check_titles(titles, delimiter, len(names), path)
                return number, delimiter, names
        titles.append(line[:10_000])
    raise InputError(
        f"{path}:1: the file should be a table with {header.described}, or else {NOT_A_ROW};"
        f" it starts with {shown(''.join(titles[:1]).strip(), 200)}"
    )


def _table_rows(lines: Iterator[str], path: Path, header: Header) -> Iterator[tuple[int, TableRow]]:
    above, delimiter, names = _find_header(lines, header, path)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader, line = (
        csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True),
        above + 1,
    )
    try:
        for cells in reader:
            bare = [cell.strip(_PADDING) for cell in cells]
            if any(bare[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {len(names)}")
            # Joined files repeat the header.
            if any(bare) and bare != names:
                row = TableRow(zip(names, cells + [""] * len(names), strict=False))
                row.decimal_comma = delimiter != ","
                yield line, row
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: this row cannot be read: {error}") from None


def read_rows(path: Path, header: Header) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the line that it starts on. `header` finds a table's, below any title."""
    with open_text(path) as file:
        if starts_json(start := file.read(1 << 12)):
            yield from json_rows(file, path, start)
        else:
            yield from _table_rows(_lines(file, path, start), path, header)
