import pytest

from tests.checkpoints import prompt_of
from tierline import SamplingParams
from tierline.engine.remote_tier import RemoteTier
from tierline.probe import Probe, runtime_of

PARAMS = SamplingParams(max_tokens=4, seed=0, ignore_eos=True, logprobs=2)


class Replica:
    def __init__(self, llm):
        self.llm, self._runtime = llm, runtime_of(llm)

    def ask(self, seed=0, length=161, **call):
        """From the lower tiers alone. Gives the outputs, and the tokens that were cached."""
        self.llm.reset_prefix_cache()
        [result] = self.llm.generate([prompt_of(length, seed)], PARAMS, **call)
        assert result.error is None
        if Probe(self.llm).is_local and self._runtime.loaded.remote_url:
            Probe(self.llm).remote.flush()
        return result.outputs, result.num_cached_tokens

    @property
    def stats(self):
        return self._runtime.stats()


@pytest.fixture
def replica(make_llm):
    def make(url, *model, cache=(), **settings):
        cache = {"remote_cache_url": url, "max_tokens": 4096, **dict(cache)}
        return Replica(make_llm(*model, kv_cache_config=cache, num_threads=1, **settings))

    return make


@pytest.fixture
def always_load(monkeypatch):
    """A tiny model computes about as fast as it loads."""
    monkeypatch.setattr(RemoteTier, "is_quicker", lambda *_: True)
    monkeypatch.setattr("tierline.engine.remote_tier._UNNOTICED_SECONDS", 1)
