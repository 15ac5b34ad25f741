"""From a gradient as users bring it to one that the engine takes."""

from oarlock._adapters import paddle, torch
from oarlock._adapters.base import framework_of
from oarlock._dtypes import COMPUTE, Array, float64
from oarlock._runtime import devices
from oarlock.tensor import SparseRows
from oarlock.tensor._convert import as_array, check_range, convert


def converted(label: str, gradient: object, array: Array) -> Array | SparseRows:
    """Return a float array or `SparseRows`, having checked it against its parameter's array.

    A gradient with no place of its own, such as a list, goes beside the parameter.
    """
    if framework := framework_of(gradient):
        gradient = (torch if framework == "torch" else paddle).unpacked(gradient)
    place = devices.place_of(array)
    result: Array | SparseRows
    if isinstance(gradient, SparseRows):
        result = SparseRows(gradient.rows, gradient.values)  # its fields may have been changed
        values = result.values
        fits = array.ndim > 0 and values.shape[1:] == array.shape[1:]
    else:
        values = as_array(label, gradient, float64)
        if values.dtype not in COMPUTE:
            values = convert(values, COMPUTE.get(array.dtype, float64))
        result = values = values if devices.is_array(gradient) else devices.move(values, place)
        fits = values.shape == array.shape
    if not fits:
        raise ValueError(
            f"{label} has shape {list(values.shape)}, which does not fit {list(array.shape)}"
        )
    if devices.place_of(values) != place:
        raise ValueError(
            f"{label} is on {devices.place_of(values)} but the parameter is on {place}; move it"
        )
    if isinstance(result, SparseRows):
        check_range(f"the rows of {label}", result.rows, len(array))
    return result


def converted_for(key: str, gradient: object, array: Array) -> Array | SparseRows:
    """Return `converted` for the gradient of the parameter that errors call ``key``."""
    return converted(f"the gradient of parameter {key}", gradient, array)
