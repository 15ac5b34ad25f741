"""Arithmetic, comparisons and functions of single elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array, float32, float64, int64
from oarlock._kernels import maths
from oarlock._kernels.maths import ONE, TWO, ZERO, Real
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import RESULT, Namespace, Primitive, like
from oarlock.ops._formulas import binary, mapped, unary
from oarlock.ops._operands import as_type, broadcast, floating, operand, operand_as, pair
from oarlock.tensor._convert import check_fits
from oarlock.tensor._tensor import Tensor, method, wrap
from oarlock.tensor._types import TensorLike

_BOOL = np.dtype(bool)


def _pow_grad_x(g: Real, x: Real, y: Real) -> Real:
    return g * y * maths.power(x, y if y == ZERO else y - ONE)  # x ** 0 is flat, also at x = 0


def _pow_grad_y(g: Real, x: Real, y: Real) -> Real:
    return g * maths.power(x, y) * maths.log(ONE if x == ZERO and y >= ZERO else x)  # as is 0 ** y


def _abs_grad(g: Real, x: Real) -> Real:
    return g * (ONE if x > ZERO else -ONE if x < ZERO else x)


def _tanh_grad(g: Real, x: Real) -> Real:
    small = maths.decay(-TWO * maths.absolute(x))  # 1 - y * y would lose its digits as y nears 1
    return g * (TWO * TWO * small / ((ONE + small) * (ONE + small)))


ADD = binary("add", lambda x, y: x + y, None, None, role="add")
SUBTRACT = binary("subtract", lambda x, y: x - y, None, (lambda g: -g, ()))
MULTIPLY = binary(
    "multiply", lambda x, y: x * y, (lambda g, y: g * y, (1,)), (lambda g, x: g * x, (0,))
)
DIVIDE = binary(
    "divide",
    lambda x, y: x / y,
    (lambda g, y: g / y, (1,)),
    (lambda g, x, y: -g * (x / y) / y, (0, 1)),
)
POW = binary("pow", lambda x, y: maths.power(x, y), (_pow_grad_x, (0, 1)), (_pow_grad_y, (0, 1)))
#: The usual exponents need no logarithm.
_POWERS = {
    exponent: binary("pow", value, (gradient, (0,)))
    for exponent, value, gradient in [
        (2, lambda x, y: x * x, lambda g, x: (g + g) * x),
        (3, lambda x, y: x * x * x, lambda g, x: (g + g + g) * (x * x)),
        (0.5, lambda x, y: maths.sqrt(x), lambda g, x: g / (TWO * maths.sqrt(x + ZERO))),
        (-1, lambda x, y: ONE / x, lambda g, x: -g / x / x),
    ]
}
NEGATIVE = mapped("negative", like(0), lambda x: -x)
NEGATIVE.derivative = lambda emit, i, g, result, x: emit(NEGATIVE, g)
EXP = unary("exp", lambda x: maths.exp(x), lambda g, y: g * y, RESULT)
LOG = unary("log", lambda x: maths.log(x), lambda g, x: g / x)
SQRT = unary("sqrt", lambda x: maths.sqrt(x), lambda g, y: g / (y + y), RESULT)
ABS = unary("abs", lambda x: maths.absolute(x), _abs_grad)
TANH = unary("tanh", lambda x: maths.tanh(x), _tanh_grad)


def _with_number(
    x: Tensor, number: float | np.integer | np.floating, compared: bool
) -> tuple[Tensor, Tensor]:
    """Return ``x`` and a number as operands. The number never widens a float ``x``."""
    if x._data.dtype not in COMPUTE:
        if isinstance(number, float | np.floating):
            x = as_type(x, float64 if compared else float32)
        elif x.dtype == _BOOL or not np.iinfo(x.dtype).min <= number <= np.iinfo(x.dtype).max:
            check_fits("the number", int64, int(number))
            x = as_type(x, int64)
    dtype = COMPUTE.get(x._data.dtype, x._data.dtype)
    with np.errstate(over="ignore"):
        if compared:  # so that 0.1 in 16 bits equals 0.1, as it does in float32
            number = x._data.dtype.type(dtype.type(number))
        return x, wrap(dtype.type(number))


def _comparable(x: Tensor, data: object) -> tuple[Tensor, Tensor]:
    """Return two operands of one type. Integers meet floats in float64, to keep their digits."""
    y = operand("y", data, x)
    integers, floats = (x, y) if x.dtype.kind in "iu" else (y, x)
    if integers.dtype.kind in "iu" and floats.dtype in COMPUTE:
        return as_type(x, float64), operand_as("y", data, float64, x)
    return pair(x, y)


def _operator(
    primitive: Primitive, *, reflected: bool = False
) -> Callable[[Tensor, object], Tensor]:
    compared = primitive.derivative is None
    meet = _comparable if compared else pair

    def operate(x: Tensor, y: object) -> Any:
        if isinstance(y, Tensor):
            x, y = meet(x, y)
        elif isinstance(y, int | float | np.integer | np.floating):
            x, y = _with_number(floating("x", x) if primitive is DIVIDE else x, y, compared)
            if primitive is POW and not reflected and x._data.dtype in COMPUTE:
                return apply(_POWERS.get(float(y._data), POW), x, y)
        elif isinstance(y, list | tuple) or hasattr(y, "__array__") or hasattr(y, "__dlpack__"):
            x, y = meet(x, y)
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

    return Primitive(
        name, lambda x, y: (broadcast(x.shape, y.shape), _BOOL), forward=forward, checks=True
    )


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
