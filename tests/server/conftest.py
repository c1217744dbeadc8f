import pytest
from tokenizers import Tokenizer

from tests.checkpoints import write_config, write_tokenizer
from tests.cluster.processes import Started
from tests.server.running import KEYS, WHOLE_CALL, Server, serve


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """Its context is long enough that no test waits for the end of it."""
    folder = tmp_path_factory.mktemp("served")
    write_tokenizer(write_config(folder, max_position_embeddings=1 << 17))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([WHOLE_CALL])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def server(served_model, tmp_path_factory):
    job = Started(serve(served_model), tmp_path_factory.mktemp("server") / "log", {})
    try:
        yield Server(job)
        assert "Traceback" not in job.output and "failed" not in job.output
    finally:
        job.clean_up()


@pytest.fixture(scope="session")
def agent(scripted, tmp_path_factory):
    """Serves the scripted model, to two keys."""
    flags = "--load-format=auto", "--api-key", *KEYS
    flags += "--root-path=llm/", "--response-store-size=64KiB", "--block-size=16"
    job = Started(serve(scripted, *flags), tmp_path_factory.mktemp("agent") / "log", {})
    try:
        yield Server(job, KEYS[0])
        assert "Traceback" not in job.output and "A request failed" not in job.output
    finally:
        job.clean_up()


@pytest.fixture
def own_server(served_model, start):
    def run(*flags, launcher=(), key=None, **variables):
        return Server(start(*launcher, *serve(served_model, *flags), **variables), key)

    return run
