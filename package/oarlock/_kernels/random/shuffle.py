"""Permutations with no table: a keyed bijection maps each position to its item.

A position is split into a row and a column of a near-square grid whose width is a power of two.
Eight Feistel rounds shift each in turn by a hash of the other. The grid exceeds ``n`` by less than
a row, and the few results beyond ``n`` are sent through again (cycle walking).

Orders are promised across releases, so none of this arithmetic can change.
"""

from typing import TypeAlias

import numpy as np

from oarlock._dtypes import Array, int64
from oarlock._kernels.random import words
from oarlock._runtime import memory, pool
from oarlock._runtime.compiler import kernel, scalar

#: n, the bits in a column number, the number of rows, and four keys of two rounds each.
Network: TypeAlias = tuple[int, int, int, int, int, int, int]
#: A position or an item. Compiled, both are int64; on the simulator they stay apart.
Index: TypeAlias = int | np.int64

_BLOCK = 256  # positions that go through the rounds together
_CHUNK = 1 << 18  # positions in one task of the pool


def network(stream: bytes, n: int) -> Network:
    """Return the network that permutes ``range(n)`` for a stream."""
    if n > 1 << 62:
        raise ValueError(f"at most 2**62 items can be shuffled, not {n}")
    column_bits = (n - 1).bit_length() // 2
    key1, key2, key3, key4 = (words(stream, 4) >> np.uint64(1)).tolist()
    return n, column_bits, ((n - 1) >> column_bits) + 1, key1, key2, key3, key4


# Every result is cut to 32 bits at once: LLVM then keeps the whole network in 32-bit lanes.
@scalar
def _hash(value: np.uint32, key: np.uint32) -> np.uint32:
    mixed = np.uint32(np.uint64(value ^ key) * np.uint64(0x7FEB352D))
    mixed = np.uint32(mixed ^ np.uint32(mixed >> np.uint32(15)))
    return np.uint32(np.uint64(mixed) * np.uint64(0x846CA68B))


@scalar
def _shift_column(row: np.uint32, column: np.uint32, column_bits: int, key: int) -> np.uint32:
    shift = np.uint32(_hash(row, np.uint32(key & 0xFFFFFFFF)) >> np.uint32((32 - column_bits) & 31))
    return np.uint32(np.uint32(column + shift) & np.uint32((1 << column_bits) - 1))


@scalar
def _shift_row(row: np.uint32, column: np.uint32, rows: int, key: int) -> np.uint32:
    scaled = np.uint64(_hash(column, np.uint32(key >> 32))) * np.uint64(np.uint32(rows))
    row = np.uint32(row + np.uint32(scaled >> np.uint64(32)))
    return np.uint32(row - np.uint32(rows)) if row >= np.uint32(rows) else row


@scalar
def _split(position: Index, column_bits: int) -> tuple[np.uint32, np.uint32]:
    return np.uint32(position >> column_bits), np.uint32(position & ((1 << column_bits) - 1))


@scalar
def _join(row: np.uint32, column: np.uint32, column_bits: int) -> np.int64:
    return (np.int64(row) << column_bits) | np.int64(column)


@scalar
def _through(position: Index, network: Network) -> np.int64:
    _, column_bits, rows, key1, key2, key3, key4 = network
    row, column = _split(position, column_bits)
    for key in key1, key2, key3, key4:
        column = _shift_column(row, column, column_bits, key)
        row = _shift_row(row, column, rows, key)
    return _join(row, column, column_bits)


@scalar
def _walk(item: np.int64, network: Network) -> np.int64:
    n = network[0]
    while item >= n:
        item = _through(item, network)
    return item


@kernel
def _fill(out: Array, start: int, network: Network) -> None:
    """Do `_through` a stage at a time: one loop through all rounds would wait on each multiply."""
    n, column_bits, rows, key1, key2, key3, key4 = network
    row, column = np.empty(_BLOCK, np.uint32), np.empty(_BLOCK, np.uint32)
    for first in range(0, len(out), _BLOCK):
        block = out[first : first + _BLOCK]
        for i in range(len(block)):
            row[i], column[i] = _split(start + first + i, column_bits)
        for key in key1, key2, key3, key4:
            for i in range(len(block)):
                column[i] = _shift_column(row[i], column[i], column_bits, key)
            for i in range(len(block)):
                row[i] = _shift_row(row[i], column[i], rows, key)
        beyond: int | np.integer = 0
        for i in range(len(block)):
            block[i] = item = _join(row[i], column[i], column_bits)
            beyond += item >= n
        i = 0
        while beyond:
            if block[i] >= n:
                block[i] = _walk(block[i], network)
                beyond -= 1
            i += 1


def read(network: Network, start: int, stop: int) -> Array:
    """Return the items at positions ``start`` to ``stop``."""
    out = np.empty(stop - start, int64)
    if len(out) <= _CHUNK:
        _fill(out, start, network)
        return out

    def fill_chunk(chunk: int) -> None:
        first = chunk * _CHUNK
        _fill(out[first : first + _CHUNK], start + first, network)

    pool.for_each(-(-len(out) // _CHUNK), fill_chunk)
    return out


@scalar
def fill_as_thread(address: int, thread: int, threads: int, network: Network) -> None:
    """Write one GPU thread's share of a permutation; neighbouring threads write neighbours."""
    n = network[0]
    for position in range(thread, n, threads):
        memory.store(address, position, _walk(_through(position, network), network))
