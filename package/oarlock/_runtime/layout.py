"""Where the elements of a strided array lie, on any device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices


def memory_order(array: Any) -> tuple[int, ...]:
    """Return the axes from the longest stride to the shortest."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def inverse(order: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes a transposition by ``order``."""
    return sorted(range(len(order)), key=order.__getitem__)


def is_dense(array: Any, order: Sequence[int]) -> bool:
    """Say whether the elements are adjacent when the axes are taken in ``order``."""
    return bool(array.transpose(order).flags.c_contiguous)


def walk(array: Any, order: Sequence[int]) -> Array | None:
    """Return (length, stride) for each axis from the innermost out, or None if it is dense."""
    if is_dense(array, order):
        return None
    axes = [(array.shape[axis], array.strides[axis]) for axis in reversed(order)]
    return np.array([axis for axis in axes if axis[0] != 1], np.int64)


def extent(array: Any) -> tuple[int, int]:
    """Return the lowest address of an array's memory, and one past the highest."""
    start = devices.address(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = start + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + array.itemsize


def overlaps_itself(array: Any) -> bool:
    """Say whether two elements may share memory, as those of a broadcast array do."""
    if array.flags.c_contiguous:
        return False
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _first_clash(arrays: list[Any], low: int, high: int) -> int | None:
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


def shared(arrays: Sequence[Any]) -> int | None:
    """Return the index of an array that shares memory with another, if there is one."""
    groups: list[tuple[int, int, list[int]]] = []
    spans = sorted((*extent(array), index) for index, array in enumerate(arrays) if array.size)
    for low, high, index in spans:
        if groups and low < groups[-1][1]:
            groups[-1][2].append(index)
            groups[-1] = (groups[-1][0], max(high, groups[-1][1]), groups[-1][2])
        else:
            groups.append((low, high, [index]))
    for low, high, members in groups:
        if len(members) > 1:
            clash = _first_clash([arrays[index] for index in members], low, high)
            if clash is not None:
                return members[clash]
    return None


def extents(arrays: Sequence[Any]) -> Array:
    """Return sorted rows of (lowest address, highest end so far), for a binary search."""
    spans = np.array(sorted(extent(array) for array in arrays if array.size), np.int64)
    spans = spans.reshape(-1, 2)
    spans[:, 1] = np.maximum.accumulate(spans[:, 1])
    return spans


def touching(sorted_extents: Array, low: Any, high: Any) -> Any:
    """Say whether a range of addresses, or each of many, meets one of these `extents`."""
    before = sorted_extents[:, 0].searchsorted(high)
    if not len(sorted_extents):
        return before > 0
    return (before > 0) & (sorted_extents[before - 1, 1] > low)
