"""Arithmetic, comparisons and functions of single elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array, float32, int64
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import (
    RESULT,
    Emit,
    Formula,
    Namespace,
    Operand,
    Primitive,
    like,
    wide_like,
)
from oarlock.ir import Shaped, Signature
from oarlock.ops._blocks import in_blocks
from oarlock.ops._operands import as_type, broadcast, floating, operand, pair
from oarlock.tensor._convert import check_fits
from oarlock.tensor._tensor import Tensor, method, wrap
from oarlock.tensor._types import TensorLike

_BOOL = np.dtype(bool)


def unary(name: str, forward: Formula, gradient: Formula, reads: int = 0) -> Primitive:
    """Define f(x) by ``forward(xp, x)`` and ``gradient(xp, g, v)``; v is x or the `RESULT`."""
    backward = Primitive(f"{name}_grad", like(0), gradient)

    def derivative(emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand) -> Operand:
        return emit(backward, g, result if reads == RESULT else x)

    return Primitive(name, like(0), forward, derivative, {0: (reads,)})


def _infer_binary(x: Shaped, y: Shaped) -> Signature:
    # The types differ only where a Python number is held in float32 beside a 16-bit tensor.
    return broadcast(x.shape, y.shape), y.dtype if y.dtype.itemsize == 2 else x.dtype


def binary(
    name: str, forward: Formula, *gradients: tuple[Formula, tuple[int, ...]] | None
) -> Primitive:
    """Define f(x, y). Each gradient is a formula of g and the operands it lists, or None for g."""
    given = {i: gradient for i, gradient in enumerate(gradients) if gradient}
    rules = {
        i: (Primitive(f"{name}_grad_{'xy'[i]}", wide_like(0), formula, takes="unrounded"), reads)
        for i, (formula, reads) in given.items()
    }

    def derivative(
        emit: Emit[Operand], i: int, g: Operand, result: Operand, *operands: Operand
    ) -> Operand:
        if i not in rules:
            return g
        backward, reads = rules[i]
        return emit(backward, g, *[operands[read] for read in reads])

    reads = {i: reads for i, (_, reads) in given.items() if reads}
    return Primitive(name, _infer_binary, forward, derivative, reads, checks=True, broadcasts=True)


def _pow_grad_x(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    gradient: Array = g * y * x ** (y - (y != 0))  # the slope of x ** 0 is 0, also at x = 0
    return gradient


def _pow_grad_y(xp: Namespace, g: Array, x: Array, y: Array) -> Array:
    gradient: Array = g * x**y * xp.log(x + ((x == 0) & (y >= 0)))  # 0 ** y is flat
    return gradient


ADD = binary("add", lambda xp, x, y: x + y, None, None)
SUBTRACT = binary("subtract", lambda xp, x, y: x - y, None, (lambda xp, g: -g, ()))
MULTIPLY = binary(
    "multiply",
    lambda xp, x, y: x * y,
    (lambda xp, g, y: g * y, (1,)),
    (lambda xp, g, x: g * x, (0,)),
)
DIVIDE = binary(
    "divide",
    lambda xp, x, y: x / y,
    (lambda xp, g, y: g / y, (1,)),
    (lambda xp, g, x, y: -g * (x / y) / y, (0, 1)),
)
POW = binary("pow", lambda xp, x, y: x**y, (_pow_grad_x, (0, 1)), (_pow_grad_y, (0, 1)))
NEGATIVE: Primitive = Primitive(
    "negative", like(0), lambda xp, x: -x, lambda emit, i, g, result, x: emit(NEGATIVE, g)
)
EXP = unary("exp", lambda xp, x: xp.exp(x), lambda xp, g, y: g * y, RESULT)
LOG = unary("log", lambda xp, x: xp.log(x), lambda xp, g, x: g / x)
SQRT = unary("sqrt", lambda xp, x: xp.sqrt(x), in_blocks(lambda xp, g, y: g / (y + y)), RESULT)
ABS = unary("abs", lambda xp, x: xp.abs(x), lambda xp, g, x: g * xp.sign(x))
TANH = unary("tanh", lambda xp, x: xp.tanh(x), in_blocks(lambda xp, g, x: g / xp.cosh(x) ** 2))


def _with_number(
    x: Tensor, number: float | np.integer | np.floating, compared: bool
) -> tuple[Tensor, Tensor]:
    """Return ``x`` and a number as operands. The number never widens a float ``x``."""
    if x._data.dtype not in COMPUTE:
        if isinstance(number, float | np.floating):
            x = as_type(x, float32)
        elif x.dtype == _BOOL or not np.iinfo(x.dtype).min <= number <= np.iinfo(x.dtype).max:
            check_fits("the number", int64, int(number))
            x = as_type(x, int64)
    dtype = COMPUTE.get(x._data.dtype, x._data.dtype)
    with np.errstate(over="ignore"):
        if compared:  # so that 0.1 in 16 bits equals 0.1, as it does in float32
            number = x._data.dtype.type(dtype.type(number))
        return x, wrap(dtype.type(number))


def _operator(
    primitive: Primitive, *, reflected: bool = False
) -> Callable[[Tensor, object], Tensor]:
    compared = primitive.derivative is None

    def operate(x: Tensor, y: object) -> Any:
        if isinstance(y, Tensor):
            x, y = pair(x, y)
        elif isinstance(y, int | float | np.integer | np.floating):
            x, y = _with_number(floating("x", x) if primitive is DIVIDE else x, y, compared)
        elif isinstance(y, list | tuple) or hasattr(y, "__array__") or hasattr(y, "__dlpack__"):
            x, y = pair(x, y)
        else:
            return NotImplemented
        if primitive is DIVIDE:
            x, y = floating("x", x), floating("y", y)
        return apply(primitive, y, x) if reflected else apply(primitive, x, y)

    return operate


def _comparison(name: str) -> Primitive:
    def forward(xp: Namespace, x: Array, y: Array) -> Array:
        compare: Callable[[Array, Array], Array] = getattr(xp, name)
        return compare(x, y)

    return Primitive(name, lambda x, y: (broadcast(x.shape, y.shape), _BOOL), forward, checks=True)


_ARITHMETIC = {"add": ADD, "sub": SUBTRACT, "mul": MULTIPLY, "truediv": DIVIDE, "pow": POW}
for _name, _primitive in _ARITHMETIC.items():
    method(f"__{_name}__")(_operator(_primitive))
    method(f"__r{_name}__")(_operator(_primitive, reflected=True))

_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
for _name, _function in _COMPARISONS.items():
    method(f"__{_name}__")(_operator(_comparison(_function)))


@method("__neg__")
def _negative(x: Tensor) -> Tensor:
    return apply(NEGATIVE, x)


@method("exp")
def exp(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Compute the exponential, element-wise.

    A float input keeps its dtype; integers and bools give float32.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.exp(ol.to_tensor([0.0, 1.0], "float64")).numpy()
    array([1.        , 2.71828183])
    >>> ol.zeros([2]).exp().tolist()
    [1.0, 1.0]
    """
    return apply(EXP, floating("x", x))


@method("log")
def log(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Compute the natural logarithm, element-wise.

    A float input keeps its dtype; integers and bools give float32. A negative element gives NaN.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.log(ol.to_tensor([1.0, 2.0], "float64")).numpy()
    array([0.        , 0.69314718])
    >>> ol.to_tensor([0.0, -1.0]).log().tolist()
    [-inf, nan]
    """
    return apply(LOG, floating("x", x))


@method("sqrt")
def sqrt(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Compute the square root, element-wise.

    A float input keeps its dtype; integers and bools give float32. A negative element gives NaN.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.sqrt(ol.to_tensor([4.0, 2.25], "float64")).numpy()
    array([2. , 1.5])
    >>> ol.to_tensor([4, 9]).sqrt().tolist()
    [2.0, 3.0]
    """
    return apply(SQRT, floating("x", x))


@method("abs", "__abs__")
def abs(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Compute the absolute value, element-wise.

    The result has the dtype of the input. The gradient at zero is zero.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.abs(ol.to_tensor([-1.5, 2.0], "float64")).numpy()
    array([1.5, 2. ])
    >>> ol.to_tensor([-3, 4]).abs().tolist()
    [3, 4]
    """
    return apply(ABS, operand("x", x))


@method("tanh")
def tanh(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Compute the hyperbolic tangent (tanh activation), element-wise.

    A float input keeps its dtype; integers and bools give float32.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.tanh(ol.to_tensor([0.0, 1.0], "float64")).numpy()
    array([0.        , 0.76159416])
    >>> ol.to_tensor([-100.0, 100.0]).tanh().tolist()
    [-1.0, 1.0]
    """
    return apply(TANH, floating("x", x))
