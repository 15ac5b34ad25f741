"""Whether arrays share memory."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices, layout


def with_itself(array: Array) -> bool:
    """Say whether two elements may share memory, as those of a broadcast array do."""
    if array.flags.c_contiguous:
        return False
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _first_clash(arrays: list[Array], low: int, high: int) -> int | None:
    """Mark the memory of interleaved arrays in turn, in linear time."""
    offsets = [devices.address(array) - low for array in arrays]
    unit = math.gcd(*offsets, *(n for array in arrays for n in (array.itemsize, *array.strides)))
    taken = np.zeros((high - low) // unit, np.bool_)
    for index, (array, offset) in enumerate(zip(arrays, offsets, strict=True)):
        shape = (*array.shape, array.itemsize // unit)
        strides = (*(stride // unit for stride in array.strides), 1)
        own: Array = np.ndarray(shape, np.bool_, taken, offset // unit, strides)
        if own.any():
            return index
        own[...] = True
    return None


def are_apart(extents: list[tuple[int, int]]) -> bool:
    """Say whether no two ranges of addresses meet."""
    reach = 0
    for low, high in sorted(extents):
        if low < reach:
            return False
        reach = high
    return True


def among(arrays: Sequence[Array]) -> int | None:
    """Return the index of an array that shares an element with another, if there is one."""
    extents = sorted((*layout.extent(each), at) for at, each in enumerate(arrays) if each.size)
    members: list[int] = []
    start = reach = 0
    for low, high, index in [*extents, (2**64, 2**64, -1)]:  # the last closes the last group
        if low >= reach:
            if len(members) > 1:
                clash = _first_clash([arrays[member] for member in members], start, reach)
                if clash is not None:
                    return members[clash]
            members = []
            start = low
        members.append(index)
        reach = max(reach, high)
    return None


class Extents:
    """The range of addresses of each of some arrays. Setting one does not revisit the others."""

    def __init__(self) -> None:
        self._keys: list[Hashable] = []
        self._rows: dict[Hashable, int] = {}
        self._ranges: Array = np.zeros((1, 2), np.int64)
        self._order: Array = np.zeros(0, np.int64)
        self._table: Array | None = None

    def set(self, key: Hashable, array: Array | None) -> None:
        """Note where an array lies now, or with None that it is gone."""
        if key not in self._rows:
            if array is None:
                return
            if len(self._keys) == len(self._ranges):
                self._ranges = np.concatenate([self._ranges, np.zeros_like(self._ranges)])
            self._rows[key] = len(self._keys)
            self._keys.append(key)
        extent = layout.extent(array) if array is not None and array.size else (0, 0)
        if extent != tuple(self._ranges[self._rows[key]].tolist()):
            self._ranges[self._rows[key]] = extent
            self._table = None

    @property
    def table(self) -> Array:
        """Sorted pairs of (lowest address, highest end so far), for a binary search.

        A range meets an array if the last pair that starts below its end ends above its start.
        """
        if self._table is None:
            # From the last order, which few have left, a merge sort takes one pass.
            order = np.concatenate([self._order, np.arange(len(self._order), len(self._ranges))])
            self._order = order[self._ranges[:, 0][order].argsort(kind="stable")]
            self._table = self._ranges.take(self._order, axis=0)
            self._table[:, 1] = np.maximum.accumulate(self._table[:, 1])
        return self._table

    def meeting(self, other: "Extents") -> list[Hashable]:
        """Return the keys of the arrays whose ranges meet one of another's."""
        table = other.table
        lows, highs = self._ranges.T
        rows = np.flatnonzero((lows < table[-1, 1]) & (highs > table[0, 0]))
        below = table[:, 0].searchsorted(highs[rows])
        meets = table[below - 1, 1] > lows[rows]
        return [self._keys[row] for row in rows[meets].tolist()]
