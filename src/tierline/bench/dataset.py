"""Reads a workload from a file, whose format it recognises by content."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tierline.bench.sample import Sample, TracePrompt, Vocabulary, conversations_of, scaled
from tierline.bench.table_rows import read_rows
from tierline.bench.text_rows import plain_sample, sharegpt_sample, turn_samples
from tierline.bench.traces.rows import TRACE_HEADER, TraceRow, trace_format, trace_row
from tierline.bench.traces.times import Time, seconds_of
from tierline.config.foreign import NO_IMAGES, NO_LORA
from tierline.errors import InputError
from tierline.runtime.lexicon import Lexicon

logger = logging.getLogger(__name__)

DEFAULT_TRACE_BLOCK, DEFAULT_OUTPUT = 512, 128
_REFUSED_KEYS = {"lora_request": NO_LORA, "media_paths": NO_IMAGES}
_OWN_FORMAT = "trtllm-bench"
_OWN_KEYS = "input_ids", "logits", "prompt", "output_tokens"


@dataclass(frozen=True)
class Shaping:
    """How a file becomes requests. None is a flag that was not given."""

    num_requests: int = 0  # rows
    trace_block_size: int | None = None
    length_scale: float | None = None
    time_scale: float | None = None
    output_len: int | None = None


class Skipped(NamedTuple):
    place: str
    cause: str


@dataclass
class Workload:
    samples: list[Sample]
    path: Path | None = None
    format: str = "built-in"
    skipped: list[Skipped] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the fields of Shaping that had an effect

    @property
    def is_timed(self) -> bool:
        return self.samples[0].arrival is not None

    @property
    def seconds(self) -> float:
        """From the first arrival to the last."""
        times = [sample.arrival or 0 for sample in self.samples]
        return max(times) - min(times)

    def flags_not_applied(self, shaping: Shaping) -> dict[str, str]:
        reasons = {
            "trace_block_size": "the workload has no hash_ids",
            "length_scale": "the workload is not a trace",
            "time_scale": "the workload has no timestamps",
            "output_len": "every row gives its own output length",
        }
        given = (name for name in reasons if getattr(shaping, name) is not None)
        return {f"--{name}": reasons[name] for name in given if name not in self.used}


class _Reader:
    def __init__(self, path: Path, lexicon: Lexicon, shaping: Shaping) -> None:
        self.workload = Workload([], path, "")
        self.times: list[Time | None] = []  # of each sample
        self.rows = self.short_of_ids = 0
        self._lexicon, self._shaping = lexicon, shaping
        self._vocabulary = Vocabulary.within(lexicon)

    def add(self, row: dict[str, Any], place: str) -> None:
        for key, reason in _REFUSED_KEYS.items():
            if row.get(key):
                raise InputError(f"{reason}; remove {key}")
        workload, time = self.workload, None
        if row.get("turns"):
            kind, default = "turns", self._shaping.output_len or DEFAULT_OUTPUT
            samples = turn_samples(row, place, self._lexicon, default)
            if row.get("output_tokens") is None:
                workload.used.add("output_len")
        elif "conversations" in row:
            sample = sharegpt_sample(row, place, self._lexicon)
            kind, samples = "sharegpt", [sample] if sample else []
        elif not any(key in row for key in _OWN_KEYS) and (trace := trace_format(row)):
            own = trace_row(row, trace, place)
            kind, samples, time = trace.name, self._from_trace(own, place), own.time
        else:
            kind, samples = _OWN_FORMAT, [plain_sample(row, place, self._lexicon)]
        if samples and self.times and (time is None) != (self.times[0] is None):
            raise InputError(
                f"only one of this row and {workload.samples[0].place} has a timestamp"
            )
        if not samples:
            workload.skipped.append(Skipped(place, "it has no prompt or no output"))
        workload.format = kind if workload.format in ("", kind) else "mixed"
        workload.samples += samples
        self.times += [time] * len(samples)
        self.rows += 1

    def _from_trace(self, row: TraceRow, place: str) -> list[Sample]:
        block = self._shaping.trace_block_size or DEFAULT_TRACE_BLOCK
        scale, length = self._shaping.length_scale or 1, row.input_length
        self.workload.used.update(["length_scale", *["trace_block_size"] * bool(row.ids)])
        if not (length and row.output_length):
            return []
        if len(row.ids) > -(-length // block):
            raise InputError(
                f"{len(row.ids)} hash_ids are too many for {length} tokens in blocks of {block};"
                " give the trace's own block with --trace_block_size"
            )
        self.short_of_ids += 0 < len(row.ids) < length // block
        prompt = TracePrompt(row.ids, self.rows, length, block, scale, self._vocabulary)
        return [Sample(prompt, scaled(row.output_length, scale), place)]


def read_dataset(path: Path, lexicon: Lexicon, shaping: Shaping) -> Workload:
    reader = _Reader(path, lexicon, shaping)
    for line, row in islice(read_rows(path, TRACE_HEADER), shaping.num_requests or None):
        try:
            reader.add(row, f"{path}:{line}")
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    workload = reader.workload
    if not workload.samples:
        lack = "no row with both a prompt and an output" if reader.rows else "no rows"
        raise InputError(f"{path} has {lack}; `prepare-dataset` makes a dataset")
    if reader.rows < shaping.num_requests:
        logger.warning("The dataset has only %d rows, and none is repeated", reader.rows)
    if reader.short_of_ids:
        logger.warning(
            "%d rows have too few hash_ids for their length, so their ends are shared with no"
            " other; check --trace_block_size",
            reader.short_of_ids,
        )
    if times := [time for time in reader.times if time]:
        scale = 1 if shaping.time_scale is None else shaping.time_scale
        timed = zip(workload.samples, seconds := seconds_of(times), strict=True)
        logger.info("As recorded, the trace spans %g seconds", max(seconds))
        workload.samples = [replace(sample, arrival=at * scale) for sample, at in timed]
        workload.used.add("time_scale")
    elif "length_scale" in workload.used:
        logger.info("The trace has no column named timestamp, so it has no arrival times")
    return workload


def fitted(workload: Workload, longest: int | None, limit: str) -> Workload:
    """Without the rows that are over `longest` tokens, which `limit` names. There may be no rest.

    A dataset in trtllm-bench's format was made for its model, so there such a row is an error.
    """
    samples, skipped = list[Sample](), list(workload.skipped)
    for conversation in conversations_of(workload.samples):
        last = conversation[-1].sample
        if longest is None or last.length <= longest:
            samples += (turn.sample for turn in conversation)
        elif workload.format == _OWN_FORMAT:
            raise InputError(
                f"{last.place}: {last.input_tokens} input and {last.output_tokens} output tokens"
                f" are over {limit} of {longest}; shorten or remove the row"
                + (", or raise that" if limit == "max_seq_len" else "")
            )
        else:
            skipped.append(Skipped(last.place, f"it is over {limit} of {longest} tokens"))
    for cause, count in Counter(row.cause for row in skipped).items():
        logger.warning("Skipping %d of the rows, in each case because %s", count, cause)
    if longest and len(samples) < len(workload.samples) and "length_scale" in workload.used:
        factor = -(-(max(sample.length for sample in workload.samples) + 2) // longest)
        logger.warning("With a --length_scale %d times smaller, every row would fit", factor)
    return replace(workload, samples=samples, skipped=skipped)
