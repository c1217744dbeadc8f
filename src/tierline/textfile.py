"""Opens users' text files however they were saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tierline.errors import InputError

MAX_NESTING = 32
_UNDECODED = re.compile("[\udc80-\udcff]")


def _encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, the zero byte beside an ASCII first character gives UTF-16 away.
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Reads UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ending, from a file or a pipe.

    Bytes that are not UTF-8 pass through, so that `check_decoded` can name their line.
    """
    try:
        with path.open("rb") as file:
            stream: io.BufferedReader | gzip.GzipFile = file
            if file.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            encoding = _encoding_of(stream.peek(4))
            errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
            with io.TextIOWrapper(stream, encoding, errors) as text:
                yield text
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or is not text ({error}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def check_decoded(text: str, path: Path, first_line: int = 1) -> None:
    if not text.isascii() and (match := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, match.start())
        raise InputError(f"{path}:{line}: this line is not UTF-8; save the file as UTF-8")


def read_text(path: Path, max_characters: int) -> str:
    with open_text(path) as file:
        text = file.read(max_characters + 1)
    if len(text) > max_characters:
        raise InputError(f"{path} is over the limit of {max_characters:,} characters")
    check_decoded(text, path)
    return text


def nests_too_deeply(value: object, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(nests_too_deeply(child, levels - 1) for child in children)


def read_json_object(path: Path, max_characters: int = 64 << 20) -> dict[str, Any]:
    text = read_text(path, max_characters)
    too_deep = InputError(f"{path} is nested more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg})") from None
    except ValueError:
        raise InputError(f"{path} holds a number with too many digits") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    if nests_too_deeply(value):
        raise too_deep
    return value
