"""Summing the repeated rows of a sparse gradient on the CPU."""

import math

import numpy as np

from oarlock._dtypes import COMPUTE, Array
from oarlock._runtime.compiler import kernel


@kernel
def _sum_rows(rows: Array, values: Array, order: Array, unique: Array, sums: Array) -> int:
    count = 0
    for at in order:
        fresh = count == 0 or rows[at] != unique[count - 1]
        count += fresh
        unique[count - 1] = rows[at]
        source, target = values[at], sums[count - 1]
        if fresh:
            for column in range(len(source)):
                target[column] = source[column]
        else:
            for column in range(len(source)):
                target[column] += source[column]
    return count


def coalesce(rows: Array, values: Array, height: int) -> tuple[Array, Array]:
    """Return the distinct rows in order, and the sum of each one's values in the order given."""
    rows = np.array(rows)
    count, row_shape = len(rows), values.shape[1:]
    values = np.require(values, COMPUTE[values.dtype], ["C", "A", "W"])
    values = values.reshape(count, math.prod(row_shape))
    if height * count < 2**63:  # NumPy's plain sort is many times faster than its stable one
        order = np.sort(rows * count + np.arange(count)) % max(count, 1)
    else:
        order = np.argsort(rows, kind="stable")
    unique, sums = np.empty_like(rows), np.empty_like(values)
    count = _sum_rows(rows, values, order, unique, sums)
    return unique[:count], sums[:count].reshape(count, *row_shape)
