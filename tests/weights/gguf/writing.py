"""Writes GGUF files with the gguf package."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers import pre_tokenizers

from tests.checkpoints import CHAT_TEMPLATE, END

TUNED = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"
# Where a block has float16 factors, in the types that the package can only dequantise.
_FACTORS = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0]}
_FACTORS |= {"Q2_K": [80, 82], "Q3_K": [108], "IQ2_XS": [0]}
_SHAPES = {
    "attn_q": (256, 256),
    "attn_k": (128, 256),
    "attn_v": (128, 256),
    "attn_output": (256, 256),
    "ffn_gate": (512, 256),
    "ffn_up": (512, 256),
    "ffn_down": (256, 512),
}


def encoded(values, name):
    """The values in that type or, if the package cannot make it, random blocks of their size."""
    if name not in _FACTORS:
        return gguf.quantize(values, Type[name])
    count, size = gguf.GGML_QUANT_SIZES[Type[name]]
    random = np.random.default_rng(abs(int(values.sum() * 1000)))
    blocks = random.integers(0, 256, (values.size // count, size), np.uint8)
    factors = [random.uniform(0.5, 1, len(blocks)) * 7.5**i for i in range(len(_FACTORS[name]))]
    for _ in "as drawn", "to the values' spread":
        for at, factor in zip(_FACTORS[name], factors, strict=True):
            blocks[:, at : at + 2] = factor.astype(np.float16)[:, None].view(np.uint8)
        factors = np.multiply(factors, values.std() / gguf.dequantize(blocks, Type[name]).std())
    return blocks.reshape(*values.shape[:-1], -1)


def write(path, keys, tensors, dequantized=False, **options):
    """A tensor is a pair of its data and its type. A key may be one of its value and its types."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for name, value in keys.items():
        if name != "general.architecture" and value is not None:
            typed = value if type(value) is tuple else (value, gguf.GGUFValueType.get_type(value))
            writer.add_key_value(name, *typed)
    for name, (data, kind) in tensors.items():
        if dequantized:
            data, kind = gguf.dequantize(data, kind).astype(np.float32), Type.F32
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    reader = gguf.GGUFReader(path)
    fields = (field for name, field in reader.fields.items() if not name.startswith("GGUF."))
    keys = {field.name: (field.contents(), *field.types) for field in fields}
    tensors = {
        tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors
    }
    return keys | {"general.architecture": keys["general.architecture"][0]}, tensors


def tiny_llama(*types, layers=2):
    """Keys and tensors. The matrices take these types in turn, and the vocabulary is bytes."""
    keys = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 1024,
        "llama.embedding_length": 256,
        "llama.attention.head_count": 8,
        "llama.attention.head_count_kv": 4,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [
            *sorted(pre_tokenizers.ByteLevel.alphabet()),
            "<s>",
            "</s>",
            "he",
        ],
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1],
        "tokenizer.ggml.merges": ["h e"],
        "tokenizer.ggml.bos_token_id": END - 1,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in _SHAPES.items()}
    random, tensors = np.random.default_rng(0), {}
    for index, (name, shape) in enumerate(({"token_embd": (259, 256)} | shapes).items()):
        kind, values = types[index % len(types)], random.normal(0, 0.06, shape).astype(np.float32)
        tensors[f"{name}.weight"] = encoded(values, kind), Type[kind]
    norms = [f"blk.{i}.{name}_norm" for i in range(layers) for name in ("attn", "ffn")]
    for name in "output_norm", *norms:
        tensors[f"{name}.weight"] = random.normal(1, 0.1, 256).astype(np.float32), Type.F32
    return keys, tensors
