"""Reading Python's lists and NumPy's arrays from compiled code, given their ``id``.

Doing so in Python would take longer than updating a small tensor. The caller must own the lists.
"""

import ctypes

import numpy as np
from numba import types

from oarlock._dtypes import Array
from oarlock._runtime import assumptions
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import WORD

# The words of a PyArrayObject. The first is the last of every object.
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(
    object.__basicsize__ // WORD - 1, object.__basicsize__ // WORD + 7
)
_WRITEABLE = 0x400
# The words of a form. The lengths of the axes follow, and then their strides.
_SEEN_TYPE, _SEEN_DTYPE, _SEEN_RANK, _SEEN_AXES = range(4)

#: Return the ``id`` of an item, given that of its list and its position.
item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
_as_integer = types.ExternalFunction("PyLong_AsLongLong", types.int64(types.int64))


def _array_struct_is_as_assumed() -> bool:
    array = np.zeros((2, 3))
    words = (ctypes.c_int64 * (_FLAGS + 1)).from_address(id(array))
    objects = id(np.ndarray), array.ctypes.data, id(array.dtype)
    if (words[_TYPE], words[_DATA], words[_DTYPE]) != objects or words[_NDIM] % 2**32 != 2:
        return False
    axes = [tuple((ctypes.c_int64 * 2).from_address(words[at])) for at in (_SHAPE, _STRIDES)]
    writable = words[_FLAGS] & _WRITEABLE
    array.flags.writeable = False
    return axes == [array.shape, array.strides] and writable > words[_FLAGS] & _WRITEABLE


assumptions.require(_array_struct_is_as_assumed(), "an array has its usual C struct", "NumPy")


@scalar
def index_at(indices: int, position: int) -> int:
    """Return an item of a list of ints. In place of a list, 0 stands for 0, 1, 2 and so on."""
    return _as_integer(item(indices, position)) if indices else position


@scalar
def type_of(value: int) -> int:
    """Return the ``id`` of an object's type."""
    kind: int = load(value, _TYPE, np.int64)
    return kind


@scalar
def data_of(array: int) -> int:
    """Return the address of an array's first element."""
    address: int = load(array, _DATA, np.int64)
    return address


@scalar
def point(array: int, data: int) -> None:
    """Make an array that owns no memory a view of other memory."""
    store(array, _DATA, data)


@scalar
def is_writable(array: int) -> bool:
    """Say whether NumPy lets an array be written."""
    flags: int = load(array, 2 * _FLAGS, np.int32)
    return flags & _WRITEABLE != 0


def form_of(array: Array) -> Array:
    """Describe an array's type, dtype, shape and strides for `has_form`. Keep its dtype alive."""
    head = id(type(array)), id(array.dtype), array.ndim
    return np.array((*head, *array.shape, *array.strides), np.int64)


@scalar
def has_form(value: int, form: int) -> bool:
    """Say whether an object is an array of the form at an address. Nothing has the form at 0."""
    if not form or type_of(value) != load(form, _SEEN_TYPE, np.int64):
        return False
    rank = load(form, _SEEN_RANK, np.int64)
    if load(value, _DTYPE, np.int64) != load(form, _SEEN_DTYPE, np.int64):
        return False
    if load(value, 2 * _NDIM, np.int32) != rank:
        return False
    shape = load(value, _SHAPE, np.int64)
    strides = load(value, _STRIDES, np.int64)
    axis = differences = 0
    while axis < rank and not differences:
        differences = load(shape, axis, np.int64) ^ load(form, _SEEN_AXES + axis, np.int64)
        differences |= load(strides, axis, np.int64) ^ load(
            form, _SEEN_AXES + rank + axis, np.int64
        )
        axis += 1
    return not differences
