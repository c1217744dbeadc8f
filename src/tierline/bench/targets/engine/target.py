"""Tierline's engine, in this process, as the target of a benchmark."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tierline.bench.load import Load, Results
from tierline.bench.reports.metrics import Measurement
from tierline.bench.targets.engine.decoding_report import decoding_sections
from tierline.bench.targets.engine.load import EngineLoad
from tierline.bench.targets.engine.profile import profile_report
from tierline.bench.targets.engine.report import engine_sections
from tierline.bench.targets.engine.tier_report import kv_cache_report
from tierline.bench.targets.interface import Progress
from tierline.bench.workloads.sample import Conversation, Sample, conversations_of
from tierline.runtime import Runtime, StepRecord
from tierline.text.detokenizer import Detokenizer


class EngineTarget:
    def __init__(
        self,
        runtime: Runtime,
        command: str,
        profile: bool,
        scratch_tier: bool,
        salt: str | None = None,
    ) -> None:
        self._salt = salt
        self.runtime, self.not_applied = runtime, runtime.loaded.not_applied
        self.ranks: int | None = len(runtime.loaded.workers)
        self.batch_size: int | None = runtime.loaded.settings.max_batch_size
        self.observers: list[Callable[[StepRecord], None]] = []  # of the measured steps
        self._command, self._profiling, self._scratch_tier = command, profile, scratch_tier
        self._profile: list[dict[str, Any]] | None = None

    @property
    def failure(self) -> str | None:
        return self.runtime.failure

    def refusal(self, sample: Sample) -> str | None:
        return self.runtime.refusal(sample.input_tokens, sample.output_tokens)

    def warm_up(self, samples: Sequence[Sample], load: Load, show: Progress) -> None:
        runtime = self.runtime
        sender = EngineLoad(runtime, replace(load, streaming=False), Results(), use_cache=False)
        try:
            sender.run(conversations_of(samples), show)
        except KeyboardInterrupt:
            runtime.stop()
            runtime.reset_counters()
            raise
        runtime.reset_counters()

    def measure(
        self, conversations: Sequence[Conversation], load: Load, results: Results, show: Progress
    ) -> None:
        runtime = self.runtime
        for observer in self.observers:
            runtime.observe_steps(observer)
        if self._profiling:
            runtime.take_profiles()
        started = time.perf_counter()
        EngineLoad(runtime, load, results, salt=self._salt).run(conversations, show)
        seconds = time.perf_counter() - started
        if self._profiling and not self.failure:
            self._profile = profile_report(runtime.take_profiles(), seconds)

    def close(self, hurry: bool) -> None:
        self.runtime.close(hurry)

    def text_of(self, measurement: Measurement) -> str | None:
        """As the server would have sent it."""
        if not (tokenizer := self.runtime.model.tokenizer):
            return None
        detokenizer = Detokenizer(tokenizer, measurement.prompt_end, skip_special=True)
        return "".join(map(detokenizer.add, measurement.outputs[0])) + detokenizer.flush()

    def sections(self, done: Sequence[Measurement], samples: Sequence[Sample]) -> dict[str, Any]:
        started = [samples[m.index] for m in done]
        return {
            **engine_sections(self.runtime, self._command),
            "kv_cache": kv_cache_report(self.runtime, started, self._scratch_tier),
            **decoding_sections(self.runtime, done),
            **({"profile": self._profile} if self._profile else {}),
        }
