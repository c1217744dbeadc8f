"""Seeded random weights, for measuring a model of which there is only a config.json."""

import zlib

import numpy as np

from tierline.model.tensors import Slice
from tierline.weights.source import Chunks, chunk_rows


class DummyWeights:
    """A value depends on the seed, the tensor's name and its place, and not on how it is read."""

    def __init__(self, seed: int, dtype: str) -> None:
        self._seed = seed
        self._dtype = dtype

    def dtype_of(self, part: Slice) -> str:
        return self._dtype

    def quantization_of(self, part: Slice) -> None:
        return None

    def read(self, part: Slice) -> Chunks:
        draws_per_row = -(-part.columns // 4)  # a draw has 64 bits, and a value takes 16
        generator = np.random.PCG64([self._seed, zlib.crc32(part.name.encode())])
        generator.advance(part.first_row * draws_per_row)
        # A matrix keeps the variance of its input; norms stay near 1 and biases near 0.
        spread = 0.1 if part.is_vector else (3 / part.columns) ** 0.5
        for rows in chunk_rows(part, 4 * part.columns):
            bits = generator.random_raw(rows * draws_per_row).view(np.int16).reshape(rows, -1)
            values = bits[:, : part.columns] * np.float32(spread / 32768)
            if part.name.endswith("norm.weight"):
                values += 1
            yield values.reshape(-1).view(np.uint8), "float32"
