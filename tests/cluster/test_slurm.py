"""The generated script under a real Slurm, where one is installed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.processes import BIN, bench, endless

CLUSTER = Path(__file__).parents[2] / "scripts/local_slurm.sh"
# `sbatch --wait` looks only every half minute.
SUBMIT_AND_WAIT = """
job=$(sbatch --parsable "$@")
while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
scontrol show job "$job" | grep -q JobState=COMPLETED
"""

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))),
    reason="needs root and Slurm (Debian: slurm-wlm munge iproute2)",
)


@pytest.fixture
def submit(start, tmp_path):
    def run(ranks, command, without=""):
        shape = "--nodes=2", f"--ranks-per-node={ranks}", "--cpus-per-rank=1", "--memory=4GiB"
        script = subprocess.check_output(
            [BIN / "tierline", "deploy", "slurm", *shape, *command], text=True
        )
        (tmp_path / "job.sh").write_text(script.replace(without, ""))
        log = "--open-mode=append", f"--output={tmp_path / '0.log'}"
        # With no zeros in new memory, MPICH's addresses are at their longest.
        variables = {"UCX_TLS": None, "MALLOC_PERTURB_": 85}
        return start(CLUSTER, "sh", "-ec", SUBMIT_AND_WAIT, "sh", *log, "job.sh", **variables)

    return run


def test_two_nodes_of_four_ranks(submit, start, tiny, tmp_path):
    job = submit(4, bench(tiny, "--tp=4", "--pp=2", "--report_json=eight.json"))
    assert job.wait() == 0, job.output
    assert start(*bench(tiny, "--report_json=one.json")).wait() == 0
    one, eight = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "eight"))
    assert eight["output_digest"] == one["output_digest"]
    assert [rank["host"] for rank in eight["ranks"]] == ["node1"] * 4 + ["node2"] * 4


@pytest.mark.parametrize("without", ["", "--kill-on-bad-exit=1"])
def test_a_killed_rank_ends_the_job(submit, tiny, without):
    job = submit(2, endless(tiny, "--tp=4"), without).wait_for("Loaded")
    job.rank(3).kill()
    assert job.leaves_no_orphans("python")
    assert job.wait() != 0
    assert "Error: rank 3 on node2 was killed by signal 9" in job.output
