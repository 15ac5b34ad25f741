"""Where the elements of a strided array lie, on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import Array, DType
from oarlock._runtime import devices

#: The axes of an array, from the one that varies slowest as its elements are numbered.
Order = tuple[int, ...]


class Signature(NamedTuple):
    """All about an array but its values. Arrays with one signature can stand for each other."""

    place: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    writable: bool


def signature_of(array: Array) -> Signature:
    """Describe an array as it is now."""
    writable = not isinstance(array, np.ndarray) or array.flags.writeable
    place = devices.place_of(array)
    return Signature(
        place, devices.address(array), array.shape, array.strides, array.dtype, writable
    )


def logical_order(array: Array) -> Order:
    """Return the order in which a C-contiguous array is stored."""
    return tuple(range(array.ndim))


def memory_order(array: Array) -> Order:
    """Return the axes from the longest stride to the shortest."""
    if array.flags.c_contiguous:
        return logical_order(array)
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def inverse(order: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes a transposition by ``order``."""
    return sorted(range(len(order)), key=order.__getitem__)


def is_dense(array: Array, order: Order) -> bool:
    """Say whether the elements are aligned, and adjacent when the axes are taken in ``order``."""
    aligned = not devices.address(array) % array.itemsize
    return aligned and array.transpose(order).flags.c_contiguous


def dense_copy(array: Array, order: Order) -> Array:
    """Return a copy, of the same shape and place, that `is_dense`."""
    return devices.copy(array.transpose(order)).transpose(inverse(order))


def densely(array: Array, order: Order) -> Array:
    """Return the array if it `is_dense`, or else a copy that is."""
    return array if is_dense(array, order) else dense_copy(array, order)


def zeros(shape: Sequence[int], dtype: DType, order: Order, place: str) -> Array:
    """Return zeros that are dense in ``order`` and start on a cache line."""
    stored = [shape[axis] for axis in order]
    if place == "cpu":  # a page of np.zeros costs nothing until it is used
        array = devices.aligned(stored, dtype, lambda size: np.zeros(size, np.uint8))
    else:
        array = devices.zeros(stored, dtype, place)
    return array.transpose(inverse(order))


def strides_of(array: Array, order: Order) -> Array | None:
    """Return (length, stride) for each axis from the innermost out, or None if there is no gap."""
    if array.transpose(order).flags.c_contiguous:
        return None
    axes = [(array.shape[axis], array.strides[axis]) for axis in reversed(order)]
    return np.array([(length, stride) for length, stride in axes if length != 1], np.int64)


def extent(array: Array) -> tuple[int, int]:
    """Return the lowest address of an array's memory, and one past the highest."""
    start = devices.address(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = start + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + array.itemsize
