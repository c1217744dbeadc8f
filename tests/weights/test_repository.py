"""The real hub client, against a hub on loopback."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.weights.gguf.writing import tiny_llama, write
from tierline import LLM, InputError
from tierline.config.settings import Settings
from tierline.runtime.model_info import ModelInfo

COMMIT = "a" * 40
DROP = "drop the connection"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


class Hub(BaseHTTPRequestHandler):
    """Serves one gated model, at the tag v1. A file's `faults` are its next answers."""

    def do_GET(self):
        is_listing = self.path.startswith("/api/models/")
        request = self.path.partition("?")[0].removeprefix("/api/models")
        name, _, rest = request[1:].partition("/tree/" if is_listing else "/resolve/")
        revision, _, filename = rest.partition("/")
        path = self.server.folder / filename
        self.server.seen.append(filename)
        status, code, body = 200, "", b""
        fault = next(self.server.faults.get(filename, iter(())), None)
        if fault == DROP:
            return
        if fault:
            status = fault
        elif name != "org/model":
            status, code = 404, "RepoNotFound"
        elif self.headers["Authorization"] != "Bearer secret":
            status, code = 401, "GatedRepo"
        elif revision not in ("v1", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif is_listing:
            names = (str(file.relative_to(path)) for file in path.rglob("*.*"))
            body = json.dumps(
                [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names]
            ).encode()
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
    server.folder, server.seen, server.faults = checkpoint, [], {}
    threading.Thread(target=server.serve_forever, args=[0.01]).start()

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


@pytest.fixture
def load(hub, tmp_path, monkeypatch):
    """Reads the model's small files in this process, where retries do not wait."""
    address = f"http://127.0.0.1:{hub.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("HOME", str(tmp_path))
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / TOOL_USE).write_text("for tools")
    return lambda: ModelInfo(Settings(model="org/model", revision="v1", download_dir="~/models"))


def assert_whole(info):
    assert 7 in info.end_tokens
    assert info.tokenizer.chat_template.source(with_tools=True) == "for tools"


@pytest.mark.parametrize(
    ("filename", "fault"),
    [
        *(("generation_config.json", fault) for fault in (429, 500, 503, DROP)),
        *((name, 503) for name in ("tokenizer.json", "chat_template.jinja", TOOL_USE)),
    ],
)
def test_a_fault_is_retried_and_is_then_an_error(hub, load, filename, fault):
    hub.faults[filename] = itertools.repeat(fault)
    for _ in "nothing cached", "the earlier files cached":
        hub.seen.clear()
        with pytest.raises(InputError, match=f"asking for {filename} gave .*Try again"):
            load()
        assert hub.seen.count(filename) > 2
    hub.faults[filename] = iter([fault] * 3)
    assert_whole(load())


def test_only_a_404_means_absent(hub, load):
    hub.faults["generation_config.json"] = itertools.repeat(403)
    with pytest.raises(InputError, match=r"generation_config\.json gave 403"):
        load()
    hub.faults["generation_config.json"] = itertools.repeat(404)  # as a mirror says it
    assert 7 not in load().end_tokens


def test_a_hub_that_vanishes_amid_a_download_is_an_error(hub, load):
    hub.faults["config.json"] = itertools.chain([None, None], itertools.repeat(DROP))
    hub.faults["tokenizer.json"] = itertools.repeat(DROP)
    with pytest.raises(InputError, match=r"asking for tokenizer\.json"):
        load()


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("absence_is_recorded", [True, False])
def test_a_downloaded_model_loads_without_the_hub(
    hub, load, tmp_path, monkeypatch, caplog, is_declared, absence_is_recorded
):
    load()
    if not absence_is_recorded:  # as after `hf download`
        shutil.rmtree(tmp_path / "models" / "models--org--model" / ".no_exist")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_declared)
    hub.faults["config.json"] = itertools.repeat(DROP)
    hub.seen.clear()
    assert_whole(load())
    assert set(hub.seen) <= {"config.json"}
    assert caplog.text.count("taken to be absent") == (0 if absence_is_recorded else 1)


def test_a_broken_link_is_not_an_absent_file(checkpoint):
    (checkpoint / "generation_config.json").unlink()
    (checkpoint / "generation_config.json").symlink_to("../blobs/gone")
    with pytest.raises(InputError, match=r"cannot read .*generation_config\.json"):
        LLM(checkpoint)


def test_a_revision_downloads_with_the_token_and_then_runs_offline(hub):
    online = hub.generate()
    assert online.returncode == 0, online.stderr
    hub.seen.clear()
    offline = hub.generate(HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stdout, hub.seen) == (0, online.stdout, [])


def test_a_label_downloads_only_its_gguf_files_and_then_runs_offline(hub):
    shutil.rmtree(hub.folder)
    (hub.folder / "large").mkdir(parents=True)
    write(hub.folder / "m-Q4_K_M.gguf", *tiny_llama("Q4_K", layers=1))
    write(hub.folder / "large" / "m-Q8_0.gguf", *tiny_llama("Q8_0", layers=1), split_max_tensors=6)
    for model, files in [
        ("org/model:q8_0", {f"large/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)}),
        ("org/model", {"m-Q4_K_M.gguf"}),
    ]:
        hub.seen.clear()
        online = hub.generate("--seed=1", model=model)
        assert online.returncode == 0, online.stderr
        assert {name for name in hub.seen if name.endswith("gguf")} == files
        offline = hub.generate("--seed=1", model=model, HF_HUB_OFFLINE="1")
        assert (offline.returncode, offline.stdout) == (0, online.stdout), offline.stderr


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
