"""From what users bring (numbers, lists, arrays, other frameworks' tensors) to arrays."""

import reprlib

import numpy as np

from oarlock._dtypes import COMPUTE, FLOAT_NAMES, Array, DType, float32, float64, is_real
from oarlock._runtime import devices
from oarlock.ir import DTypeLike, Type, Value

_LARGE = 2**15
#: Each complex type, and the type of its two parts.
COMPLEX: dict[DType, DType] = {np.dtype(np.complex64): float32, np.dtype(np.complex128): float64}


def as_dtype(dtype: DTypeLike, *, floating: bool = False) -> DType:
    """Return the dtype that a name or a type stands for."""
    try:
        result: DType = np.dtype(dtype)
        known = dtype is not None and (result in COMPUTE or (result.kind in "biu" and not floating))
    except TypeError:
        known = False
    if not known:
        others = "" if floating else ", an integer type or bool"
        raise TypeError(f"dtype must be {FLOAT_NAMES}{others}, not {dtype!r}")
    return result


def contents(value: Value) -> Array:
    """Return the array of a Tensor, which a symbolic one does not have."""
    array: Array = value._data
    if type(value._data) is Type:
        raise RuntimeError(
            "this Tensor belongs to a static Program and has no contents; "
            "put it in the fetch_list of Executor.run"
        )
    return array


def _unwrap(data: object, seen: set[DType], allow_complex: bool) -> object:
    """Replace the tensors in nested lists by host arrays, and note the types of the leaves."""
    if isinstance(data, list | tuple):
        kinds = set(map(type, data))
        if kinds <= {float, int, bool}:
            return data
        return [_unwrap(item, seen, allow_complex) for item in data]
    if isinstance(data, Value | np.generic) or devices.is_array(data):
        data = devices.move(as_array("data", data, allow_complex=allow_complex), "cpu")
        seen.add(data.dtype)
    return data


def as_array(
    name: str, data: object, float_type: DType = float32, *, allow_complex: bool = False
) -> Array:
    """Return ``data`` as an array, sharing its memory if it has any.

    Python's floats, which state no width, become ``float_type``.
    """
    if isinstance(data, Value):
        return contents(data)
    array: Array
    if devices.is_array(data):
        array = devices.read(data)
    elif hasattr(data, "__array__"):
        array = np.asarray(data)
    else:
        seen: set[DType] = set()
        try:
            array = np.array(_unwrap(data, seen, allow_complex))
        except ValueError as error:
            raise ValueError(f"{name} must be rectangular, not {reprlib.repr(data)}") from error
        if array.dtype == float64 and float64 not in seen:
            array = convert(array, float_type)
    if array.dtype in COMPUTE:
        return array
    is_complex = allow_complex and array.dtype.newbyteorder("=") in COMPLEX
    fits = (is_real(array.dtype) or array.dtype == np.bool_) and array.itemsize <= 8
    if not (fits or is_complex):
        others = " or complex ones" if allow_complex else ""
        raise TypeError(
            f"{name} must hold real numbers ({FLOAT_NAMES}, integers or bools){others}, "
            f"not {reprlib.repr(data)}"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_reals(array: Array) -> Array:
    """Return a view of a complex array, of any layout, whose new last axis holds its two parts."""
    return array[..., None].view(COMPLEX[array.dtype])


def convert(array: Array, dtype: DType, *, copy: bool = False) -> Array:
    """Return ``array`` in another type; a float that is too large for it becomes infinite."""
    if array.dtype == dtype and not copy:
        return array
    with np.errstate(over="ignore"), devices.using(devices.place_of(array)):
        return array.astype(dtype)


def check_fits(name: str, dtype: DType, *numbers: float) -> None:
    """Refuse numbers that an integer type would wrap around."""
    if dtype.kind not in "iu":
        return
    for number in numbers:
        if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
            raise ValueError(f"{name} {number} does not fit {dtype}; choose another dtype")


def as_values(name: str, data: object, dtype: DType) -> Array:
    """Return ``data`` as an array that is to be stored as ``dtype``; Python's numbers must fit."""
    array = as_array(name, data, float64)
    if dtype.kind in "iu" and array.size and not devices.is_array(data):
        check_fits(name, dtype, array.min().item(), array.max().item())
    return array


def own_copy(array: Array, dtype: DType) -> Array:
    """Return a copy for a tensor to keep. A kernel reads a large one faster if it is aligned."""
    if type(array) is not np.ndarray or array.size < _LARGE or not array.flags.c_contiguous:
        return convert(array, dtype, copy=True)
    copy: Array = devices.aligned(array.shape, dtype, lambda size: np.empty(size, np.uint8))
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def widen(array: Array) -> Array:
    """Return a 16-bit float array as float32, and any other as it is."""
    return convert(array, float32) if array.itemsize == 2 and array.dtype in COMPUTE else array


def as_indices(name: str, data: object) -> Array:
    """Return ``data`` as an int64 array; floats count if they are whole."""
    array = as_array(name, data, float64)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    with np.errstate(invalid="ignore"):
        indices = array.astype(np.int64)
    if array.dtype.kind == "b" or not (indices == widen(array)).all():
        raise TypeError(f"{name} must hold integers, not {reprlib.repr(data)}")
    return indices


def check_range(name: str, indices: Array, count: int) -> None:
    """Refuse int64 indices outside ``range(count)``."""
    # Read as unsigned, a negative index is too large, so one pass checks both ends.
    if indices.size and int(indices.view(np.uint64).max()) >= count:
        wrong = int(indices.min()) if indices.min() < 0 else int(indices.max())
        raise ValueError(f"{name} must be from 0 to {count - 1}, but one is {wrong}")
