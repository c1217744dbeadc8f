"""Any OpenAI-compatible server as the target of a benchmark."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any

from tierline import machine
from tierline.bench.load import Load, Results
from tierline.bench.reports.metrics import Measurement
from tierline.bench.targets.endpoint.address import Address
from tierline.bench.targets.endpoint.client import EndpointLoad, Server, listed_models
from tierline.bench.targets.endpoint.fleet import Fleet
from tierline.bench.targets.interface import Progress
from tierline.bench.workloads.sample import (
    Conversation,
    Sample,
    TracePrompt,
    Vocabulary,
    conversations_of,
)
from tierline.config.resolve import DEFAULT, Configuration
from tierline.config.settings import CACHE_SPACE_VARIABLE
from tierline.errors import InputError, shown
from tierline.runtime import ModelInfo

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 300  # over two blocks of any common size
CLIENT_SETTINGS = {"model", "revision", "tokenizer", "tokenizer_revision", "skip_tokenizer_init"}
CLIENT_SETTINGS |= {"download_dir", "max_seq_len", "seed"}


def _served_name(wanted: str | None, model: str, listed: Sequence[str]) -> str:
    if wanted or model in listed or not listed:
        return wanted or model
    if len(listed) > 1:
        raise InputError(
            f"the server has the models {shown(listed, 200)}; choose one with --served_model_name"
        )
    logger.info("The server calls its model %s", shown(listed[0], 200))
    return listed[0]


class EndpointTarget:
    failure = None

    def __init__(
        self,
        config: Configuration,
        model_info: ModelInfo,
        address: Address,
        served_name: str | None,
        timeout: float,
        salt: str | None,
        replicas: Sequence[str],
    ) -> None:
        self._fleet = Fleet(address, replicas)
        machine.allow_many_connections()
        listed = listed_models(address, timeout)
        name = _served_name(served_name, str(config.settings.model), list(listed))
        context = listed.get(name)
        self.context = context if type(context) is int and context > 1 else model_info.context
        self.ranks: int | None = None
        self.batch_size: int | None = None
        self.not_applied = {
            setting: "the server has its own settings"
            for setting, origin in config.origins.items()
            if setting not in CLIENT_SETTINGS
            and origin != CACHE_SPACE_VARIABLE
            and not origin.startswith(DEFAULT)
        }
        for setting, reason in self.not_applied.items():
            logger.warning("%s is not applied: %s", setting, reason)
        self._server, self._model_info, self._salt = (
            Server(address, name, timeout),
            model_info,
            salt,
        )
        self._vocabulary = Vocabulary.within(model_info)
        self._client: EndpointLoad | None = None

    def refusal(self, sample: Sample) -> None:
        return None

    def warm_up(self, samples: Sequence[Sample], load: Load, show: Progress) -> None:
        """With tokens that no run has sent or will send."""
        fresh = [self._fresh(sample.input_tokens, sample.output_tokens) for sample in samples]
        client = EndpointLoad(self._server, self._model_info, load, Results(), None)
        client.run(conversations_of(fresh), show)

    def ignores_salts(self, load: Load) -> bool:
        """Whether it says that it found a prompt which it has had only under another salt."""
        probe, results = (
            self._fresh(min(_PROBE_TOKENS, (self.context or 1 << 30) // 4), 1),
            Results(),
        )
        for _ in range(2):
            plain = Load(load.params, streaming=load.streaming)
            client = EndpointLoad(
                self._server, self._model_info, plain, results, secrets.token_hex(16)
            )
            client.run(conversations_of([probe]), lambda done: None)
        return any(2 * m.cached_tokens > m.input_tokens for m in results.measurements)

    def _fresh(self, input_tokens: int, output_tokens: int) -> Sample:
        prompt = TracePrompt.unshared(secrets.randbits(64), input_tokens, self._vocabulary)
        return Sample(prompt, output_tokens, "a warm-up")

    def measure(
        self, conversations: Sequence[Conversation], load: Load, results: Results, show: Progress
    ) -> None:
        self._client = EndpointLoad(self._server, self._model_info, load, results, self._salt)
        self._fleet.start()
        self._client.run(conversations, show)
        self._fleet.finish()

    def close(self, hurry: bool) -> None:
        pass

    def text_of(self, measurement: Measurement) -> str:
        return self._server.address.redact(measurement.text or "")

    def sections(self, done: Sequence[Measurement], samples: Sequence[Sample]) -> dict[str, Any]:
        address, client = self._server.address, self._client
        cached = sum(m.cached_tokens for m in done) if client and client.counted_cache else None
        unknown = "version", "dtype", "kv_cache_dtype", "quantization", "compute_precision"
        world = "tp_size", "pp_size", "ep_size", "world_size", "max_batch_size", "max_num_tokens"
        return {
            "engine": {"backend": "endpoint", **dict.fromkeys(unknown)},
            "world_info": dict.fromkeys((*world, "scheduling_policy", "kv_cache_percentage")),
            **self._fleet.sections(),
            "endpoint": {
                "url": address.label,
                "served_model_name": address.redact(self._server.model),
                "cached_tokens": cached,
                "requests_without_usage": client.counted_here if client else 0,
                "unstreamed_replies": sum(m.came_whole and m.output_tokens > 1 for m in done),
                "short_outputs": sum(
                    m.output_tokens < samples[m.index].output_tokens for m in done
                ),
            },
        }
