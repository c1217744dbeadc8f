"""Runs steps of full-size models on tensors without values, and compiles each kernel for sm_90.

No value of such a tensor can be read, so a step that gets through never waits for the device. This
is a program of its own because Triton's interpreter, once chosen, holds for the whole process.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu import LLAMA_8B
from tierline.backends.pytorch import backend, sampler, weights
from tierline.backends.pytorch.device import Cpu
from tierline.backends.pytorch.kernels import fused
from tierline.backends.pytorch.warm_up import warm_up_steps
from tierline.config.settings import Settings
from tierline.model.decoder import record
from tierline.model.families import spec_from_config
from tierline.model.parallel.layout import Layout
from tierline.weights.dummy import DummyWeights

DENSE = {**LLAMA_8B, "num_hidden_layers": 2}
MIXTURE = {
    **DENSE,
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# Part of each head turns, and experts are chosen by sigmoids and groups.
GROUPED = {**DENSE, "model_type": "glm4_moe", "n_group": 8, "topk_group": 4}
NO_ROPE = {**DENSE, "model_type": "smollm3", "no_rope_layer_interval": 1}
POST_NORMS = {**DENSE, "model_type": "olmo2"}
# The widest heads that there are, a latent, and each kind of recurrent layer.
WIDE_HEADS = {
    **DENSE,
    "model_type": "gemma4_text",
    "head_dim": 256,
    "hidden_size_per_layer_input": 0,
}
SINKS = {**DENSE, "model_type": "gpt_oss", "num_local_experts": 4, "num_hidden_layers": 1}
LATENT = {**DENSE, "model_type": "deepseek_v3", "num_hidden_layers": 1}
DELTA_RULE = {**DENSE, "model_type": "qwen3_5_text", "num_hidden_layers": 1}
MAMBA = {**DENSE, "model_type": "nemotron_h", "hybrid_override_pattern": "ME"}


class Valueless(Cpu):
    place, kernels = torch.device("meta"), fused

    def upload(self, values):
        return torch.from_numpy(values).to(self.place)

    def new_tiers(self, blocks, host_blocks, block_bytes):
        return torch.empty(blocks, block_bytes, dtype=torch.uint8, device=self.place), None


def run_steps(config, dtype, cache_dtype="auto"):
    program = record(spec_from_config(config, "config"))
    settings = Settings(dtype=dtype, kv_cache_config={"dtype": cache_dtype})
    layout = Layout(1, 1, 1, (len(program.layers),))
    engine = backend.TorchBackend(program, DummyWeights(0, dtype), settings, layout, None)
    engine.load(1)
    engine.allocate(1, 0)
    for plan, draws in warm_up_steps(settings, 4, engine.needs.tables):
        engine.run(plan, [*draws, draws[0]._replace(top_p=1.0), draws[0]._replace(known_token=1)])


def main(dtype):
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = launch(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    backend.open_device = lambda *_: Valueless()
    weights.read_into = lambda *_: None
    sampler.Sampling.outcomes = lambda self: []

    hybrids = WIDE_HEADS, SINKS, LATENT, DELTA_RULE, MAMBA
    for config in (DENSE, MIXTURE, GROUPED, NO_ROPE, POST_NORMS, *hybrids):
        run_steps(config, dtype)
    if dtype == "bfloat16":
        run_steps(DENSE, dtype, "fp8")
    for kernel in compiled.values():
        found = {"shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}
        print(json.dumps({"name": kernel.name, "wgmma": "wgmma" in kernel.asm["ptx"], **found}))


main(*sys.argv[1:])
