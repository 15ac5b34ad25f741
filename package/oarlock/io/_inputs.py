"""Datasets, indices and weights as users hold them."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import TypeAlias

import numpy as np

from oarlock._dtypes import Array, float64, int64, is_real
from oarlock._runtime import devices

#: A range stays a range, so that a subset of a billion items takes no memory.
Indices: TypeAlias = Array | range


def check_sized(name: str, dataset: Sized) -> None:
    """Refuse a dataset that has no length."""
    try:
        len(dataset)
    except TypeError:
        raise TypeError(
            f"{name} must have a length, and {reprlib.repr(dataset)} has none; "
            "for a number of items, pass range(n)"
        ) from None


def _vector(name: str, values: object) -> Array:
    """Return numbers or bools as a one-dimensional host array, which may be the caller's."""
    if devices.is_array(values):
        array = np.asarray(devices.move(devices.read(values), "cpu"))
    elif isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, range or array, not {reprlib.repr(values)}")
    else:
        whole = isinstance(values, Sequence) or hasattr(values, "__array__")
        try:
            array = np.asarray(values if whole else list(values))
        except ValueError as error:
            raise ValueError(f"{name} must be one-dimensional, not nested") from error
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {array.shape}; flatten it")
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.ndim != 1 or not (is_real(array.dtype) or array.dtype == np.bool_):
        raise TypeError(
            f"{name} must hold 64-bit numbers or bools, none of them missing, "
            f"not {reprlib.repr(array.tolist())}"
        )
    return array


def _require(name: str, array: Array, good: Array, wanted: str) -> None:
    if not good.all():
        first = int(good.argmin())
        raise ValueError(f"{name} must be {wanted}, but {name}[{first}] is {array[first]}")


def as_indices(name: str, values: object) -> Indices:
    """Return a read-only int64 copy of indices, or of the positions where a mask is true."""
    if isinstance(values, range):
        return values
    array = _vector(name, values)
    if array.dtype == np.bool_:
        array = np.flatnonzero(array)
    elif array.dtype.kind == "u":
        _require(name, array, array <= np.iinfo(int64).max, "below 2**63")
    elif array.dtype.kind != "i":
        # From here on, the type has already rounded some indices to their neighbours.
        limit = 2 / float(np.spacing(array.dtype.type(1)))
        wanted = f"whole numbers (below {limit:.0f} if held as {array.dtype})"
        array = array.astype(float64)
        _require(name, array, (array == np.floor(array)) & (np.abs(array) < limit), wanted)
    indices: Array = array.astype(int64)
    if isinstance(values, Set):  # it has no order of its own to depend on
        indices.sort()
    indices.flags.writeable = False
    return indices


def take(indices: Indices, positions: Array) -> Array:
    """Return the indices at the given positions."""
    if isinstance(indices, range):
        return np.asarray(positions * indices.step + indices.start)
    return indices.take(positions)


def as_weights(values: object) -> Array:
    """Return a read-only float64 copy of weights that can be drawn from."""
    if isinstance(values, Set):
        raise TypeError("weights must be in the order of the items, which a set does not keep")
    weights = _vector("weights", values).astype(float64)
    _require("weights", weights, np.isfinite(weights) & (weights >= 0), "finite and at least 0")
    if not weights.any():
        raise ValueError(f"weights must hold a positive value, not {reprlib.repr(values)}")
    weights.flags.writeable = False
    return weights
