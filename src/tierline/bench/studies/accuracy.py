"""How far the chosen settings move a model's predictions from the checkpoint's own."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierline import __version__
from tierline.bench.reports.files import as_json, check_outputs, write_whole
from tierline.bench.reports.text_report import format_accuracy
from tierline.config.resolve import Configuration
from tierline.errors import InputError
from tierline.progress import progress_bar
from tierline.runtime import Model, Runtime, preflight
from tierline.textfile import read_text

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1
DEFAULT_WINDOW = 512
SHORTEST_WINDOW = 4
MAX_TEXT_CHARACTERS = 4 << 20
_HELD_BYTES = 1 << 30  # of the reference's logits

Window = Sequence[int]


@dataclass(frozen=True)
class Accuracy:
    config: Configuration
    model_name: str
    text: Path
    config_file: Path | None = None
    window: int | None = None
    num_windows: int = 0
    report_json: Path | None = None


def _windows(job: Accuracy, model: Model) -> list[Window]:
    spec, tokenizer = model.spec, model.require_tokenizer("accuracy")
    longest = job.config.settings.max_seq_len or spec.context
    if (size := job.window or max(SHORTEST_WINDOW, min(DEFAULT_WINDOW, longest))) > longest:
        raise InputError(
            f"a window of {size} tokens is over the context of {longest}; lower --window"
        )
    text = read_text(job.text, MAX_TEXT_CHARACTERS)
    if "\0" in text:
        raise InputError(f"{job.text} is not text: it holds zero bytes")
    tokens = model.checked_tokens(tokenizer.encode(text), f"the tokens of {job.text}").tolist()
    if len(tokens) < SHORTEST_WINDOW:
        raise InputError(f"{job.text} has {len(tokens)} tokens; give a longer text")
    # A model that expects a beginning token gets it in every window.
    opening = [token for token in tokenizer.encode("")[:1] if token == tokens[0]]
    size = min(size, len(tokens))
    starts = range(0, len(tokens) - size + 1, size)[: job.num_windows or None]
    return [opening + tokens[start + len(opening) : start + size] for start in starts]


def _unquantised(config: Configuration, model: Model) -> Configuration:
    """A quantised checkpoint is compared with its own weights, dequantised to float32."""
    cache = config.settings.kv_cache_config.model_copy(update={"dtype": "auto"})
    values = {
        "quantization": None,
        "compute_precision": "full",
        "dtype": "float32" if model.is_quantized else "auto",
        "kv_cache_config": cache,
    }
    return Configuration(config.settings.model_copy(update=values), config.origins)


def _log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= logits.max()
    shifted -= math.log(np.exp(shifted).sum())
    return shifted


def _compare(
    reference: NDArray[np.float32], chosen: NDArray[np.float32], tokens: Window
) -> Iterator[tuple[float, float, float, bool]]:
    """For each token: both log-probabilities, the KL divergence, and whether the tops agree."""
    for expected, actual, token in zip(reference, chosen, tokens, strict=True):
        p, q = _log_probabilities(expected), _log_probabilities(actual)
        yield p[token], q[token], (np.exp(p) * (p - q)).sum(), expected.argmax() == actual.argmax()


def _score(
    config: Configuration, model: Model, windows: Sequence[Window], side: dict[str, Any]
) -> Iterator[NDArray[np.float32]]:
    """Loads the model, describes it in `side`, and gives the logits of each second half."""
    size = len(windows[0])
    config = config.with_values({"speculative_config": None}, "accuracy, which generates nothing")
    with Runtime(config, model, size) as runtime:
        loaded = runtime.loaded
        if size > loaded.max_seq_len:
            raise InputError(f"--window: {runtime.refusal(size - 1)}")
        side |= {
            "dtype": loaded.dtype,
            "quantization": loaded.quantization,
            "compute_precision": loaded.settings.compute_precision,
            "kv_cache_dtype": loaded.cache_dtype,
            "weight_bytes": sum(worker.needs.weight_bytes for worker in loaded.workers),
            "kv_bytes_per_token": loaded.token_bytes,
            "settings": loaded.config.as_json(),
        }
        for window in windows:
            yield runtime.logits_of(window, size // 2)


def measure_accuracy(job: Accuracy) -> dict[str, Any]:
    """The two models take turns, so that there need only be room, or launched ranks, for one."""
    preflight(job.config)  # refuses what the backend lacks, before any work
    model = Model(job.config.settings)
    windows = _windows(job, model)
    size = len(windows[0])
    unquantised = _unquantised(job.config, model)
    if unquantised.settings == job.config.settings:
        logger.warning("The settings are the reference's own; try --quantization int8")
    at_once = max(1, _HELD_BYTES // (size // 2 * model.spec.vocab_size * 4))
    reference: dict[str, Any] = {}
    chosen: dict[str, Any] = {}
    scores: list[tuple[float, float, float, bool]] = []
    with progress_bar("Scoring", 2 * len(windows)) as show:
        for first in range(0, len(windows), at_once):
            batch, held = windows[first : first + at_once], []
            for logits in _score(unquantised, model, batch, reference):
                held.append(logits)
                show(2 * first + len(held))
            for index, logits in enumerate(_score(job.config, model, batch, chosen)):
                scores += _compare(held[index], logits, batch[index][size // 2 + 1 :])
                show(2 * first + len(batch) + index + 1)

    expected, actual, divergences, agreements = np.array(scores).T
    return {
        "schema_version": SCHEMA_VERSION,
        "version": __version__,
        "model": job.model_name,
        "text": {
            "path": str(job.text.absolute()),
            "window": size,
            "windows": len(windows),
            "scored_tokens": len(scores),
        },
        "accuracy": {
            "mean_kl_divergence": divergences.mean(),
            "kl_standard_error": divergences.std() / math.sqrt(len(scores)),
            "p99_kl_divergence": np.quantile(divergences, 0.99),
            "top_token_agreement": agreements.mean(),
        },
        "chosen": {"perplexity": np.exp(-actual.mean()), **chosen},
        "reference": {"perplexity": np.exp(-expected.mean()), **reference},
    }


def run_accuracy(job: Accuracy) -> None:
    inputs = {"--text": job.text, "--config": job.config_file}
    check_outputs({"--report_json": job.report_json}, inputs)
    report = measure_accuracy(job)
    print(format_accuracy(report), flush=True)
    if job.report_json:
        write_whole(job.report_json, as_json(report))
