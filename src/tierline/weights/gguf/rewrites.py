"""Undoes what llama.cpp's converter does to a layer's tensors."""

import math

import numpy as np

from tierline.errors import InputError
from tierline.model.mixers import AttentionSpec, DeltaRuleSpec
from tierline.model.spec import ModelSpec
from tierline.weights.gguf.views import Indices, LogOfNegated, PickedColumns, PickedRows, Reshaped
from tierline.weights.tensor import Tensor

# In these, the two values that RoPE turns together have been made neighbours.
_PAIRED = {"llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid"}
_PAIRED |= {"nemotron_h", "nemotron_h_moe"}
# In these, value heads take turns among the key heads, instead of being grouped by them.
_TILED = {"qwen35", "qwen35moe"}


def restore(tensors: dict[str, Tensor], architecture: str, spec: ModelSpec) -> None:
    for index, layer_spec in enumerate(spec.layers):
        layer, mixer = _Layer(tensors, f"blk.{index}."), layer_spec.mixer
        layer.restore_vectors()
        if isinstance(mixer, AttentionSpec) and architecture in _PAIRED:
            layer.part_pairs(mixer)
        if isinstance(mixer, DeltaRuleSpec) and not mixer.grouped_tensors:
            layer.unfuse(mixer)
            if architecture in _TILED and mixer.key_heads < mixer.query_heads:
                layer.group_value_heads(mixer)


def _widths(spec: DeltaRuleSpec) -> tuple[int, int]:
    """Of the queries and keys together, and of the values."""
    return 2 * spec.key_heads * spec.key_dim, spec.query_heads * spec.value_dim


class _Layer:
    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self._tensors, self._prefix = tensors, prefix

    def restore_vectors(self) -> None:
        for name, view in ("ssm_a", LogOfNegated), ("ssm_norm.weight", Reshaped):
            if tensor := self._tensors.get(self._prefix + name):
                self._tensors[self._prefix + name] = view(tensor, (math.prod(tensor.shape),))

    def part_pairs(self, spec: AttentionSpec) -> None:
        queries, keys = spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        for name, turned, total in [
            ("attn_q", queries, queries),
            ("attn_k", keys, keys),
            ("attn_qkv", queries + keys, queries + 2 * keys),
        ]:
            for full in f"{name}.weight", f"{name}.bias":
                if tensor := self._take(full, total):
                    rows = np.arange(total)
                    rows[:turned] = (
                        rows[:turned].reshape(-1, spec.head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
                    )
                    self._put(full, tensor, rows)

    def unfuse(self, spec: DeltaRuleSpec) -> None:
        (both, values), heads = _widths(spec), spec.query_heads
        if tensor := self._take("attn_qkv_gate.weight", both + 2 * values):
            self._put("attn_qkv.weight", tensor, np.arange(both + values))
            self._put("attn_gate.weight", tensor, np.arange(values) + both + values)
        for name, groups in ("ssm_beta_alpha.weight", 1), ("ssm_ba.weight", spec.key_heads):
            if tensor := self._take(name, 2 * heads):
                rows = np.arange(2 * heads).reshape(groups, 2, -1)
                self._put("ssm_beta.weight", tensor, rows[:, 0].reshape(-1))
                self._put("ssm_alpha.weight", tensor, rows[:, 1].reshape(-1))

    def group_value_heads(self, spec: DeltaRuleSpec) -> None:
        def grouped(size: int, skipped: int = 0) -> Indices:
            tiled = np.arange(spec.query_heads * size).reshape(-1, spec.key_heads, size)
            return np.concatenate([np.arange(skipped), tiled.swapaxes(0, 1).reshape(-1) + skipped])

        both, values = _widths(spec)
        sizes = dict.fromkeys(
            ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), (1, 0)
        )
        sizes |= {
            "attn_gate.weight": (spec.value_dim, 0),
            "attn_qkv.weight": (spec.value_dim, both),
        }
        for name, (size, skipped) in sizes.items():
            if tensor := self._take(name, skipped + spec.query_heads * size):
                self._put(name, tensor, grouped(size, skipped))
        if tensor := self._take(name := "ssm_conv1d.weight", both + values):  # it is read flat
            rows = grouped(spec.value_dim * spec.taps, both * spec.taps)
            self._tensors[self._prefix + name] = PickedRows(tensor, tensor.shape, rows)
        tensor = self._tensors.get(name := f"{self._prefix}ssm_out.weight")
        if tensor and tensor.shape[-1] == values:
            self._tensors[name] = PickedColumns(tensor, tensor.shape, grouped(spec.value_dim))

    def _take(self, name: str, rows: int) -> Tensor | None:
        tensor = self._tensors.pop(self._prefix + name, None)
        if tensor and tensor.shape[0] != rows:
            raise InputError(
                f"{tensor.path}: {self._prefix}{name} has the shape {list(tensor.shape)}, but the"
                f" header calls for {rows} rows"
            )
        return tensor

    def _put(self, name: str, base: Tensor, rows: Indices) -> None:
        self._tensors[self._prefix + name] = PickedRows(base, (len(rows), *base.shape[1:]), rows)
