"""GPTQ and AWQ, whose tensors have a column for each output."""

import numpy as np

from tierline.model.tensors import Slice
from tierline.weights.bits import kept_bits, recentred, unpacked
from tierline.weights.coding import Coding, Plane, coded_rows
from tierline.weights.numbers import ELEMENT_BYTES, FLOAT_DTYPES, Bytes
from tierline.weights.safetensors.layer import Layer
from tierline.weights.source import Chunks, Quantization
from tierline.weights.tensor import StoredTensor, unpacking_steps

# Where in its word AWQ keeps each of eight outputs.
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
_UNIT = 32  # outputs that fill whole words, at any width


class ColumnTensor:
    def __init__(self, layer: Layer) -> None:
        config, self._layer, self.path = layer.config, layer, layer.codes.path
        self._is_awq = config.quant_method == "awq"
        self._scales = layer.require("scales", *FLOAT_DTYPES)
        self._zeros = layer.require("qzeros", "int32")
        tensors = layer.codes, self._scales, self._zeros
        if layer.codes.dtype != "int32" or any(len(tensor.shape) != 2 for tensor in tensors):
            raise layer.error("should have matrices of int32 in qweight and qzeros")
        groups, outputs = self._scales.shape
        self._bits = bits = 32 * self._zeros.shape[1] // outputs
        if bits not in ((4,) if self._is_awq else (2, 3, 4, 8)):
            raise layer.error(f"has qzeros of {bits} bits for each of its {outputs} outputs")
        words, stored = -(-outputs * bits // 32), layer.codes.shape[0]
        inputs = stored if self._is_awq else stored * 32 // bits
        layer.expect("qweight", layer.codes, stored, words if self._is_awq else outputs)
        layer.expect("qzeros", self._zeros, groups, words)
        self.shape = outputs, inputs
        _, group = layer.tile(self.shape, (outputs, groups))
        is_symmetric = config.sym and not (config.dynamic or self._is_awq)
        self._coding = Coding(
            kept_bits(bits),
            Plane(self._scales.dtype, group),
            zero_points=None if is_symmetric else Plane("int8", group),
            order=layer.order("g_idx", inputs, group),
        )
        self.dtype = Quantization(f"{config.quant_method.upper()} {bits}-bit", self._coding)

    def read(self, part: Slice) -> Chunks:
        rows = range(part.first_row, part.first_row + part.rows)
        planes = [self._by_outputs(self._scales, rows, ELEMENT_BYTES[self._scales.dtype])]
        zeros = self._zero_points(rows)
        if self._coding.zero_points:
            planes.append(zeros)
        elif zeros.any():
            raise self._layer.error("has zero points, though quantization_config says sym")
        if self._is_awq:
            packed, skipped = self._packed_outputs(self._layer.codes, rows)
        else:
            packed, skipped = self._by_outputs(self._layer.codes, rows, 4), 0
        order, done = np.frombuffer(self._coding.order, np.int32), 0
        for count in unpacking_steps(part):
            if self._is_awq:
                codes = self._unpacked_outputs(
                    packed, range(skipped + done, skipped + done + count)
                )
            else:
                words = np.ascontiguousarray(packed[done : done + count]).view(np.uint8)
                codes = recentred(unpacked(words, self._bits, part.columns), self._bits)
            codes = codes.take(order, 1) if len(order) else codes
            yield coded_rows(count, codes, *(p[done : done + count] for p in planes)), self._coding
            done += count

    def _zero_points(self, rows: range) -> Bytes:
        packed, skipped = self._packed_outputs(self._zeros, rows)
        zeros = self._unpacked_outputs(packed, range(skipped, skipped + len(rows)))
        zeros = zeros + np.uint8(self._layer.config.lowers_zero_points)
        zeros &= np.uint8((1 << self._bits) - 1)
        return zeros - np.uint8(1 << self._bits - 1)

    def _by_outputs(self, tensor: StoredTensor, rows: range, size: int) -> Bytes:
        """A row for each of these outputs, of a tensor that has `size` bytes for each."""
        kept = range(rows.start * size, rows.stop * size)
        columns = tensor.read_columns(tensor.shape[0], tensor.shape[1] * size, kept)
        return columns.view(f"u{size}").T

    def _packed_outputs(self, tensor: StoredTensor, rows: range) -> tuple[Bytes, int]:
        """The words that hold these outputs, and how many outputs come before them there."""
        size, unit_bytes = tensor.shape[1] * 4, _UNIT * self._bits // 8
        first, end = rows.start // _UNIT * unit_bytes, -(-rows.stop // _UNIT) * unit_bytes
        kept = range(first, min(size, end))
        return tensor.read_columns(tensor.shape[0], size, kept), rows.start % _UNIT

    def _unpacked_outputs(self, packed: Bytes, rows: range) -> Bytes:
        """A row for each of them."""
        places = np.arange(rows.start, rows.stop)
        if not self._is_awq:
            return unpacked(packed, self._bits, rows.stop).T[places]
        places = places // 8 * 8 + _AWQ_PLACES[places % 8]
        first = rows.start // 8 * 4
        pairs = np.ascontiguousarray(packed[:, first : -(-rows.stop // 8) * 4].T)
        codes: Bytes = pairs[places // 2 - first] >> (places % 2 * 4).astype(np.uint8)[:, None] & 15
        return codes
