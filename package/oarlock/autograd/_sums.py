"""The sums that the backward walk makes: over broadcast axes, and over the uses of a value."""

import math
from typing import Any

from oarlock._dtypes import Array, float32, float64
from oarlock._runtime import devices
from oarlock.autograd._primitive import Namespace, Primitive, like, wide_like
from oarlock.ir import Dims
from oarlock.tensor._convert import convert, widen
from oarlock.tensor._sparse import Gradient, SparseRows

_LONG_SUM = 4096


def total(array: Array, axis: Dims, keepdim: bool = False) -> Array:
    """Sum over sorted axes, without the drift of a long float32 sum."""
    # NumPy sums pairwise only along contiguous memory; elsewhere it adds one value at a time.
    if array.size > _LONG_SUM and array.dtype == float32 and axis:
        pairwise = array.flags.c_contiguous and axis[0] == array.ndim - len(axis)
        if not pairwise and math.prod(array.shape[i] for i in axis) > _LONG_SUM:
            wide: Array = array.sum(axis, float64, keepdims=keepdim)
            return wide.astype(float32)
    sums: Array = array.sum(axis, keepdims=keepdim)
    return sums


def _sum_like(xp: Namespace, gradient: Array, operand: Array) -> Array:
    if gradient.shape == operand.shape:
        return gradient
    extra = gradient.ndim - operand.ndim
    axis = tuple(range(extra))
    if 1 in operand.shape:
        axis += tuple(extra + i for i, length in enumerate(operand.shape) if length == 1)
        return total(gradient, axis).reshape(operand.shape)
    return total(gradient, axis)


def _accumulate(xp: Namespace | None, first: Any, second: Any) -> Gradient:
    sparse = [part for part in (first, second) if type(part) is SparseRows]
    array = sparse[0].values if sparse else first
    place = devices.place_of(array)
    module = devices.namespace(array)
    with devices.using(place):
        if len(sparse) == 2:
            values = module.concatenate(
                [first.values, second.values.astype(array.dtype, copy=False)]
            )
            return SparseRows(
                module.concatenate([first.rows, second.rows]), devices.mark(values, place)
            )
        if sparse:
            first = second if first is sparse[0] else first
            second = sparse[0].to_dense(len(first))
        dense: Array = devices.mark(widen(first) + widen(second), place)
        return dense


def _cast_like(xp: object, gradient: Gradient, operand: Array) -> Gradient:
    return gradient if type(gradient) is SparseRows else convert(gradient, operand.dtype)


def _ones_like(xp: Namespace, operand: Array) -> Array:
    ones = xp.empty(operand.shape, operand.dtype)
    ones.fill(1)
    return ones


SUM_LIKE = Primitive("sum_like", wide_like(1), _sum_like, takes="unrounded")
# The running sum of a 16-bit gradient stays in float32 until `CAST_LIKE` rounds it.
ACCUMULATE = Primitive("accumulate", wide_like(0), _accumulate, takes="raw")
CAST_LIKE = Primitive("cast_like", like(1), _cast_like, takes="raw")
ONES_LIKE = Primitive("ones_like", like(0), _ones_like)
