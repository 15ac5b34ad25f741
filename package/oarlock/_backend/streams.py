"""Random bits that depend on a name alone, on every machine and in every release."""

import hashlib

import numpy as np

from oarlock._dtypes import Array

#: Jobs up to this size take all their bits from `words` and run in NumPy, with nothing to compile.
#: Orders are promised across releases, so the number can never change.
SMALL = 4096

_WORD = np.dtype("<u8")


def name(seed: int, number: int) -> bytes:
    """Name one of the streams of a seed. No two pairs share a name, as sums of the two would."""
    return b"%d %d" % (seed, number)


def words(stream: bytes, count: int) -> Array:
    """Return the first ``count`` 64-bit words of a stream, read-only."""
    return np.frombuffer(hashlib.shake_128(stream).digest(8 * count), _WORD)
