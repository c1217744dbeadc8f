"""Starts jobs as users do, and keeps track of every process that they start in turn."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
MPIEXEC = [BIN / "mpiexec", "-localhost", "127.0.0.1"]
_MARK = "TIERLINE_TEST_JOB"


def bench(model, *flags):
    return ["tierline", "bench", "-m", model, "throughput", "--load_format=dummy", *flags]


def endless(model, *flags):
    return bench(model, "--num_requests=20000", "--concurrency=2", "--warmup=0", *flags)


class Started:
    def __init__(self, command, log, variables):
        self._mark, self._log = uuid.uuid4().hex, log
        path = f"{BIN}:{os.environ['PATH']}"
        own = {**os.environ, "PATH": path, "UCX_TLS": "self,sm", _MARK: self._mark, **variables}
        own["SPT_NOENV"] = "1"  # or a router, in renaming its process, would overwrite the mark
        with log.open("a") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={name: str(value) for name, value in own.items() if value is not None},
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait(self, seconds=120):
        return self.process.wait(seconds)

    def wait_for(self, text, seconds=120):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.process.poll() is not None
            if text in self.output:
                return self
            assert not ended and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def family(self, containing=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark and containing in " ".join(
                    process.cmdline()
                ):
                    found.append(process)
        return found

    def rank(self, number):
        ranks = self.family("tierline.runtime.workers.worker")
        return next(process for process in ranks if process.environ()["PMI_RANK"] == str(number))

    def leaves_no_orphans(self, containing=""):
        deadline = time.monotonic() + 10
        while self.family(containing) and time.monotonic() < deadline:
            time.sleep(0.1)
        return not self.family(containing)

    def clean_up(self):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
