"""Quantises a checkpoint. Each format gives a weight's tensors, and what they stand for.

The second comes from code that is not ours, except for GPTQ, which test_formats.py checks apart.
"""

import json
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from torch.nn import functional

_KEPT = "embed", "lm_head", "norm", "router", ".gate.", "_gate.", "vis", "project", "kv_b"


def _largest(weight, rows, columns):
    """In each tile."""
    return functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]


def _compressed(format, level, weight, **arguments):
    weights = QuantizationArgs(**arguments)
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": weights.block_structure,
    }.get(arguments["strategy"], (1, weights.group_size))
    scale = _largest(weight, rows, columns) / level
    state = {"weight": weight, "weight_scale": scale.view(1) if scale.numel() == 1 else scale}
    if not weights.symmetric:
        state["weight_zero_point"] = torch.randint(-2, 2, scale.shape, dtype=torch.int8)
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = overall = torch.tensor([2048.0])
        state["weight_scale"] = (scale * overall).to(torch.float8_e4m3fn).float()
    if format.startswith("mx"):
        state["weight_scale"] = 2 ** scale.log2().ceil()
    compressor = BaseCompressor.get_value_from_registry(format)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    tensors = compressor.compress(state, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"].float()


def compressed(format, level, **arguments):
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return config, partial(_compressed, format, level, **arguments)


def _modelopt(weight):
    tensors, values = FORMATS["nvfp4"][1](weight)
    names = {"weight": "weight_packed", "weight_scale": "weight_scale"}
    renamed = {new: tensors[old] for new, old in names.items()}
    return renamed | {
        "weight_scale_2": 1 / tensors["weight_global_scale"][0],
        "input_scale": torch.ones(()),
    }, values


def _fp8_blocks(weight):
    tensors, values = FORMATS["fp8 by block"][1](weight)
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}, values


def _random_scales(weight, groups, bits):
    return ((1 + torch.rand(groups, len(weight))) * 2 * weight.std() / 2**bits).half()


def _gptq(bits, size, desc_act, sym, is_lowered, weight):
    inputs, middle = weight.shape[1], 1 << bits - 1
    groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // (
        size if size > 0 else inputs
    )
    scales = _random_scales(weight, int(groups.max()) + 1, bits)
    zeros = middle + torch.randint(-1, 2, scales.shape) * (not sym)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2 * middle - 1)
    tensors = {
        "qweight": pack_to_int32((codes - middle).to(torch.int8), bits, packed_dim=0),
        "qzeros": pack_to_int32((zeros - int(is_lowered) - middle).to(torch.int8), bits),
        "scales": scales,
        "g_idx": groups.int(),
    }
    return tensors, ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(bits, size, desc_act=False, sym=False, format="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": desc_act}
    config |= {"sym": sym, "checkpoint_format": format}
    return config, partial(_gptq, bits, size, desc_act, sym, format == "gptq")


def _awq(weight):
    outputs, inputs = weight.shape
    scales = _random_scales(weight, inputs // 32, 4)
    words, zero_words = (
        torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int() for rows in (inputs, len(scales))
    )
    zero_words = zero_words & 0x11111111 | 0x66666666
    codes, zeros = AutoAWQConverter.reverse_awq_order(
        *AutoAWQConverter.unpack_awq(words, zero_words, 4), 4
    )
    values = (
        (codes & 15) - (zeros & 15).repeat_interleave(32, 0)
    ) * scales.float().repeat_interleave(32, 0)
    return {"qweight": words, "qzeros": zero_words, "scales": scales}, values.T


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_FP4, _FP8 = ({"num_bits": bits, "type": "float"} for bits in (4, 8))
FORMATS = {
    "gptq": gptq(4, 32),
    "gptq, act-order": gptq(4, 32, desc_act=True, sym=True),
    "gptq v2, 8 bits, short last group": gptq(8, 48, desc_act=True, format="gptq_v2"),
    "gptq, 3 bits, one group": gptq(3, -1),
    "gptq, 2 bits": gptq(2, 16),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, _awq),
    "w4": compressed("pack-quantized", 7, **_INT4),
    "w4, asymmetric": compressed("pack-quantized", 7, **_INT4, symmetric=False),
    "w6": compressed("pack-quantized", 31, **_INT4 | {"num_bits": 6}, symmetric=False),
    "w8": compressed("pack-quantized", 127, num_bits=8, strategy="channel"),
    "int8": compressed("int-quantized", 127, num_bits=8, strategy="channel", symmetric=False),
    "fp8 by tensor": compressed("float-quantized", 448, **_FP8, strategy="tensor"),
    "fp8 by channel": compressed("float-quantized", 448, **_FP8, strategy="channel"),
    "fp8 by block": compressed(
        "float-quantized", 448, **_FP8, strategy="block", block_structure=[48, 48]
    ),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, _fp8_blocks),
    "mxfp8": compressed("mxfp8-quantized", 448, **_FP8, strategy="group", group_size=32),
    "mxfp4": compressed("mxfp4-pack-quantized", 6, **_FP4, strategy="group", group_size=32),
    "nvfp4": compressed("nvfp4-pack-quantized", 6, **_FP4, strategy="tensor_group", group_size=16),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _modelopt),
}


def write_checkpoint(folder, original, tensors, scheme=None):
    # They may be mapped from the file that is about to be replaced.
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file(copies, folder / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": scheme} if scheme else {}))
    )
    return folder


def quantize(original, parent, format):
    """The folders of the quantised checkpoint, and of the one with its weights in float32."""
    torch.manual_seed(0)
    (scheme, pack), packed, plain = FORMATS[format], {}, load_file(original / "model.safetensors")
    for name, weight in plain.items():
        is_linear = (
            name.endswith(".weight") and weight.ndim == 2 and not any(k in name for k in _KEPT)
        )
        if is_linear and weight.shape[1] % 32 == 0 and len(weight) % 16 == 0:
            tensors, plain[name] = pack(weight)
            packed |= {name.removesuffix("weight") + part: t for part, t in tensors.items()}
        else:
            packed[name] = weight
    return write_checkpoint(parent / "packed", original, packed, scheme), write_checkpoint(
        parent / "plain", original, plain
    )
