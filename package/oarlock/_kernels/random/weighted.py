"""Weighted draws with replacement in constant time, by Walker's alias method.

Each item has a column of equal chance, shared between itself and at most one other item, its
alias. A table entry holds the item's own share in its high bits and the alias in its low bits, so
a draw touches memory once. Shares are integers, so the table is the same on every machine.
"""

import numpy as np

from oarlock._dtypes import Array, int64
from oarlock._kernels.random import streams
from oarlock._runtime.compiler import kernel


@kernel
def _pair_up(table: Array, alias_bits: int, heaviest: int) -> None:
    """Turn masses, in which a whole column is ``2**(62 - alias_bits)``, into entries."""
    whole = 1 << (62 - alias_bits)
    light, heavy = np.empty(len(table), np.int64), np.empty(len(table), np.int64)
    lights = heavies = 0
    for item in range(len(table)):  # with no branch to mispredict
        light[lights] = heavy[heavies] = item
        lights += table[item] < whole
        heavies += table[item] >= whole
    while lights:
        lights -= 1
        item = light[lights]
        # Rounding can leave columns with no donor. Even so, an item of no mass has no share.
        donor = heavy[heavies - 1] if heavies else heaviest
        mass = table[item]
        table[item] = mass << alias_bits | donor
        if heavies:
            table[donor] -= whole - mass
            if table[donor] < whole:
                heavies -= 1
                light[lights] = donor
                lights += 1
    for item in heavy[:heavies]:
        table[item] = item  # no share, but its own alias


@kernel
def _draw(table: Array, alias_bits: int, words: Array, out: Array) -> None:
    alias_mask = (1 << alias_bits) - 1
    for i in range(len(out)):  # apart from the look-ups, so that many of those are in flight
        out[i] = words[2 * i] % np.uint64(len(table))
    for i in range(len(out)):
        column = out[i]
        entry = table[np.uint64(column)]
        coin = np.int64(words[2 * i + 1] >> np.uint64(2)) | alias_mask
        own = (coin - entry) >> 63  # all ones if the coin falls within the share; no branch
        out[i] = column & own | entry & alias_mask & ~own


def alias_table(weights: Array) -> Array:
    """Return the table for float64 weights that are finite, not negative and not all zero."""
    alias_bits, heaviest = len(weights).bit_length(), int(weights.argmax())
    with np.errstate(under="ignore"):
        scaled = weights / weights[heaviest]  # the sum cannot overflow now
        scaled *= (len(weights) << (62 - alias_bits)) / scaled.sum()
    table: Array = scaled.astype(int64)
    _pair_up(table, alias_bits, heaviest)
    return table


def draws(stream: bytes, count: int, table: Array) -> streams.Reader:
    """Return a reader of ``count`` independent draws."""
    read_bits = streams.bits(stream, 2 * count)

    def read(start: int, stop: int) -> Array:
        out, words = np.empty(stop - start, int64), read_bits(2 * start, 2 * stop)
        words.flags.writeable = False  # as the short streams are, so that one kernel serves both
        _draw(table, len(table).bit_length(), words, out)
        return out

    return read
