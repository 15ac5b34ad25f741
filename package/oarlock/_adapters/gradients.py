"""From a gradient as users bring it to one that the engine takes."""

import numpy as np

from oarlock._adapters import paddle, torch
from oarlock._adapters.base import framework_of
from oarlock._adapters.complex import ForComplex
from oarlock._dtypes import COMPUTE, Array, float64
from oarlock._runtime import devices
from oarlock.tensor import SparseRows
from oarlock.tensor._convert import COMPLEX, as_array, as_reals, check_range, convert
from oarlock.tensor._scipy import is_scipy_sparse, rows_of


def converted(label: str, gradient: object, array: Array) -> Array | SparseRows:
    """Return a float array or `SparseRows`, having checked it against its parameter's array.

    A gradient with no place of its own, such as a list, goes beside the parameter.
    """
    shape = array.shape
    place = devices.place_of(array)
    is_complex = False
    if isinstance(gradient, ForComplex):
        gradient = gradient.gradient
        shape = shape[:-1]
        is_complex = True
    if framework := framework_of(gradient):
        gradient = (torch if framework == "torch" else paddle).unpacked(gradient)
    if is_scipy_sparse(gradient):
        gradient = rows_of(label, gradient, shape, place)
    rows = None
    if isinstance(gradient, SparseRows):
        checked = SparseRows(gradient.rows, gradient.values)  # its fields may have been changed
        rows, gradient = checked.rows, checked.values
    values = as_array(label, gradient, float64, allow_complex=is_complex)
    if values.dtype not in COMPUTE and values.dtype not in COMPLEX:
        values = convert(values, COMPUTE.get(array.dtype, float64))
    if not devices.is_array(gradient):
        values = devices.move(values, place)
    fits = values.shape == shape if rows is None else shape and values.shape[1:] == shape[1:]
    if not fits:
        raise ValueError(
            f"{label} has shape {list(values.shape)}, which does not fit {list(shape)}"
        )
    if devices.place_of(values) != place:
        raise ValueError(
            f"{label} is on {devices.place_of(values)} but the parameter is on {place}; move it"
        )
    if is_complex:
        values = as_reals(values) if values.dtype in COMPLEX else _with_zeros(values, place)
    if rows is None:
        return values
    check_range(f"the rows of {label}", rows, len(array))
    return SparseRows(rows, values) if is_complex else checked


def _with_zeros(values: Array, place: str) -> Array:
    """Return real numbers as pairs whose imaginary parts are 0."""
    pairs = devices.zeros((*values.shape, 2), values.dtype, place)
    with devices.using(place):
        pairs[..., 0] = values
    return pairs


def converted_for(key: str, gradient: object, array: Array) -> Array | SparseRows:
    """Return `converted` for the gradient of the parameter that errors call ``key``."""
    if type(gradient) is type(array) is np.ndarray:
        is_ready = gradient.shape == array.shape and gradient.dtype in COMPUTE
        if is_ready:
            return gradient
    return converted(f"the gradient of parameter {key}", gradient, array)
