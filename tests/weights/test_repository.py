"""The real hub client, against a hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tierline import LLM, InputError

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one gated model, at the tag v1."""

    def do_GET(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        path = self.server.folder / filename
        self.server.seen.append(filename)
        status, code, body = 200, "", b""
        if name != "org/model":
            status, code = 404, "RepoNotFound"
        elif self.headers["Authorization"] != "Bearer secret":
            status, code = 401, "GatedRepo"
        elif revision not in ("v1", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif not path.is_file():
            status, code = 404, "EntryNotFound"
        else:
            body = path.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.seen = checkpoint, []
    threading.Thread(target=server.serve_forever).start()

    def generate(*arguments, model="org/model", revision="v1", **variables):
        environment = {
            **os.environ,
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home" / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "secret",
            **variables,
        }
        command = [
            sys.executable,
            "-m",
            "tierline",
            "generate",
            "Hi",
            "-m",
            model,
            "--revision",
            revision,
        ]
        return subprocess.run(
            [*command, *arguments], env=environment, capture_output=True, text=True
        )

    server.generate = generate
    yield server
    server.shutdown()
    server.server_close()


def test_a_revision_downloads_with_the_token_and_then_runs_offline(hub):
    online = hub.generate()
    assert online.returncode == 0, online.stderr
    hub.seen.clear()
    offline = hub.generate(HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stdout, hub.seen) == (0, online.stdout, [])


def test_dummy_weights_download_none(hub, tmp_path):
    assert (
        hub.generate("--load_format=dummy", f"--set=download_dir={tmp_path}/here").returncode == 0
    )
    assert "model.safetensors" not in hub.seen
    assert list(tmp_path.glob("here/**/config.json"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"HF_TOKEN": ""}, "gated. Accept its licence, and set HF_TOKEN"),
        ({"model": "org/other"}, "no such folder or model"),
        ({"revision": "v2"}, "no revision 'v2'"),
        ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, given, message):
    done = hub.generate(**given)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_tokenizer_has_a_revision_of_its_own(hub):
    assert "no revision 'v2'" in hub.generate("--set=tokenizer_revision=v2").stderr


def test_local_paths_never_reach_the_hub(checkpoint):
    with pytest.raises(InputError, match="there is no folder"):
        LLM(checkpoint / "missing")
    with pytest.raises(InputError, match="is a file; give the folder"):
        LLM(checkpoint / "config.json")
