import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.peers.environment import DEFAULT_HOME
from benchmarks.peers.llama_cpp import llama_cpp_source


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of its source, which is downloaded once."""
    return llama_cpp_source(DEFAULT_HOME)


@pytest.fixture(scope="session")
def convert(llama_cpp):
    def run(jobs):
        command = sys.executable, Path(__file__).with_name("convert.py"), llama_cpp
        done = subprocess.run(
            [*command, json.dumps(jobs, default=str)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]

    return run
