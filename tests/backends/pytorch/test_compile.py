import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from triton.runtime import KernelInterface

from tierline.backends.pytorch.kernels import attention, experts, rowwise

SHARED_BYTES = 99 << 10  # what a program gets on the smallest GPUs of capability 8 and later


@pytest.mark.timeout(600)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.large)])
def test_every_kernel_compiles_for_sm_90_and_no_step_reads_from_the_device(tmp_path, dtype):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    options = {"cwd": Path(__file__).parents[3], "env": environment, "stdout": subprocess.PIPE}
    command = "nice", sys.executable, "-m", "tests.backends.pytorch.compile_step"
    lines = subprocess.run([*command, dtype], check=True, **options).stdout.splitlines()
    kernels = list(map(json.loads, lines))
    assert {kernel["name"] for kernel in kernels} == {"_route", "_convolve", "_recur"} | {
        name
        for module in (attention, experts, rowwise)
        for name, value in vars(module).items()
        if isinstance(value, KernelInterface) and name.startswith("_")
    }
    assert all(kernel["cubin"] and kernel["shared"] <= SHARED_BYTES for kernel in kernels), kernels
    if dtype == "bfloat16":
        assert {kernel["name"] for kernel in kernels if kernel["wgmma"]} == {"_attend", "_multiply"}
