"""Initializers, which set the initial values of parameters."""

import math

from oarlock._dtypes import Array, DType, float64
from oarlock._runtime import devices
from oarlock.ir import Dims
from oarlock.tensor._convert import as_array, convert
from oarlock.tensor._types import TensorLike

__all__ = ["Assign"]


class Assign:
    """An initializer that sets a parameter to the given values.

    Parameters
    ----------
    value : array_like
        The initial values, which are copied and cast to the parameter's dtype. They have its shape,
        or are its elements in one row; otherwise creating the parameter raises ``ValueError``.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> start = ol.nn.initializer.Assign([[1.0], [2.0]])
    >>> ol.nn.Linear(2, 1, weight_attr=start).weight.tolist()
    [[1.0], [2.0]]
    """

    def __init__(self, value: TensorLike, *, name: str | None = None) -> None:
        self._value = devices.move(as_array("value", value, float64), "cpu").copy()

    def _values(self, shape: Dims, dtype: DType) -> Array:
        if self._value.shape not in (shape, (math.prod(shape),)):
            raise ValueError(
                f"Assign holds values of shape {list(self._value.shape)}, but the parameter has "
                f"shape {list(shape)}"
            )
        return convert(self._value.reshape(shape), dtype, copy=True)
