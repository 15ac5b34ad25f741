"""Random bits and orders that depend on a name alone, on every machine and in every release."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from oarlock._dtypes import Array
from oarlock._kernels.random import words as words
from oarlock._runtime import lazy

#: Jobs up to this size take all their bits from `words` and run in NumPy, with nothing to compile.
#: Orders are promised across releases, so the number can never change.
SMALL = 2048

#: Gives the entries ``start`` to ``stop`` of a sequence as int64, without making those before.
Reader: TypeAlias = Callable[[int, int], Array]

_POSITIONS = np.arange(SMALL, dtype=np.int64)
_POSITION_BITS, _RANDOM_BITS = np.array(SMALL - 1, np.int64), np.array(-SMALL, np.int64)


def name(seed: int, number: int) -> bytes:
    """Name one of the streams of a seed. No two pairs share a name, as sums of the two would."""
    return b"%d %d" % (seed, number)


def slices(entries: Array) -> Reader:
    """Return a reader of entries that are already made."""
    return lambda start, stop: entries[start:stop]


def bits(stream: bytes, count: int) -> Reader:
    """Return a reader of ``count`` independent 64-bit words (as uint64)."""
    if count <= SMALL:
        return slices(words(stream, count))

    def read(start: int, stop: int) -> Array:
        # NumPy promises the raw output of PCG64, unlike that of its Generator's methods.
        return np.random.PCG64(words(stream, 4)).advance(start).random_raw(stop - start)

    return read


def integers(stream: bytes, count: int, below: int) -> Reader:
    """Return a reader of ``count`` independent integers from ``range(below)``."""
    read = bits(stream, count)
    return lambda start, stop: (read(start, stop) % np.uint64(below)).view(np.int64)


def order(stream: bytes, n: int) -> Reader:
    """Return a reader of a random permutation of ``range(n)``."""
    if n > SMALL:
        shuffle = lazy.module("_kernels.random.shuffle")
        return partial(shuffle.read, shuffle.network(stream, n))
    # A Feistel network is biased on few items; sorting by random keys is not. Each key carries its
    # position in its low bits, so none tie and every sorting algorithm gives the same order.
    keys = words(stream, n).view("<i8") & _RANDOM_BITS
    keys |= _POSITIONS[:n]
    keys.sort()
    keys &= _POSITION_BITS
    return slices(keys)


def weighted_order(stream: bytes, count: int, log_weights: Array) -> Array:
    """Return the first ``count`` draws without replacement, as positions in ``log_weights``.

    Each item waits an exponential time, at a rate equal to its weight; they come in the order in
    which they finish. Logarithms keep the times apart over the whole range of float64.
    """
    n = len(log_weights)
    # Odd multiples of 2**-53 are never 0 or 1.
    times = (bits(stream, n)(0, n) >> np.uint64(11) | np.uint64(1)).view(np.int64) * 2.0**-53
    np.log(np.negative(np.log(times, out=times), out=times), out=times)
    times -= log_weights
    if 2 * count > n:
        return times.argsort()[:count]
    first = np.flatnonzero(times <= np.partition(times, count - 1)[count - 1])
    return first[times[first].argsort()[:count]]
