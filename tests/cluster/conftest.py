import pytest

from tests.cluster.processes import Started


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*command, **variables):
        started.append(Started(command, tmp_path / f"{len(started)}.log", variables))
        return started[-1]

    yield run
    for job in started:
        job.clean_up()
