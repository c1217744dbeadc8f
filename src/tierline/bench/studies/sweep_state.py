"""A sweep's folder, from which it resumes."""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from tierline.bench.definition import Benchmark
from tierline.bench.reports.files import as_json, write_whole
from tierline.bench.studies.figures import at
from tierline.bench.targets.endpoint.address import Address
from tierline.errors import InputError
from tierline.runtime import local_model_files
from tierline.textfile import read_json_object

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE, SUMMARY, TABLE = "state.json", "sweep.json", "sweep.csv"
MAX_REPORT_CHARACTERS = 1 << 30
_OUTAGES = "connection", "cut_short", "http_502", "http_503"
_NOT_DEFINING = {"config", "config_file", "api_key", "flags_not_applied", "request_timeout"}
_NOT_DEFINING |= {"replica"}


def _content_of(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"a sweep reads {path} for each run, so that has to be a plain file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def definitions_of(benchmarks: Iterable[Benchmark]) -> list[dict[str, Any]]:
    """Only what was given, so that a later version's new options do not orphan the state."""
    content_of = cache(_content_of)
    return [_definition(benchmark, content_of) for benchmark in benchmarks]


def _definition(benchmark: Benchmark, content_of: Callable[[Path], str]) -> dict[str, Any]:
    given = benchmark.config.given()
    for field in fields(benchmark):
        value = getattr(benchmark, field.name)
        if field.name not in _NOT_DEFINING and value not in (field.default, {}):
            given[f"--{field.name}"] = content_of(value) if isinstance(value, Path) else value
    config, files = local_model_files(str(benchmark.config.settings.model))
    if config or files:
        weights = sorted((p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files)
        given["the model's files"] = config and content_of(config), weights
    if benchmark.endpoint:
        given["--endpoint"] = Address.of(benchmark.endpoint, None).label
    return {name: json.dumps(value, sort_keys=True) for name, value in given.items()}


def _check_same(folder: Path, state: Mapping[str, Any], points: list[dict[str, Any]]) -> None:
    cure = "give another --output_dir, or remove that folder"
    if state.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder / STATE} is not of a sweep that this version knows; {cure}")
    stored = state.get("points")
    if not (isinstance(stored, list) and all(isinstance(point, dict) for point in stored)):
        raise InputError(f"{folder / STATE} is damaged; {cure}")
    if stored != points:
        pairs = zip(stored, points, strict=False)
        changed = sorted({key for a, b in pairs for key in a | b if a.get(key) != b.get(key)})
        names = ", ".join(changed) or "--vary"
        raise InputError(f"{folder} holds a sweep that differs in {names}; {cure}")


def _met_outage(report: Mapping[str, Any]) -> bool:
    lost = any(at(report, f"failures_by_cause.{cause}") for cause in _OUTAGES)
    return lost or not at(report, "request_info.num_requests")


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, point: int, repeat: int) -> dict[str, Any] | None:
        if not (path := self._run_path(point, repeat)).exists():
            return None
        try:
            report = read_json_object(path, MAX_REPORT_CHARACTERS)
        except InputError:
            report = {}
        if "performance" not in report:
            logger.warning("%s is damaged, so that run is repeated", path)
        elif _met_outage(report):
            logger.info("%s met an outage, so that run is repeated", path)
        else:
            return report
        return None

    def store(self, point: int, repeat: int, report: Mapping[str, Any]) -> None:
        (path := self._run_path(point, repeat)).parent.mkdir(exist_ok=True)
        write_whole(path, as_json(report))

    def has_runs(self) -> bool:
        return any(self.path.glob("point-*/run-*.json"))

    def _run_path(self, point: int, repeat: int) -> Path:
        return self.path / f"point-{point}" / f"run-{repeat}.json"


@contextmanager
def open_folder(path: Path, points: list[dict[str, Any]]) -> Iterator[SweepFolder]:
    """`points` has each one's definition."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"--output_dir: cannot use {path}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another sweep is running in {path}") from None
        except OSError:
            pass  # a volume without locks
        folder = SweepFolder(path)
        if not (path / STATE).exists():
            if folder.has_runs() or (path / SUMMARY).exists() or (path / TABLE).exists():
                raise InputError(f"{path} has results but no {STATE}; give another --output_dir")
        else:
            state = read_json_object(path / STATE)
            # One that never finished a run has nothing to lose.
            _check_same(path, state if folder.has_runs() else state | {"points": points}, points)
        write_whole(path / STATE, as_json({"format_version": FORMAT_VERSION, "points": points}))
        yield folder
    finally:
        os.close(descriptor)
