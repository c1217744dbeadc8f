"""Names a block by everything that its keys and values depend on."""

import hashlib
import sys
from array import array


def _digest(*fields: tuple[bytes, bytes]) -> bytes:
    # Tags and lengths keep two different lists of fields from ever giving the same bytes.
    parts = (tag + len(value).to_bytes(8, "little") + value for tag, value in fields)
    return hashlib.sha256(b"".join(parts)).digest()


def extend_keys(keys: list[bytes], tokens: "array[int]", block_tokens: int) -> None:
    """Appends the key of each further full block. A key covers all the tokens before it too."""
    for index in range(len(keys), len(tokens) // block_tokens):
        block = tokens[index * block_tokens : (index + 1) * block_tokens]
        if sys.byteorder == "big":
            block.byteswap()
        keys.append(_digest((b"P", keys[-1] if keys else b""), (b"T", block.tobytes())))
