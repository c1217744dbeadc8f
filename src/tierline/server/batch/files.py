"""OpenAI's batch files: the requests, and the results from which a run resumes."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from tierline.errors import InputError, shown
from tierline.server.options import ServerOptions
from tierline.server.parsing import excess_of, without_line_separators
from tierline.textfile import check_blank, check_decoded, open_text

URLS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
MAX_CHARACTERS = 1 << 30
_ID_PREFIX = "batch_req_v1_"  # the version of how an id follows from its request
_LINE_START = b'{"id":"%b' % _ID_PREFIX.encode()


class Row(NamedTuple):
    id: str  # of its result, which shows whether that is for this very request
    custom_id: str
    url: str
    body: bytes


class _Given(msgspec.Struct):
    custom_id: str
    url: str
    body: dict[str, Any]
    method: str = "POST"


class _Result(msgspec.Struct):
    id: str
    custom_id: str
    error: Any


def _row(line: str, model: str, names: Sequence[str]) -> Row:
    if excess := excess_of(line.encode()):
        raise InputError(f"this line is {excess}")
    try:
        given = msgspec.json.decode(line, type=_Given)
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"{error}; a line is a JSON object with custom_id, url and body") from None
    if given.method.upper() != "POST" or given.url not in URLS:
        asked = shown(f"{given.method} {given.url}")
        raise InputError(f"{asked} cannot be run; use POST and one of {', '.join(URLS)}")
    if given.body.get("stream"):
        raise InputError("a batch cannot stream; remove stream")
    if (name := given.body.get("model") or names[0]) not in names:
        raise InputError(f"the model is {shown(name)}; give that as --served-model-name")
    described = msgspec.json.encode([model, given.custom_id, given.url, given.body], order="sorted")
    id = _ID_PREFIX + hashlib.sha256(described).hexdigest()[:32]
    return Row(id, given.custom_id, given.url, msgspec.json.encode(given.body))


def read_requests(path: Path, model: str, options: ServerOptions) -> list[Row]:
    """Checks the whole file, before anything runs."""
    rows, lines, characters, last = list[Row](), dict[str, int](), 0, 0
    max_line = options.max_body_size
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(max_line + 1), ""), 1):
            if (characters := characters + len(line)) > MAX_CHARACTERS:
                raise InputError(f"{path} is over {MAX_CHARACTERS:,} characters; split it")
            if len(line) > max_line:
                raise InputError(f"{path}:{number}: this line is over --max-body-size")
            # Files that were joined can have a byte order mark on any line.
            if not (line := line.lstrip("\ufeff").strip()):
                check_blank(0, number - last, path, last + 1)
                continue
            check_decoded(line, path, last := number)
            try:
                rows.append(row := _row(line, model, options.served_model_name))
                if (first := lines.setdefault(row.custom_id, number)) != number:
                    raise InputError(f"line {first} has the custom_id {shown(row.custom_id)} too")
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
    if not rows:
        raise InputError(f"{path} has no requests")
    return rows


class Results:
    """Each is written as it comes, so that an interruption loses none."""

    def __init__(self, file: BinaryIO, path: Path, rows: Sequence[Row]) -> None:
        self._file, self._path, self._rows = file, path, rows
        self._places: dict[str, int] = {}  # by id, where its line starts
        self.errors = 0
        if path.is_file():
            self._resume()

    def __len__(self) -> int:
        return len(self._places)

    def missing(self) -> list[Row]:
        return [row for row in self._rows if row.id not in self._places]

    def add(self, row: Row, status: int, request_id: str, body: dict[str, Any]) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        error = None if status == 200 else body["error"]
        result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        self._places[row.id] = self._file.tell() if self._path.is_file() else 0
        self.errors += error is not None
        self._file.write(without_line_separators(msgspec.json.encode(result)) + b"\n")
        self._file.flush()

    def sort(self) -> None:
        """Into the order of the requests, once all have a result."""
        places = [self._places[row.id] for row in self._rows]
        if not self._path.is_file() or all(a < b for a, b in itertools.pairwise(places)):
            return
        path = self._path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sorting-") as folder:
            with (ordered := Path(folder, path.name)).open("wb") as file:
                for place in places:
                    self._file.seek(place)
                    file.write(self._file.readline())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, ordered)
            ordered.replace(path)

    def _resume(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {self._path}") from None
        ids, end, is_open = {row.id for row in self._rows}, self._file.seek(0), False
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                break  # the interruption cut it short
            result = None
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                result = msgspec.json.decode(line, type=_Result)
            if line.strip() and (result is None or result.id not in ids):
                raise InputError(
                    f"{self._path}:{number}: this is no result of these requests and this model;"
                    " remove the file, or name another"
                )
            if result:
                self._places[result.id] = end
                self.errors += result.error is not None
            end, is_open = end + len(line), not line.endswith(b"\n")
        self._file.truncate(self._file.seek(end))
        self._file.write(b"\n" * is_open)


@contextlib.contextmanager
def open_results(path: Path, rows: Sequence[Row]) -> Iterator[Results]:
    """A pipe or a terminal gets them as they come, and cannot be resumed."""
    with contextlib.ExitStack() as stack:
        try:
            is_stream = path.exists() and not path.is_file()
            file: Any = stack.enter_context(path.open("wb" if is_stream else "a+b"))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        yield Results(file, path, rows)
