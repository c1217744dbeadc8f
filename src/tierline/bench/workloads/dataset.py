"""Reads a workload from a file, whose format it recognises by content."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tierline.bench.workloads.prompts import Prompts, may_be_cut
from tierline.bench.workloads.reading_watch import ReadingWatch
from tierline.bench.workloads.sample import (
    Sample,
    TracePrompt,
    Vocabulary,
    conversations_of,
    scaled,
)
from tierline.bench.workloads.sessions import Sessions, delay_of
from tierline.bench.workloads.table_rows import Header, TableRow, read_rows
from tierline.bench.workloads.text_rows import (
    Row,
    chat_prompt,
    from_table,
    messages_of,
    plain_prompt,
    request_in,
    sharegpt_sample,
    stated_output,
    turn_samples,
)
from tierline.bench.workloads.traces.rows import (
    DEFAULT_TRACE_BLOCK,
    TraceFormat,
    bare_name,
    cell,
    time_column,
    trace_format,
    trace_row,
)
from tierline.bench.workloads.traces.times import Time, seconds_of
from tierline.config.foreign import NO_IMAGES, NO_LORA
from tierline.errors import InputError
from tierline.runtime import ModelInfo
from tierline.textfile import check_decoded

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT = 128
_REFUSED_KEYS = {"lora_request": NO_LORA, "media_paths": NO_IMAGES}
_OWN_FORMAT = "trtllm-bench"
# In these, a session's later row has only what is new. A log has each prompt whole.
_ADDING_FORMATS = _OWN_FORMAT, "prompts", "turns", "mooncake"
_OWN_PROMPT_KEYS = "input_ids", "logits", "prompt"
_HEADER = Header(
    lambda names: bool(trace_format(tuple(names))) or "prompt" in map(bare_name, names),
    "the columns of Mooncake (input_length), Azure (ContextTokens) or BurstGPT (Request tokens),"
    " or with a column prompt",
)
# Keys that shape the load in other tools.
_NOT_APPLIED = {
    **dict.fromkeys(("conversation_id", "thread_id"), "name it session_id"),
    **dict.fromkeys(("think_time", "delay_ms", "wait_time"), "name it delay, in milliseconds"),
    **dict.fromkeys(("priority", "cache_salt"), "every request of a run has the same"),
    **dict.fromkeys(("temperature", "top_p", "stop"), "give it in --sampler_options"),
}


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
    trace_block: int = DEFAULT_TRACE_BLOCK  # the recorded tokens that a hash id stands for

    @property
    def is_timed(self) -> bool:
        return self.samples[0].arrival is not None

    @property
    def seconds(self) -> float:
        """From the first arrival to the last."""
        times = [sample.arrival or 0 for sample in self.samples]
        return max(times) - min(times)

    @property
    def has_delays(self) -> bool:
        return any(sample.delay for sample in self.samples)

    def flags_not_applied(self, shaping: Shaping) -> dict[str, str]:
        reasons = {
            "trace_block_size": "the workload has no hash_ids",
            "length_scale": "the workload is not a trace",
            "time_scale": "the workload has no timestamps or delays",
            "output_len": "every row gives its own output length",
        }
        given = (name for name in reasons if getattr(shaping, name) is not None)
        return {f"--{name}": reasons[name] for name in given if name not in self.used}


class _Reader:
    def __init__(self, path: Path, prompts: Prompts, shaping: Shaping) -> None:
        self.workload = Workload([], path, "")
        self.times: list[Time | None] = []  # of each sample
        self.rows = self.short_of_ids = 0
        self.not_applied: dict[str, str] = {}  # keys, with the reasons
        self._prompts, self._shaping, self._sessions = prompts, shaping, Sessions()
        self._vocabulary = Vocabulary.within(prompts.model_info)

    def add(self, row: Row, place: str) -> None:
        for key, reason in _REFUSED_KEYS.items():
            if row.get(key):
                raise InputError(f"{reason}; remove {key}")
        workload, time, asked = self.workload, None, request_in(row)
        if row.get("turns"):
            outputs = stated_output(row, ["output_tokens"]) or self._output_len(DEFAULT_OUTPUT)
            kind, samples = "turns", turn_samples(row, place, self._prompts, outputs)
        elif "conversations" in row:
            sample = sharegpt_sample(row, place, self._prompts)
            kind, samples = "sharegpt", [sample] if sample else []
        elif not any(key in row for key in _OWN_PROMPT_KEYS) and (
            trace := trace_format(tuple(row))
        ):
            kind, (samples, time) = trace.name, self._from_trace(row, trace, place)
        else:
            kind, sample = self._from_prompt(row, place)
            samples = [sample]
        is_later = self._sessions.has_begun(session := self._sessions.of(row))
        delay = delay_of(row) if is_later else 0
        if not is_later and cell(row, "delay") not in (None, "", 0, "0"):
            self.not_applied["delay"] = "a request that follows no earlier turn does not wait"
        if samples and session:
            is_added = kind in _ADDING_FORMATS and not cell(row, "hash_ids")
            samples = self._sessions.joined(session, samples, delay, is_whole=not is_added)
        needs_no_time = is_later and time is None
        if (
            samples
            and self.times
            and not needs_no_time
            and (time is None) != (self.times[0] is None)
        ):
            raise InputError(
                f"only one of this row and {workload.samples[0].place} has a timestamp"
            )
        if not samples:
            workload.skipped.append(Skipped(place, "it has no prompt or no output"))
        self.not_applied |= {key: why for key, why in _NOT_APPLIED.items() if asked.get(key)}
        if asked.get("n") not in (None, "", 1, "1"):
            self.not_applied["n"] = _NOT_APPLIED["top_p"]
        if samples and time is None and (column := time_column(tuple(row))) and row[column[0]]:
            self.not_applied[column[0]] = "only traces of lengths have arrival times"
        workload.format = kind if workload.format in ("", kind) else "mixed"
        workload.samples += samples
        self.times += [time] * len(samples)
        self.rows += 1

    def _output_len(self, default: int | None = None, key: str = "output_tokens") -> int:
        """For a row that gives no length."""
        if not (length := self._shaping.output_len or default):
            raise InputError(
                f"{key} is missing; give the number of tokens to generate there, or in --output_len"
            )
        self.workload.used.add("output_len")
        return length

    def _from_prompt(self, row: Row, place: str) -> tuple[str, Sample]:
        """With the name of its format."""
        row = from_table(row) if isinstance(row, TableRow) else request_in(row)
        outputs = stated_output(row)
        is_own = isinstance(row.get("prompt"), str) or row.get("input_ids") or row.get("logits")
        if not is_own and (messages := messages_of(row)):
            tokens, said, answer = chat_prompt(messages, row.get("tools"), self._prompts)
            outputs = outputs or self._prompts.answer_length(answer) or self._output_len()
            return "messages", Sample(tokens, outputs, place, text=said)
        tokens, text = plain_prompt(row, self._prompts)
        kind = _OWN_FORMAT if is_own and row.get("output_tokens") else "prompts"
        return kind, Sample(tokens, outputs or self._output_len(), place, text=text)

    def _from_trace(
        self, cells: Row, kind: TraceFormat, place: str
    ) -> tuple[list[Sample], Time | None]:
        block = self.workload.trace_block = self._shaping.trace_block_size or kind.block
        row, scale = trace_row(cells, kind, block, place), self._shaping.length_scale or 1
        self.workload.used.update(["length_scale", *["trace_block_size"] * bool(row.ids)])
        if not (length := row.input_length) or row.output_length == 0:
            return [], row.time
        if row.output_length is None:
            outputs = self._output_len(key=kind.outputs)
        else:
            outputs = scaled(row.output_length, scale)
        self.short_of_ids += 0 < len(row.ids) < length // block
        prompt = TracePrompt(row.ids, self.rows, length, block, scale, self._vocabulary)
        return [Sample(prompt, outputs, place)], row.time


def read_dataset(
    path: Path, model_info: ModelInfo, shaping: Shaping, longest: int | None = None
) -> Workload:
    """A text or a list of ids with over `longest` tokens may be cut, so `fitted` must follow."""
    reader, watch = _Reader(path, Prompts(model_info, longest), shaping), ReadingWatch()
    for line, row in islice(read_rows(path, _HEADER), shaping.num_requests or None):
        try:
            reader.add(row, f"{path}:{line}")
            watch.check(reader.rows)
        except InputError as error:
            if isinstance(row, TableRow):  # the likelier cause
                check_decoded("".join(row.values()), path, line)
            raise InputError(f"{path}:{line}: {error}") from None
    workload = reader.workload
    if not workload.samples:
        lack = "no row with both a prompt and an output" if reader.rows else "no rows"
        raise InputError(f"{path} has {lack}; `prepare-dataset` makes a dataset")
    if reader.rows < shaping.num_requests:
        logger.warning("The dataset has only %d rows, and none is repeated", reader.rows)
    for key, reason in reader.not_applied.items():
        logger.warning("The rows' %s is not applied: %s", key, reason)
    if reader.short_of_ids:
        logger.warning(
            "%d rows have too few hash_ids for their length, so their ends are shared with no"
            " other; check --trace_block_size",
            reader.short_of_ids,
        )
    scale = 1 if shaping.time_scale is None else shaping.time_scale
    if workload.has_delays:
        workload.samples = [replace(s, delay=s.delay * scale) for s in workload.samples]
        workload.used.add("time_scale")
    if times := {index: time for index, time in enumerate(reader.times) if time}:
        seconds = seconds_of(list(times.values()))
        logger.info("As recorded, the trace spans %g seconds", max(seconds))
        for index, at in zip(times, seconds, strict=True):
            workload.samples[index] = replace(workload.samples[index], arrival=at * scale)
        workload.used.add("time_scale")
    elif "length_scale" in workload.used:
        logger.info("The trace has no column named timestamp, so it has no arrival times")
    return workload


def fitted(workload: Workload, longest: int | None, limit: str) -> Workload:
    """Without the rows that are over `longest` tokens, which `limit` names. There may be no rest.

    A dataset in trtllm-bench's format was made for its model, so there such a row is an error.
    """
    kept, skipped = list[int](), list(workload.skipped)
    for conversation in conversations_of(workload.samples):
        over = {s.place: s for _, s in conversation if longest and s.length > longest}
        kept += (number for number, sample in conversation if sample.place not in over)
        if longest and over and workload.format == _OWN_FORMAT:
            last = next(iter(over.values()))
            inputs = f"{'at least ' * may_be_cut(last.input_tokens, longest)}{last.input_tokens}"
            raise InputError(
                f"{last.place}: {inputs} input and {last.output_tokens} output tokens"
                f" are over {limit} of {longest}; shorten or remove the row"
                + (", or raise that" if limit == "max_seq_len" else "")
            )
        skipped += (Skipped(place, f"it is over {limit} of {longest} tokens") for place in over)
    samples = [workload.samples[number] for number in sorted(kept)]
    for cause, count in Counter(row.cause for row in skipped).items():
        logger.warning("Skipping %d of the rows, in each case because %s", count, cause)
    if longest and len(samples) < len(workload.samples) and "length_scale" in workload.used:
        factor = -(-(max(sample.length for sample in workload.samples) + 2) // longest)
        logger.warning("With a --length_scale %d times smaller, every row would fit", factor)
    return replace(workload, samples=samples, skipped=skipped)
