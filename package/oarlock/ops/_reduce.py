"""Sums and means over axes."""

import math

from oarlock import _checks
from oarlock._dtypes import COMPUTE, int64
from oarlock._kernels.operations.views import View
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import Emit, Kernels, Operand, Primitive, Recipe, like
from oarlock.ir import Dims, DTypeLike, Shaped, Signature
from oarlock.ops._operands import as_type, axes_of, axis_of, floating, operand, operand_as
from oarlock.tensor._convert import as_dtype
from oarlock.tensor._tensor import Tensor, method
from oarlock.tensor._types import Integers, TensorLike

_SETTINGS = ("axis", "keepdim")


def _infer(x: Shaped | View, axis: Dims, keepdim: bool) -> Signature:
    lengths = enumerate(x.shape)
    return tuple(1 if i in axis else n for i, n in lengths if keepdim or i not in axis), x.dtype


def _infer_argmax(x: Shaped, axis: int | None, keepdim: bool) -> Signature:
    return _infer(x, tuple(range(x.ndim)) if axis is None else (axis,), keepdim)[0], int64


def _reduction(name: str, averages: bool) -> Primitive:
    def divisor(x: View, axis: Dims) -> int:
        return math.prod(x.shape[i] for i in axis) if averages else 1

    def record(kernels: Kernels, x: View, axis: Dims, keepdim: bool) -> View:
        sums = kernels.total([x], axis, x.dtype, divisor(x, axis))
        return kernels.reshape(sums, _infer(x, axis, keepdim)[0])

    def record_gradient(kernels: Kernels, g: View, x: View, axis: Dims) -> View:
        shares = kernels.divided(g, divisor(x, axis), g.dtype) if averages else g
        spread = kernels.reshape(shares, _infer(x, axis, True)[0]).broadcast_to(x.shape)
        return kernels.copy(spread, x.memory_order)

    backward = Primitive(f"{name}_grad", like(1), Recipe(record_gradient), settings=("axis",))

    def derivative(
        emit: Emit[Operand],
        i: int,
        g: Operand,
        result: Operand,
        x: Operand,
        axis: Dims,
        **_: object,
    ) -> Operand:
        return emit(backward, g, x, axis=axis)

    return Primitive(name, _infer, Recipe(record), derivative, settings=_SETTINGS)


SUM, MEAN = _reduction("sum", averages=False), _reduction("mean", averages=True)
SUM.forward = lambda xp, x, axis, keepdim: x.sum(axis, keepdims=keepdim)  # for integers
ARGMAX = Primitive(
    "argmax",
    _infer_argmax,
    settings=_SETTINGS,
    forward=lambda xp, x, axis, keepdim: x.argmax(axis, keepdims=keepdim),
)


def _reduce(primitive: Primitive, x: Tensor, axis: Integers | None, keepdim: object) -> Tensor:
    ndim = x._data.ndim
    axes = () if axis is None else axes_of("axis", axis, ndim)
    keepdim = keepdim is not False and _checks.flag("keepdim", keepdim)
    return apply(primitive, x, axis=tuple(sorted(axes or range(ndim))), keepdim=keepdim)


@method("sum")
def sum(
    x: TensorLike,
    axis: Integers | None = None,
    dtype: DTypeLike | None = None,
    keepdim: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """Sum the elements, over all axes or the given ones.

    Floats accumulate in float64.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    axis : int or sequence of int, optional
        The axes to reduce; a negative one counts from the end. By default, all of them.
    dtype : str or dtype, optional
        The data type to which the input is cast, and that of the result. By default floats keep
        their own, and integers and bools become int64.
    keepdim : bool, default False
        True keeps each reduced axis, with length 1; False removes it.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If an axis is out of range or is repeated.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.sum(ol.ones([4096, 2], "bfloat16"), axis=0).tolist()
    [4096.0, 4096.0]
    >>> ol.ones([2, 3]).sum(axis=1, keepdim=True).tolist()
    [[3.0], [3.0]]
    """
    if dtype is None:
        x = operand("x", x)
        if x._data.dtype in COMPUTE:
            return _reduce(SUM, x, axis, keepdim)
    dtype = int64 if dtype is None else as_dtype(dtype)
    x = operand_as("x", x, dtype)
    return as_type(_reduce(SUM, x if dtype in COMPUTE else as_type(x, int64), axis, keepdim), dtype)


@method("mean")
def mean(
    x: TensorLike, axis: Integers | None = None, keepdim: bool = False, *, name: str | None = None
) -> Tensor:
    """Compute the arithmetic mean (average), over all axes or the given ones.

    A float input keeps its dtype; integers and bools give float32. Floats accumulate in float64.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    axis : int or sequence of int, optional
        The axes to reduce; a negative one counts from the end. By default, all of them.
    keepdim : bool, default False
        True keeps each reduced axis, with length 1; False removes it.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If an axis is out of range or is repeated.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.mean([[1.0, 2.0], [3.0, 6.0]], axis=1).tolist()
    [1.5, 4.5]
    >>> ol.to_tensor([1, 2]).mean().item()
    1.5
    """
    return _reduce(MEAN, floating("x", x), axis, keepdim)


@method("argmax")
def _argmax(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the maximum, as int64; of equal maxima, the first.

    Parameters
    ----------
    axis : int, optional
        The axis to search. By default the tensor is flattened.
    keepdim : bool, default False
        True keeps each reduced axis, with length 1; False removes it.

    Raises
    ------
    ValueError
        If ``axis`` is out of range.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.to_tensor([[0.1, 0.9], [0.8, 0.2]]).argmax(axis=1).tolist()
    [1, 0]
    """
    axis = None if axis is None else axis_of("axis", axis, self.ndim)
    return apply(ARGMAX, self, axis=axis, keepdim=_checks.flag("keepdim", keepdim))
