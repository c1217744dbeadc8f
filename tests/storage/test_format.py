"""A folder that version 1 wrote keeps giving hits. Never regenerate the fixture."""

import hashlib
import shutil
import struct
from pathlib import Path

from blake3 import blake3

from tests.storage.folders import block_files

FIXTURE = Path(__file__).parent / "version-1"
PROMPT = list(range(9))
SETTINGS = {
    "model": FIXTURE / "model",
    "load_format": "auto",
    "cache": {"tokens_per_block": 4},
    "call": {"cache_salt": "fixture"},
}


def test_it_hits_and_equals_what_is_written_today(session, path):
    cold = session(PROMPT, **SETTINGS)
    written = {file.name: file.read_bytes() for file in block_files(path)}
    assert written == {file.name: file.read_bytes() for file in block_files(FIXTURE)}
    shutil.rmtree(path)
    shutil.copytree(FIXTURE / "cache", path)
    warm = session(PROMPT, **SETTINGS)
    assert (warm.cached, warm.outputs, warm.disk.errors) == ([8], cold.outputs, 0)


def test_the_files_are_as_the_docs_describe():
    keys = set()
    for file in block_files(FIXTURE):
        content = file.read_bytes()
        magic, version, length, namespace, key = struct.unpack("<8sQQ8s32s", content[:64])
        assert (magic, version, length) == (b"TIERLINE", 1, len(content) - 96)
        assert file.name == f"{namespace.hex()}-{key.hex()}.kv"
        assert content[64:96] == blake3(content[:64] + content[96:]).digest()
        keys.add(key)
    tokens = b"T" + struct.pack("<Q4i", 16, *PROMPT[4:8])
    children = {hashlib.sha256(b"P" + struct.pack("<Q", 32) + k + tokens).digest() for k in keys}
    assert len(keys) == 3
    assert len(children & keys) == 1
