"""Sets up what speculative_config asks for, with a draft model if it needs one."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from tierline.cluster.placement import Placement
from tierline.config.resolve import Configuration, from_mapping, resolve
from tierline.config.sizes import format_size
from tierline.config.speculation import LOOKUPS, SpeculativeConfig
from tierline.core.cache import Cache, Tiers
from tierline.core.mirrors import Mirrors
from tierline.engine.speculation.draft_model import DraftModel
from tierline.engine.speculation.drafter import Drafter
from tierline.engine.speculation.lookup import Lookup
from tierline.engine.speculation.speculator import Speculator
from tierline.errors import InputError
from tierline.model.parallel.layout import choose_layout
from tierline.runtime.cache_groups import CacheGroups
from tierline.runtime.model import Model
from tierline.runtime.workers.local import LocalWorker
from tierline.runtime.workers.messages import Begin
from tierline.runtime.workers.runner import ModelRunner

logger = logging.getLogger(__name__)

_CACHE_SHARE = 4  # a draft model's cache takes up to a quarter of the first tier's memory again
_MOST_DIFFERING_TOKENS = 0.01  # models of one family may name their reserved tokens differently


class Drafting:
    """Reads no weights until `start`."""

    def __init__(self, config: Configuration, target: Model, seq_len: int) -> None:
        self._choice, self._target = config.settings.speculative_config, target
        self._model: _DraftWeights | None = None
        if self._choice and self._choice.mode not in LOOKUPS:
            try:
                self._model = _DraftWeights(config, self._choice, target, seq_len)
            except InputError as error:
                raise InputError(f"speculative_config: {error}") from None

    @property
    def bytes(self) -> int:
        """Of the driver's memory, once it has started."""
        return self._model.bytes if self._model else 0

    def start(self, local_placements: Sequence[Placement]) -> Speculator | None:
        """A draft model uses the processors of this host's ranks, while those wait for it."""
        if (choice := self._choice) is None:
            return None
        drafter: Drafter
        if self._model:
            drafter = self._model.load(local_placements, self._target.vocab_size)
        else:
            longest = max(0, choice.max_matching_ngram_size or 0) or None
            drafter = Lookup(
                choice.prompt_lookup_min, longest, choice.is_use_oldest, choice.is_public_pool
            )
        return Speculator(drafter, choice.longest_draft_for)


class _DraftWeights:
    def __init__(
        self, config: Configuration, choice: SpeculativeConfig, target: Model, seq_len: int
    ) -> None:
        config = resolve(from_mapping(_draft_settings(config, choice), "speculative_config"))
        model = target if choice.mode == "Self" else Model(config.settings)
        _check_vocabulary(model, target)
        self._name, self._vocab_size = config.settings.model, model.vocab_size
        self._context = min(seq_len, model.spec.context)
        config = config.with_values({"max_seq_len": self._context}, "the target's")
        layout = choose_layout(config, model.spec)
        self._runner = ModelRunner(config, model.open_weights(config.settings), layout)
        self._needs = needs = self._runner.backend.needs
        if model is target and needs.formats:
            raise InputError(
                f"Self has nothing to gain on a checkpoint in {needs.formats[0]}; use Draft_Target"
            )
        self._groups = CacheGroups.of(needs.tables, config.settings)
        affordable = config.settings.kv_cache_config.cpu_kvcache_space_bytes // needs.block_bytes
        useful = config.settings.max_batch_size * self._groups.blocks_to_run(self._context)
        self._blocks = max(min(affordable // _CACHE_SHARE, useful), self._groups.blocks_to_run(1))
        self.bytes = needs.weight_bytes + needs.scratch_bytes + self._blocks * needs.block_bytes

    def load(self, placements: Sequence[Placement], target_vocab_size: int) -> DraftModel:
        threads = min(sum(each.threads for each in placements), len(os.sched_getaffinity(0)))
        worker, groups, needs = LocalWorker(self._runner), self._groups, self._needs
        worker.prepare([placements[0] if len(placements) == 1 else Placement(threads)])
        self._runner.begin(Begin(b"", self._blocks, 0))
        logger.info(
            "Draft model: %s, with %s of weights and a cache of up to %s",
            *(
                self._name,
                format_size(needs.weight_bytes),
                format_size(self._blocks * needs.block_bytes),
            ),
        )
        cache = Cache(Tiers(groups.block_tokens, self._blocks))
        mirrors = Mirrors(cache, groups.tables, groups.recurrent)
        return DraftModel(worker, mirrors, self._context, self._vocab_size, target_vocab_size)


def _draft_settings(config: Configuration, choice: SpeculativeConfig) -> dict[str, Any]:
    settings, is_self = config.settings, choice.mode == "Self"
    quantization = choice.quantization or ("int4" if is_self else "int8")
    if is_self and (settings.rounding or "none") in (quantization, "int4"):
        raise InputError("Self needs smaller weights than the target's own; use Draft_Target")
    shared = "download_dir", "skip_tokenizer_init", "kernel_target", "seed", "max_batch_size"
    values = {name: getattr(settings, name) for name in shared} | {
        "model": settings.model if is_self else choice.speculative_model,
        "revision": choice.revision,
        "load_format": choice.load_format
        or ("dummy" if settings.load_format == "dummy" else "auto"),
        "backend": "native",
        "quantization": quantization,
        "compute_precision": "half",
        "cpu_kvcache_space_bytes": settings.kv_cache_config.cpu_kvcache_space_bytes,
        "block_size": settings.kv_cache_config.tokens_per_block,
    }
    return values | {"speculative_config": {"decoding_type": "Self"}}  # for a spare state


def _check_vocabulary(draft: Model, target: Model) -> None:
    if draft.tokenizer and target.tokenizer and draft is not target:
        ours, theirs = draft.tokenizer, target.tokenizer
        tokens = range(0, min(ours.vocab_size, theirs.vocab_size), 7)
        differing = sum(ours.spelling(token) != theirs.spelling(token) for token in tokens)
        is_alike = differing <= _MOST_DIFFERING_TOKENS * len(tokens)
    else:
        is_alike = draft.vocab_size == target.vocab_size
    if not is_alike:
        raise InputError(
            f"{draft.repository.name} has another vocabulary than {target.repository.name}, so its"
            " guesses would be of no use; choose a draft model of the same family"
        )
