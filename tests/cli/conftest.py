import json
from types import SimpleNamespace

import pytest

from tierline.cli.main import run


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
