"""Activation functions."""

from oarlock._dtypes import Array, int32, int64
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import RESULT, Emit, Formula, Namespace, Operand, Primitive, like
from oarlock.ir import DTypeLike
from oarlock.ops._blocks import in_blocks
from oarlock.ops._elementwise import unary
from oarlock.ops._operands import as_type, axis_of, floating, operand
from oarlock.tensor._convert import as_dtype
from oarlock.tensor._tensor import Tensor
from oarlock.tensor._types import TensorLike


def _relu(xp: Namespace, x: Array) -> Array:
    zeros = xp.zeros(x.shape, x.dtype)  # NumPy's maximum is vectorised only between two arrays
    return xp.maximum(x, zeros, out=zeros)


def _relu_grad(xp: Namespace, g: Array, y: Array) -> Array:
    # Masking the bits is as fast as a product, and an infinite g still gives 0 where y is.
    return (g.view(int32 if g.itemsize == 4 else int64) * (y > 0)).view(g.dtype)


@in_blocks
def _sigmoid_grad(xp: Namespace, g: Array, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))  # y * (1 - y) would lose every digit once y rounds to 1
    gradient: Array = g * small / xp.square(1 + small)
    return gradient


@in_blocks
def _softmax(xp: Namespace, x: Array, axis: int) -> Array:
    powers = xp.exp(x - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, keepdims=True)
    return powers


@in_blocks
def _softmax_grad(xp: Namespace, g: Array, x: Array, axis: int) -> Array:
    y = _softmax(xp, x, axis=axis)  # a stored 16-bit result is too coarse for this difference
    gradient: Array = y * (g - (g * y).sum(axis, keepdims=True))
    return gradient


@in_blocks
def _log_softmax(xp: Namespace, x: Array, axis: int) -> Array:
    shifted: Array = x - x.max(axis, keepdims=True)
    shifted -= xp.log(xp.exp(shifted).sum(axis, keepdims=True))
    return shifted


@in_blocks
def _log_softmax_grad(xp: Namespace, g: Array, y: Array, axis: int) -> Array:
    totals = g.sum(axis, keepdims=True)
    shares = xp.exp(y) * totals
    xp.copyto(shares, 0, where=totals == 0)  # a row that counts for nothing may be all -inf, or NaN
    gradient: Array = g - shares
    return gradient


def _along_axis(name: str, forward: Formula, gradient: Formula, reads: int) -> Primitive:
    backward = Primitive(f"{name}_grad", like(0), gradient, settings=("axis",))

    def derivative(
        emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand, axis: int
    ) -> Operand:
        return emit(backward, g, result if reads == RESULT else x, axis=axis)

    return Primitive(name, like(0), forward, derivative, {0: (reads,)}, ("axis",))


RELU = unary("relu", _relu, _relu_grad, RESULT)
SIGMOID = unary("sigmoid", in_blocks(lambda xp, x: 1 / (1 + xp.exp(-x))), _sigmoid_grad)
SOFTMAX = _along_axis("softmax", _softmax, _softmax_grad, 0)
LOG_SOFTMAX = _along_axis("log_softmax", _log_softmax, _log_softmax_grad, RESULT)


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
        x = as_type(operand("x", x), as_dtype(dtype, floating=True))
    x = floating("x", x)
    return apply(SOFTMAX, x, axis=axis_of("axis", axis, x.ndim))
