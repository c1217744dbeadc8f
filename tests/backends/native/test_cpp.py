"""Builds and runs csrc/tests: under sanitizers, and for other processors under emulation."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
# It would make NumPy use this machine's instructions on an emulated processor.
ENVIRONMENT.pop("OPENBLAS_CORETYPE", None)

pytestmark = pytest.mark.timeout(900)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulation starts from x86-64")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        reason = f"needs {', '.join(missing)} (Debian: qemu-user g++-aarch64-linux-gnu)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def build(name, *options):
    folder = ROOT / "build" / name
    run("cmake", "-S", ROOT, "-B", folder, "-GNinja", "-DTIERLINE_WERROR=ON", *options)
    run("nice", "cmake", "--build", folder)
    return folder / "native_tests"


def digest(output):
    return re.search(r"^digest (\w+)$", output, re.MULTILINE)[1]


def sanitized(widest):
    options = "-DTIERLINE_SANITIZE=address,undefined", "-DCMAKE_CXX_FLAGS=-Og"
    return build("address", *options, f"-DTIERLINE_WIDEST={widest}")


@pytest.mark.parametrize("widest", [256, pytest.param(512, marks=pytest.mark.large)])
def test_under_address_and_undefined_behaviour_sanitizers(widest):
    """Every target compiles the same kernels, and AVX-512's take half of the build's time."""
    assert "ok every_target_gives_the_scalar_bits" in run(sanitized(widest))


@pytest.mark.skipif(sys.platform != "linux", reason="uses setarch")
def test_under_the_thread_sanitizer():
    # Threads divide the work in the same way for every target.
    binary = build(
        "thread", "-DTIERLINE_SANITIZE=thread", "-DTIERLINE_WIDEST=0", "-DCMAKE_CXX_FLAGS=-Og"
    )
    # Older sanitizer runtimes cannot cope with today's address randomisation.
    assert "ok threads_change_no_bit" in run("setarch", platform.machine(), "-R", binary, "threads")


@on_x86
@pytest.mark.large
def test_neon_gives_the_bits_of_x86():
    require("qemu-aarch64", "aarch64-linux-gnu-g++")
    binary = build(
        "arm",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"
    targets = ["neon_i8mm", "neon_dot", "neon", "scalar"]
    output = run(*emulator, "max,sve=off", binary)
    assert re.findall(r"^target (\w+)", output, re.MULTILINE) == targets
    assert digest(output) == digest(run(sanitized(256), "scalar_bits"))
    for processor, fastest in ("neoverse-n1", 1), ("cortex-a72", 2):
        older = run(*emulator, processor, binary, "probe")
        assert re.findall(r"^target (\w+)", older, re.MULTILINE) == targets[fastest:]


@on_x86
@pytest.mark.parametrize(
    ("processor", "target", "precision"),
    [("Nehalem", "scalar", "full"), ("Haswell", "avx2", "half")],
)
def test_the_installed_extension_runs_on_older_processors(tiny, processor, target, precision):
    require("qemu-x86_64")
    script = (
        "import sys, tierline\n"
        "llm = tierline.LLM(sys.argv[1], load_format='dummy', quantization='int4',"
        f" compute_precision='{precision}')\n"
        "[result] = llm.generate('Hello', tierline.SamplingParams(seed=1, logprobs=2))\n"
        "print(llm.settings.kernel_target, result.outputs)"
    )
    command = sys.executable, "-c", script, tiny
    chosen, outputs = run("qemu-x86_64", "-cpu", processor, *command).split(" ", 1)
    assert chosen == target
    assert outputs == run(*command).split(" ", 1)[1]
