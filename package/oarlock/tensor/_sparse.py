"""The gradient of a table of which few rows were used."""

from typing import TypeAlias, final

import numpy as np

from oarlock import _checks
from oarlock._dtypes import COMPUTE, Array, float32
from oarlock._runtime import devices, lazy
from oarlock.tensor._convert import (
    COMPLEX,
    as_array,
    as_indices,
    as_reals,
    check_range,
    convert,
    widen,
)
from oarlock.tensor._types import TensorLike


@final  # the backward walk knows it by its exact type
class SparseRows:
    """A sparse gradient, such as an embedding's: row indices and the values of those rows.

    Every other row is zero.

    Parameters
    ----------
    rows : array_like of int
        The index of each row. Rows that repeat are summed.
    values : array_like
        The contents of those rows, with shape ``(len(rows), ...)``. A float or complex array is not
        copied; integers become float32.

    Raises
    ------
    ValueError
        If ``rows`` is not 1-D or has a negative index, or if ``values`` does not have one row for
        each index.

    Examples
    --------
    >>> import oarlock as ol
    >>> gradient = ol.SparseRows([2, 0, 2], [[1.0, 1.0], [5.0, 6.0], [2.0, 3.0]])
    >>> gradient.to_dense(3).tolist()
    [[5.0, 6.0], [0.0, 0.0], [3.0, 4.0]]
    """

    __slots__ = ("rows", "values")

    def __init__(self, rows: TensorLike, values: TensorLike) -> None:
        rows = as_indices("rows", rows)
        values = as_array("values", values, allow_complex=True)
        if rows.ndim != 1 or values.shape[:1] != rows.shape:
            raise ValueError(
                "rows must be 1-D and values must have one row for each, but their shapes are "
                f"{list(rows.shape)} and {list(values.shape)}"
            )
        if rows.size and rows.min() < 0:
            raise ValueError(f"rows must not be negative, but one is {int(rows.min())}")
        self.rows: Array = devices.move(rows, devices.place_of(values))
        is_inexact = values.dtype in COMPUTE or values.dtype in COMPLEX
        self.values: Array = values if is_inexact else convert(values, float32)

    def to_dense(self, height: int) -> Array:
        """Convert to a dense array, with the dtype and device of ``values``.

        Parameters
        ----------
        height : int
            The number of rows in the whole table.

        Raises
        ------
        ValueError
            If a row index is ``height`` or more.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.SparseRows([1, 1], [2.0, 3.0]).to_dense(4).tolist()
        [0.0, 5.0, 0.0, 0.0]
        """
        height = _checks.integer("height", height, at_least=0)
        if self.values.dtype in COMPLEX:
            pairs = SparseRows(self.rows, as_reals(self.values)).to_dense(height)
            return pairs.view(self.values.dtype)[..., 0]
        place, xp = devices.place_of(self.values), devices.namespace(self.values)
        with devices.using(place):
            check_range("rows", self.rows, height)
            values = widen(self.values)
            dense = xp.zeros((height, *values.shape[1:]), values.dtype)
            if xp is np:
                np.add.at(dense, self.rows, values)
            else:  # CuPy's add.at sums in an order that changes from run to run
                rows, sums = lazy.module("_kernels.cuda_rows").coalesce(self.rows, values)
                dense[rows] = sums
            result: Array = devices.mark(convert(dense, self.values.dtype), place)
            return result

    def __repr__(self) -> str:
        return f"SparseRows(rows={self.rows!r}, values={self.values!r})"


#: A gradient as a tensor stores it.
Gradient: TypeAlias = Array | SparseRows
