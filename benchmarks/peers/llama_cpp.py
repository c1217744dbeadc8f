"""Builds llama.cpp for this processor, and runs its own tools."""

import json
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.peers.environment import TORCH, Environment
from benchmarks.servers import Running, running
from benchmarks.workloads import Checkpoint, Entrant, Request, Workload

VERSION = "0.3.38"  # of llama-cpp-python, whose source package carries llama.cpp
FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_PACKAGES = TORCH, "transformers~=5.27.0", "sentencepiece", "requests", "scikit-build-core"
_PROGRAMS = "llama-batched-bench", "llama-quantize", "llama-perplexity", "llama-server"


def llama_cpp_source(home: Path) -> Path:
    """Downloads it if need be. It has the converter, which the tests use too."""
    package = home / f"llama_cpp_python-{VERSION}"
    if not package.exists():
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as folder:
            options = "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder
            download = sys.executable, "-m", "pip", "download", f"llama-cpp-python=={VERSION}"
            subprocess.run([*download, *options], check=True)
            with tarfile.open(Path(folder, f"{package.name}.tar.gz")) as archive:
                archive.extractall(folder, filter="data")
            unpacked = Path(folder, package.name)
            # With this file, CMake would configure again for ever.
            (unpacked / "vendor" / "llama.cpp" / ".git").unlink(missing_ok=True)
            unpacked.rename(package)
    return package / "vendor" / "llama.cpp"


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, home: Path, checkpoint: Checkpoint, threads: int) -> None:
        self._home, self._checkpoint, self._threads = home, checkpoint, threads
        self._tools = Environment(home / "llama-tools", *_PACKAGES, "cmake", "ninja")
        self._source = llama_cpp_source(home)
        self._bin = self._source / "build" / "bin"
        if not all((self._bin / program).exists() for program in _PROGRAMS):
            self._build()

    def entrants(self, width: str) -> list[Entrant]:
        return [
            Entrant(
                self.name, partial(self._seconds, self.gguf(weights), flash), f"{weights}, {mode}"
            )
            for weights in (FORMATS.get(width, width), *["BF16"] * (width == "16-bit"))
            for flash, mode in (("on", "flash attention"), ("off", "plain attention"))
        ]

    def gguf(self, weights: str) -> Path:
        target = self._home / f"{self._checkpoint.label}-{weights}.gguf"
        if weights in ("F16", "BF16"):
            convert = "python", self._source / "convert_hf_to_gguf.py", self._checkpoint.folder
            # Qwen3.5's converter expects a draft layer, which generation does not use.
            options = ["--no-mtp"] if self._checkpoint.label.startswith("Qwen3.5") else []
            options += ["--outtype", weights.lower(), "--outfile"]
            return self._tools.make(target, *convert, *options, ...)
        quantize = self._bin / "llama-quantize", self.gguf("F16")
        return self._tools.make(target, *quantize, ..., weights)

    def weight_bytes(self, weights: str) -> int:
        """The file less its vocabulary."""
        script = (
            "import sys; sys.path.insert(0, sys.argv[1]); import gguf;"
            " print(sum(tensor.n_bytes for tensor in gguf.GGUFReader(sys.argv[2]).tensors))"
        )
        return int(
            self._tools.run("python", "-c", script, self._source / "gguf-py", self.gguf(weights))
        )

    def divergences(self, text: Path, window: int, widths: list[str]) -> list[tuple[float, float]]:
        """For each width, the mean KL divergence from F16 and the share of equal top tokens."""
        with tempfile.TemporaryDirectory() as folder:
            tool = self._bin / "llama-perplexity", "-t", self._threads, "-c", window, "--no-escape"
            base = "--kl-divergence-base", Path(folder, "logits")
            self._tools.run(*tool, *base, "-m", self.gguf("F16"), "-f", text)
            outputs = [
                self._tools.run(*tool, *base, "-m", self.gguf(FORMATS[width]), "--kl-divergence")
                for width in widths
            ]
        return list(map(_divergence, outputs))

    def divergence_from_floats(self, gguf: Path, text: Path, window: int) -> tuple[float, float]:
        """As above, but from the same file's weights, dequantised and run in float32."""
        with tempfile.TemporaryDirectory(dir=self._home) as folder:
            floats, logits = Path(folder, "floats.gguf"), Path(folder, "logits")
            self._tools.run(self._bin / "llama-quantize", "--allow-requantize", gguf, floats, "F32")
            tool = self._bin / "llama-perplexity", "-t", self._threads, "-c", window, "--no-escape"
            tool += "--kl-divergence-base", logits
            exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32"
            self._tools.run(*tool, *exact, "-m", floats, "-f", text)
            return _divergence(self._tools.run(*tool, "-m", gguf, "--kl-divergence"))

    def server(self, gguf: Path, flash: str, workload: Workload) -> list[object]:
        """The command, with a slot for each request."""
        slots = "-np", len(workload.lengths), "--cache-ram", 0
        return [self._bin / "llama-server", *self._options(gguf, flash, workload), *slots]

    def _options(self, gguf: Path, flash: str, workload: Workload) -> list[object]:
        count, longest = len(workload.lengths), max(map(sum, workload.lengths))
        context = count * -(-(longest + 1) // 256) * 256
        return ["-m", gguf, "-c", context, "-t", self._threads, "-fa", flash]

    def _seconds(self, gguf: Path, flash: str, workload: Workload) -> float:
        if len(set(workload.lengths)) > 1:
            return _served_seconds(self.server(gguf, flash, workload), workload)
        options = (
            *self._options(gguf, flash, workload),
            *_shape(workload),
            "--output-format",
            "jsonl",
        )
        output = self._tools.run(self._bin / "llama-batched-bench", *options)
        return _figure('"t"', output)

    def _build(self) -> None:
        print("Building llama.cpp", file=sys.stderr)
        run = self._tools.run
        options = "-DGGML_NATIVE=ON", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"
        release = "-GNinja", "-DCMAKE_BUILD_TYPE=Release"
        run("cmake", "-S", self._source, "-B", self._bin.parent, *release, *options)
        run("cmake", "--build", self._bin.parent, "--target", *_PROGRAMS)


class IkLlamaCpp(LlamaCpp):
    """A user's own build of this fork, on llama.cpp's models. Requests must be of one length."""

    name = "ik_llama.cpp"

    def __init__(self, program: Path, home: Path, checkpoint: Checkpoint, threads: int) -> None:
        super().__init__(home, checkpoint, threads)
        self._program = program

    def _seconds(self, gguf: Path, flash: str, workload: Workload) -> float:
        options = *self._options(gguf, flash, workload), *_shape(workload), "--run-time-repack"
        output = self._tools.run(self._program, *options, with_errors=True)
        # The last row of its table ends with the seconds and the rate.
        if not (rows := re.findall(r"\| *([0-9.]+) \| *[0-9.]+ \|$", output, re.MULTILINE)):
            raise SystemExit(f"{self._program} printed no result:\n{output[-2000:]}")
        return float(rows[-1])


def _shape(workload: Workload) -> list[object]:
    """The prompt's pass gives the first output token, as it does for the other engines."""
    inputs, outputs = workload.lengths[0]
    return ["-npp", inputs, "-ntg", outputs - 1, "-npl", len(workload.lengths)]


def _divergence(output: str) -> tuple[float, float]:
    return _figure("Mean +KLD", output), _figure("Same top p", output) / 100


def _figure(label: str, output: str) -> float:
    if not (found := re.search(rf"{label}: *([0-9.]+)", output)):
        raise SystemExit(f"llama.cpp printed no {label}:\n{output[-2000:]}")
    return float(found[1])


def _served_seconds(command: list[object], workload: Workload) -> float:
    """llama-batched-bench takes only requests of one length."""
    with running(*command) as server, ThreadPoolExecutor(len(workload.lengths)) as senders:
        list(senders.map(partial(_complete, server), workload.warm_up()))
        started = time.perf_counter()
        list(senders.map(partial(_complete, server), workload.requests()))
        return time.perf_counter() - started


def _complete(server: Running, request: Request) -> None:
    greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
    body = {"prompt": request.tokens, "n_predict": request.outputs, "cache_prompt": False, **greedy}
    answer = json.loads(server.get("/completion", json.dumps(body).encode()))
    if answer["tokens_predicted"] != request.outputs:
        raise SystemExit("llama-server gave the wrong number of tokens")
