"""The operations that the backward walk adds: sums over broadcast axes and over uses, and casts."""

from typing import Any

from oarlock._dtypes import COMPUTE, Array, DType, float64
from oarlock._kernels.maths import Real
from oarlock._kernels.operations.views import View
from oarlock._runtime import devices
from oarlock.autograd._primitive import Kernels, Namespace, Primitive, Recipe, like, wide_like
from oarlock.autograd._run import run
from oarlock.ir import Shaped
from oarlock.tensor._convert import convert
from oarlock.tensor._sparse import Gradient, SparseRows


def _plus(x: Real, y: Real) -> Real:
    return x + y


def casts_natively(x: Shaped, dtype: DType) -> bool:
    """Say whether a kernel can do a cast. It would round float64 twice on the way to 16 bits."""
    return (
        x.dtype in COMPUTE and dtype in COMPUTE and not (x.dtype == float64 and dtype.itemsize == 2)
    )


def _sum_like(kernels: Kernels, gradient: View, operand: View) -> View:
    dtype, extra = COMPUTE[gradient.dtype], gradient.ndim - operand.ndim
    if gradient.shape == operand.shape:
        return kernels.cast(gradient, dtype)
    spread = (extra + axis for axis, length in enumerate(operand.shape) if length == 1)
    return kernels.reshape(
        kernels.total([gradient], (*range(extra), *spread), dtype), operand.shape
    )


def _accumulate(kernels: Kernels, first: View, second: View) -> View:
    dtype = float64 if second.dtype == float64 else COMPUTE[first.dtype]
    return kernels.elementwise(_plus, [first, second], dtype)


def _accumulate_sparse(xp: None, first: Any, second: Any) -> Gradient:
    if type(first) is not SparseRows:
        first, second = second, first
    if type(second) is not SparseRows:
        dense: Array = run(ACCUMULATE, second, first.to_dense(len(second)))
        return dense
    place, module = devices.place_of(first.values), devices.namespace(first.values)
    with devices.using(place):
        values = module.concatenate([first.values, convert(second.values, first.values.dtype)])
        return SparseRows(
            module.concatenate([first.rows, second.rows]), devices.mark(values, place)
        )


def _cast_like(xp: None, gradient: Gradient, operand: Array) -> Gradient:
    return gradient if type(gradient) is SparseRows else convert(gradient, operand.dtype)


def _ones_like(xp: Namespace, operand: Array) -> Array:
    ones = xp.empty(operand.shape, operand.dtype)
    ones.fill(1)
    return ones


SUM_LIKE = Primitive("sum_like", wide_like(1), Recipe(_sum_like))
# The running sum of a 16-bit gradient stays in float32 until `CAST_LIKE` rounds it.
ACCUMULATE = Primitive(
    "accumulate", wide_like(0), Recipe(_accumulate), forward=_accumulate_sparse, takes="raw"
)
CAST_LIKE = Primitive(
    "cast_like",
    like(1),
    Recipe(
        lambda kernels, gradient, operand: kernels.cast(gradient, operand.dtype),
        lambda gradient, operand: casts_natively(gradient, operand.dtype),
    ),
    forward=_cast_like,
    takes="raw",
)
ONES_LIKE = Primitive(
    "ones_like",
    like(0),
    Recipe(lambda kernels, x: x.recorder.constant(1, x.dtype).broadcast_to(x.shape), alone="never"),
    forward=_ones_like,
    takes="stored",
)
COPY = Primitive(
    "copy",
    like(0),
    Recipe(lambda kernels, x: kernels.copy(x), lambda x: True),
    lambda emit, i, g, result, x: g,
)
