"""Real checkpoints, through llama.cpp's converter and its quantiser."""

from pathlib import Path

import pytest

from benchmarks.peers.environment import DEFAULT_HOME
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.quality import our_accuracy
from benchmarks.workloads import Checkpoint, default_threads
from tests.checkpoints import SMOLLM
from tests.server.running import Server
from tests.weights.gguf.test_vocabulary import assert_same_tokenizer
from tests.weights.wide import MOST_DIVERGENCE

pytestmark = [pytest.mark.large, pytest.mark.timeout(3600)]  # it may have to build llama.cpp


@pytest.mark.parametrize("model", [SMOLLM, "allenai/OLMo-2-0425-1B-Instruct"])
def test_a_q4_k_m_file_tokenises_computes_and_serves(start, model):
    checkpoint = Checkpoint(model)
    path = LlamaCpp(DEFAULT_HOME, checkpoint, default_threads()).gguf("Q4_K_M")
    assert_same_tokenizer(path, checkpoint.folder)
    text = Path(__file__).parents[3] / "LICENSE"
    assert our_accuracy(path, text, "--num_windows=1")[0] < MOST_DIVERGENCE
    server = Server(start("tierline", "serve", path, "--port=0", "--served-model-name=tiny"))
    [choice] = server.chat("What is the capital of France?", temperature=0, max_tokens=99).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
