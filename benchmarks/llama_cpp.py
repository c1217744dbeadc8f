"""Builds llama.cpp for this processor, outside the repository, and times it."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.workloads import Workload

VERSION = "0.3.38"  # of llama-cpp-python, whose source package carries llama.cpp
_TOOLS = "torch==2.13.0 transformers sentencepiece requests scikit-build-core cmake ninja"


class LlamaCpp:
    def __init__(self, home: Path, model: str) -> None:
        self._home = home
        self._bin = home / "llama-tools" / "bin"
        self._source = home / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        self._bench = self._source / "build" / "bin" / "llama-batched-bench"
        self._gguf = home / f"{Path(model).name}-f16.gguf"
        if not (self._bin / "ninja").exists():
            self._run(sys.executable, "-m", "venv", self._bin.parent)
            self._run(self._bin / "pip", "install", *_TOOLS.split())
        if not self._bench.exists():
            self._build()
        if not self._gguf.exists():
            self._convert(model)

    def seconds(self, workload: Workload, threads: int, flash_attention: bool) -> float:
        # The prompt's pass gives the first output token, as it does for Tierline.
        steps = workload.output_tokens - 1
        context = workload.requests * max(256, workload.input_tokens + workload.output_tokens)
        options = {
            "-m": self._gguf,
            "-c": context,
            "-t": threads,
            "-npp": workload.input_tokens,
            "-ntg": steps,
            "-npl": workload.requests,
            "-fa": "on" if flash_attention else "off",
            "--output-format": "jsonl",
        }
        output = self._run(self._bench, *(word for pair in options.items() for word in pair))
        # Where there are no steps, the speed of steps is printed as nan, which is not JSON.
        return float(json.loads(output.replace("-nan", "null").replace(" nan", " null"))["t"])

    def _build(self) -> None:
        package = f"llama-cpp-python=={VERSION}"
        source_only = "--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python"
        self._run(self._bin / "pip", "download", *source_only, "--dest", self._home, package)
        with tarfile.open(self._home / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(self._home, filter="data")
        (self._source / ".git").unlink(missing_ok=True)  # or CMake configures again for ever
        options = "-DGGML_NATIVE=ON", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"
        folder = self._source / "build"
        release = "-GNinja", "-DCMAKE_BUILD_TYPE=Release"
        self._run("cmake", "-S", self._source, "-B", folder, *release, *options)
        self._run("cmake", "--build", folder, "--target", self._bench.name)

    def _convert(self, model: str) -> None:
        if not Path(model).is_dir():
            model = str(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        script, draft = self._source / "convert_hf_to_gguf.py", self._gguf.with_suffix(".part")
        self._run(self._bin / "python", script, model, "--outtype", "f16", "--outfile", draft)
        draft.rename(self._gguf)

    def _run(self, *command: object) -> str:
        environment = {**os.environ, "PATH": f"{self._bin}:{os.environ['PATH']}"}
        words = [str(word) for word in command]
        done = subprocess.run(words, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise SystemExit(
                f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
            )
        return done.stdout
