"""Checking each step's arrays against the table by reading NumPy's C structs.

Doing this in Python would take longer than updating a small tensor.
"""

from typing import Any

import numpy as np
from numba import types

from oarlock._dtypes import Array
from oarlock._engine.element import row_at
from oarlock._runtime import devices, layout
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load

# Words of PyArrayObject, which are part of NumPy's ABI.
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(
    object.__basicsize__ // 8 - 1, object.__basicsize__ // 8 + 7
)
_WRITEABLE = 0x400
_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
# A look is: type, dtype, rank, the extent from the first element, then lengths and strides.
_LOW, _HIGH, _AXES = 3, 4, 5
GRADIENT_CHANGED, PARAMETER_CHANGED = 1, 2


def look_of(array: Array) -> Array:
    """Describe an array for `scan`. Its dtype must be kept alive."""
    low, high = (bound - devices.address(array) for bound in layout.extent(array))
    head = (id(type(array)), id(array.dtype), array.ndim, low, high)
    return np.array((*head, *array.shape, *array.strides), np.int64)


@scalar
def _looks_like(array: int, look: int) -> bool:
    if not look or load(array, _TYPE, np.int64) != load(look, 0, np.int64):
        return False
    rank = load(look, 2, np.int64)
    if load(array, _DTYPE, np.int64) != load(look, 1, np.int64):
        return False
    if load(array, 2 * _NDIM, np.int32) != rank:
        return False
    shape, strides, differences = load(array, _SHAPE, np.int64), load(array, _STRIDES, np.int64), 0
    axis = 0
    while axis < rank and not differences:
        differences = load(shape, axis, np.int64) ^ load(look, _AXES + axis, np.int64)
        differences |= load(strides, axis, np.int64) ^ load(look, _AXES + rank + axis, np.int64)
        axis += 1
    return not differences


@scalar
def touches(extents: int, count: int, low: int, high: int) -> bool:
    """Do `layout.touching` in native code, given the address and length of the extents."""
    first, last = 0, count
    while first < last:
        middle = (first + last) >> 1
        if load(extents, 2 * middle, np.int64) < high:
            first = middle + 1
        else:
            last = middle
    return first > 0 and load(extents, 2 * first - 1, np.int64) > low


@scalar
def scan(job: Any, arrays: int, gradients: int, none: int) -> int:
    """Point the rows at their gradients, given the ids of two lists and of None.

    A row that needs Python's attention is marked stale, and the result says why.
    """
    changed = 0
    for index in range(job.count):
        row, array, gradient = (
            row_at(job.table, index),
            _item(arrays, index),
            _item(gradients, index),
        )
        previous, row.grad, row.stale = row.grad, 0, 0
        if gradient == none:
            continue
        if row.param_look and not (
            _looks_like(array, row.param_look)
            and load(array, _DATA, np.int64) == row.param
            and load(array, 2 * _FLAGS, np.int32) & _WRITEABLE
        ):
            return PARAMETER_CHANGED
        if _looks_like(gradient, row.grad_look):
            data = load(gradient, _DATA, np.int64)
            low, high = load(row.grad_look, _LOW, np.int64), load(row.grad_look, _HIGH, np.int64)
            if data == previous or not touches(
                job.extents, job.extent_count, data + low, data + high
            ):
                row.grad = data
                continue
        row.stale = changed = GRADIENT_CHANGED
    return changed
