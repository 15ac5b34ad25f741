"""Large host arrays in memory that earlier ones have finished with.

The C library gives large blocks back to the system, and then takes a fault on every page of the
next one. That costs more than most operations on it.
"""

import functools
import math
import weakref
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import Array, DType, uint8
from oarlock._runtime import devices

#: The bytes from which an array is worth the bookkeeping.
LARGE = 2**17
#: The most bytes that are kept while no array uses them.
LIMIT = 2**28
#: Sizes are rounded up to this many significant bits, so that near shapes share blocks.
_SIZE_BITS = 4


class _Block(NamedTuple):
    size: int
    memory: memoryview


# An array can die in any thread and at any time, so each change to these is one atomic operation.
#: By their ids, with the one that was used longest ago first.
_idle: dict[int, _Block] = {}
#: By the id of a weak reference to the array that has it.
_lent: dict[int, tuple["weakref.ref[Array]", _Block]] = {}


def block_size(size: int) -> int:
    """Round some bytes up, by at most an eighth."""
    return size + -size % (1 << (size.bit_length() - _SIZE_BITS))


def idle_bytes() -> int:
    """Return how much memory is kept for later arrays."""
    return sum(block.size for block in list(_idle.values()))


def _take_back(reference: "weakref.ref[Array]") -> None:
    _, block = _lent.pop(id(reference))
    _idle[id(block)] = block
    excess = idle_bytes() - LIMIT
    for key, oldest in list(_idle.items()):
        if excess <= 0:
            break
        if _idle.pop(key, None) is not None:
            excess -= oldest.size


def _block_of(size: int) -> _Block:
    for block in reversed(list(_idle.values())):  # the latest is the likeliest to be in a cache
        if block.size == size and _idle.pop(id(block), None) is not None:
            return block
    memory = devices.aligned([size], uint8, functools.partial(np.empty, dtype=uint8))
    return _Block(size, memory.data)


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialised C-ordered array, whose memory is reused after its last view."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not LARGE <= size <= LIMIT:
        return np.empty(shape, dtype)
    block = _block_of(block_size(size))
    # Every view keeps this array alive, since its own base is no array.
    owner = np.frombuffer(block.memory, dtype, count)
    reference = weakref.ref(owner, _take_back)
    _lent[id(reference)] = reference, block
    return owner.reshape(shape)
