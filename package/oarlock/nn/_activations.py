"""Activation functions."""

from oarlock._dtypes import COMPUTE
from oarlock._kernels import maths
from oarlock._kernels.maths import ONE, ZERO, Real
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import RESULT, Emit, Operand, Primitive, Recipe, like
from oarlock.ir import DTypeLike
from oarlock.ops._formulas import unary
from oarlock.ops._operands import as_type, axis_of, floating, operand_as
from oarlock.tensor._convert import as_dtype
from oarlock.tensor._tensor import Tensor
from oarlock.tensor._types import TensorLike


def _sigmoid(x: Real) -> Real:
    small = maths.decay(-maths.absolute(x))
    return (small if x < ZERO else ONE) / (ONE + small)


def _sigmoid_grad(g: Real, x: Real) -> Real:
    small = maths.decay(-maths.absolute(x))  # y * (1 - y) would lose every digit as y nears 1
    return g * small / ((ONE + small) * (ONE + small))


def _along_axis(name: str, value: Recipe, gradient: Recipe) -> Primitive:
    """Define an operation on float32 or float64, whose gradient comes from its result."""
    backward = Primitive(f"{name}_grad", like(0), gradient, settings=("axis",))

    def derivative(
        emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand, axis: int
    ) -> Operand:
        return emit(backward, g, result, axis=axis)

    return Primitive(name, like(0), value, derivative, {0: (RESULT,)}, ("axis",))


RELU = unary(
    "relu", lambda x: ZERO if x <= ZERO else x, lambda g, y: g if y > ZERO else ZERO, RESULT, "relu"
)
SIGMOID = unary("sigmoid", _sigmoid, _sigmoid_grad)
SOFTMAX = _along_axis(
    "softmax",
    Recipe(lambda kernels, x, axis: kernels.softmax(x, axis=axis)),
    Recipe(lambda kernels, g, y, axis: kernels.softmax_gradient(g, y, axis=axis)),
)
LOG_SOFTMAX = _along_axis(
    "log_softmax",
    Recipe(lambda kernels, x, axis: kernels.log_softmax(x, axis=axis)),
    Recipe(lambda kernels, g, y, axis: kernels.log_softmax_gradient(g, y, axis=axis)),
)


def relu(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Rectified linear unit (ReLU) activation: ``max(x, 0)``, element-wise.

    A float input keeps its dtype; integers and bools give float32. The gradient at zero is zero.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.nn.functional.relu([-1.0, 2.0]).tolist()
    [0.0, 2.0]
    """
    return apply(RELU, floating("x", x))


def sigmoid(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Sigmoid (logistic) activation: :math:`1 / (1 + e^{-x})`, element-wise.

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
    >>> ol.nn.functional.sigmoid([-1000.0, 0.0, 1000.0]).tolist()
    [0.0, 0.5, 1.0]
    """
    return apply(SIGMOID, floating("x", x))


def softmax(
    x: TensorLike, axis: int = -1, dtype: DTypeLike | None = None, *, name: str | None = None
) -> Tensor:
    """Softmax activation: turn logits into probabilities that sum to 1 along an axis.

    The maximum is subtracted first, so large logits do not overflow. A float input keeps its dtype;
    integers and bools give float32.

    Parameters
    ----------
    x : Tensor or array_like
        The logits.
    axis : int, default -1
        The axis of the classes.
    dtype : str or dtype, optional
        A float type to which the input is cast first. By default it is not cast.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If ``axis`` is out of range.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.nn.functional.softmax([1000.0, 1000.0, 0.0]).tolist()
    [0.5, 0.5, 0.0]
    """
    if dtype is not None:
        x = operand_as("x", x, as_dtype(dtype, floating=True))
    x = floating("x", x)
    axis, stored = axis_of("axis", axis, x._data.ndim), x._data.dtype
    # A 16-bit result would be too coarse for the difference that its gradient takes.
    return as_type(apply(SOFTMAX, as_type(x, COMPUTE[stored]), axis=axis), stored)
