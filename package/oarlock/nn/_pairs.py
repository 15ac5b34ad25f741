"""The gradients of ``(parameter, gradient)`` pairs as arrays, and back, for a clip's call."""

import math
import sys
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array, float64
from oarlock._runtime import devices
from oarlock.tensor import SparseRows, Tensor
from oarlock.tensor._convert import as_array, convert, widen
from oarlock.tensor._scipy import is_scipy_sparse, rows_of


def _framework(gradient: object) -> Any:
    """Return torch or Paddle for one of their tensors."""
    libraries = (sys.modules.get(name) for name in ("torch", "paddle"))
    return next((x for x in libraries if isinstance(gradient, getattr(x, "Tensor", ()))), None)


class Values:
    """A gradient's numbers in at least 32 bits, with those of a repeated row added up."""

    def __init__(self, parameter: Any, gradient: Any) -> None:
        if is_scipy_sparse(gradient):
            gradient = rows_of("a gradient", gradient, gradient.shape, "cpu")
        self._gradient = gradient
        self._library = _framework(gradient)
        if isinstance(gradient, SparseRows):
            self._dtype = gradient.values.dtype
            self._rows, places = np.unique(devices.move(gradient.rows, "cpu"), return_inverse=True)
            sums = SparseRows(places, widen(gradient.values)).to_dense(len(self._rows))
            self.array: Array = as_array("a gradient", sums)
            return
        if self._library is not None:
            gradient = _dense(parameter, gradient)
        array = as_array("a gradient", gradient, float64)
        self._dtype = array.dtype if array.dtype in COMPUTE else float64
        self.array = widen(convert(array, self._dtype))

    def norm(self) -> float:
        """Return the L2 norm, whose squares cannot overflow."""
        with devices.using(devices.place_of(self.array)):
            largest = float(abs(self.array).max()) if self.array.size else 0.0
            if not 0 < largest < math.inf:
                return largest
            scaled = convert(self.array, float64) / largest
            return largest * math.sqrt(float((scaled * scaled).sum()))

    def like(self, array: Array) -> Any:
        """Return new numbers in the gradient's own kind of tensor and dtype."""
        array = devices.mark(array, devices.place_of(self.array))
        if self._library is not None:
            return self._library.from_dlpack(array).to(self._gradient.dtype)
        array = convert(array, self._dtype)
        if isinstance(self._gradient, SparseRows):
            return SparseRows(self._rows, array)
        return Tensor(array) if isinstance(self._gradient, Tensor) else array


def _dense(parameter: Any, gradient: Any) -> object:
    if hasattr(gradient, "is_selected_rows") and gradient.is_selected_rows():
        values = as_array("a gradient", gradient._get_tensor_from_selected_rows())
        return SparseRows(np.int64(gradient.rows()), widen(values)).to_dense(parameter.shape[0])
    if callable(gradient.is_sparse):  # Paddle's
        return gradient.to_dense() if gradient.is_sparse() else gradient
    if not gradient.is_sparse:
        return gradient
    return (gradient.float() if gradient.element_size() == 2 else gradient).to_dense()
