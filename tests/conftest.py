import json
import logging
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.checkpoints import SHARED_GPU, random_model, write_config, write_tokenizer
from tests.cluster.processes import Started
from tests.scripted import write_scripted
from tests.stores import Store
from tierline import LLM
from tierline.backends.gpus import pytorch_sees_a_gpu, why_no_gpu
from tierline.cli.main import run
from tierline.engine.speculation.estimates import Prices, StepCosts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Outside `make test-gpu`, tests see no GPU, and Triton's kernels run in its interpreter."""
    if config.option.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
        os.environ["OMP_WAIT_POLICY"] = "passive"  # or PyTorch's threads spin on busy cores
    elif pytorch_sees_a_gpu():
        os.environ.pop("TRITON_INTERPRET", None)
    else:
        raise pytest.UsageError(f"these tests need a GPU, but {why_no_gpu()}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, jobs of several ranks run one at a time, and so do servers and builds."""
    for item in items:
        parts = set(item.path.relative_to(Path(__file__).parent).parts)
        if parts & {"cluster", "workers", "test_layouts.py", "test_ranks.py"}:
            item.add_marker(pytest.mark.xdist_group("ranks"))
        elif "server" in parts:
            item.add_marker(pytest.mark.xdist_group("server"))
        elif item.path.name in ("test_cpp.py", "test_compile.py", "test_install.py"):
            item.add_marker(pytest.mark.xdist_group("builds"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.option.markexpr != "gpu":
        pytest.skip("needs a CUDA device; run `make test-gpu`")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, caplog):
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE", raising=False)
    monkeypatch.delenv("VLLM_CPU_OMP_THREADS_BIND", raising=False)
    for name in "LOG_LEVEL", "REMOTE_CACHE_PASSWORD", "REMOTE_CACHE_SECRET":
        monkeypatch.delenv(f"TIERLINE_{name}", raising=False)
    for name in "TIERLINE", "VLLM", "OPENAI", "ANTHROPIC":
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    caplog.set_level(logging.INFO, "tierline")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A config and a tokenizer, for dummy weights."""
    return write_tokenizer(write_config(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def saved_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    random_model().save_pretrained(folder)
    return write_tokenizer(folder)


@pytest.fixture
def checkpoint(saved_checkpoint, tmp_path):
    """A whole checkpoint that the test may change."""
    return shutil.copytree(saved_checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def make_llm(tiny):
    made = []

    def make(model=tiny, **settings):
        made.append(LLM(model, **{"load_format": "dummy", **settings}))
        return made[-1]

    yield make
    for llm in made:
        llm.shutdown()


@pytest.fixture
def free_drafts(monkeypatch):
    """Every guess is run, so that no test depends on how long steps take."""
    monkeypatch.setattr(StepCosts, "prices", lambda _, count: Prices(count, 1e15, 1, 1e15))


@pytest.fixture
def gpu(monkeypatch):
    # Not above, since Triton may be imported only after pytest_configure has chosen its mode.
    from tests.backends.pytorch.simulated import SimulatedGpu, pinned

    monkeypatch.setattr(pinned, "BATCH_BYTES", 16 << 10)  # so that one move takes several batches
    return SimulatedGpu(monkeypatch)


@pytest.fixture(params=["cpu", "simulated gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def make_torch_llm(request, make_llm):
    if request.param == "simulated gpu":
        request.getfixturevalue("gpu")
    return partial(make_llm, backend="pytorch", **SHARED_GPU if request.param == "cuda" else {})


@pytest.fixture
def make_store():
    made = []

    def make(*flags, **options):
        made.append(Store(Path(folder, str(len(made))), *flags, **options))
        return made[-1]

    with tempfile.TemporaryDirectory() as folder:  # a socket's path has to be short
        yield make
        for store in made:
            store.stop()


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*command, **variables):
        started.append(Started(command, tmp_path / f"{len(started)}.log", variables))
        return started[-1]

    yield run
    for job in started:
        job.clean_up()


@pytest.fixture
def tierline(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke


@pytest.fixture
def bench(tierline, tiny, tmp_path):
    def invoke(*arguments, command="throughput"):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        own = "--load_format", "dummy", "--report_json", path
        done = tierline("bench", "--model", tiny, command, *own, *arguments)
        done.report = json.loads(path.read_text()) if path.exists() else None
        return done

    return invoke
