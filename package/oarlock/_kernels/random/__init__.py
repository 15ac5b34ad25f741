"""Random bits, orders and weighted draws."""

import hashlib

import numpy as np

from oarlock._dtypes import Array

_WORD = np.dtype("<u8")


def first_word(stream: bytes) -> int:
    """Return the first of `words`, sooner."""
    return int.from_bytes(hashlib.shake_128(stream).digest(8), "little")


def words(stream: bytes, count: int) -> Array:
    """Return the first ``count`` 64-bit words of a stream, read-only."""
    return np.frombuffer(hashlib.shake_128(stream).digest(8 * count), _WORD)
