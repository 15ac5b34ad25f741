"""Loss functions."""

from oarlock import _checks
from oarlock._dtypes import COMPUTE, Array, float32, int64
from oarlock._kernels import maths
from oarlock._kernels.maths import TWO, ZERO, Real
from oarlock._kernels.operations.views import View
from oarlock._runtime.layout import inverse
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import Emit, Kernels, Namespace, Operand, Primitive, Recipe, like
from oarlock.ir import Shaped, Signature
from oarlock.nn._activations import LOG_SOFTMAX
from oarlock.ops._formulas import binary, unary
from oarlock.ops._operands import (
    agree,
    as_type,
    axis_of,
    common_type,
    floating,
    index_operand,
    operand,
    operand_as,
    operands,
)
from oarlock.tensor._convert import check_range
from oarlock.tensor._tensor import Tensor
from oarlock.tensor._types import TensorLike


def _check_reduction(reduction: object) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def _infer_mse(x: Shaped, y: Shaped, reduction: str) -> Signature:
    if y.shape and not agree(x.shape, y.shape):
        raise ValueError(
            f"input has shape {list(x.shape)} but label has shape {list(y.shape)}; broadcasting "
            "would compare the wrong pairs, so reshape one of them"
        )
    return x.shape if reduction == "none" else (), x.dtype


def _squared_error(x: Real, y: Real) -> Real:
    return (x - y) * (x - y)


def _squared_error_grad(g: Real, x: Real, y: Real) -> Real:
    return TWO * g * (x - y)


def _mse(kernels: Kernels, x: View, y: View, reduction: str) -> View:
    if reduction == "none":
        return kernels.elementwise(_squared_error, [x, y], x.dtype)
    divisor, axes = x.size if reduction == "mean" else 1, tuple(range(x.ndim))
    return kernels.total([x, y.broadcast_to(x.shape)], axes, x.dtype, divisor, _squared_error)


def _mse_grad(kernels: Kernels, g: View, x: View, y: View, reduction: str) -> View:
    if reduction == "mean":
        g = kernels.divided(g, max(x.size, y.size), g.dtype)
    return kernels.elementwise(_squared_error_grad, [g, x, y], x.dtype)


def _mse_derivative(
    emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand, y: Operand, reduction: str
) -> Operand:
    return emit(MSE_GRAD, g, *((y, x) if i else (x, y)), reduction=reduction)


MSE_GRAD = Primitive(
    "mse_loss_grad",
    lambda g, x, y, reduction: (x.shape or y.shape, x.dtype),
    Recipe(_mse_grad),
    settings=("reduction",),
)
MSE = Primitive(
    "mse_loss",
    _infer_mse,
    Recipe(_mse),
    _mse_derivative,
    {0: (0, 1), 1: (0, 1)},
    ("reduction",),
    checks=True,
    broadcasts=True,
)


def mse_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", *, name: str | None = None
) -> Tensor:
    """Mean squared error (MSE) loss between predictions and targets, for regression.

    16-bit inputs are computed in float32, and the loss is rounded once.

    Parameters
    ----------
    input : Tensor or array_like
        The predictions.
    label : Tensor or array_like
        The targets, of the same shape, or one number.
    reduction : str, default "mean"
        The reduction: ``"mean"`` averages the losses, ``"sum"`` adds them, and ``"none"`` returns
        each one.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If the shapes differ, even where they would broadcast.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.nn.functional.mse_loss([1.0, 2.0], [1.0, 5.0]).item()
    4.5
    """
    _check_reduction(reduction)
    if isinstance(input, Tensor) and isinstance(label, Tensor):
        x, y = input, label
    else:
        x, y = operands([("input", input), ("label", label)])
    dtype = x._data.dtype
    if dtype != y._data.dtype:
        dtype = common_type(dtype, y._data.dtype)
    if dtype not in COMPUTE:
        dtype = float32
    # From the arguments again, so that a list or integers are not rounded to 16 bits on the way.
    x = operand_as("input", input, COMPUTE[dtype], x)
    y = operand_as("label", label, COMPUTE[dtype], x)
    return as_type(apply(MSE, x, y, reduction=reduction), dtype)


def _infer_entropy(x: Shaped, label: Shaped, reduction: str, **_: object) -> Signature:
    if not (agree(label.shape, x.shape[:-1]) or agree(label.shape, (*x.shape[:-1], 1))):
        raise ValueError(
            f"label must hold one class for each row of input, so its shape must be "
            f"{list(x.shape[:-1])}, not {list(label.shape)}; for probabilities, "
            "pass soft_label=True"
        )
    return label.shape if reduction == "none" else (), x.dtype


def _kept(label: Array, ignore_index: int) -> tuple[Array, Array]:
    """Return the rows whose label counts, and those labels."""
    label = label.astype("int64", copy=False).ravel()
    rows = (label != ignore_index).nonzero()[0]
    return rows, label if len(rows) == len(label) else label[rows]


def _check_labels(x: Array, label: Array, ignore_index: int, **_: object) -> None:
    check_range("label", _kept(label, ignore_index)[1], x.shape[-1])


def _entropy_derivative(
    emit: Emit[Operand],
    i: int,
    g: Operand,
    result: Operand,
    x: Operand,
    label: Operand,
    **settings: object,
) -> Operand:
    return emit(ENTROPY_GRAD, g, x, label, **settings)


_SETTINGS = ("ignore_index", "reduction", "smoothing")
ENTROPY_GRAD = Primitive(
    "cross_entropy_grad",
    like(1),
    Recipe(lambda kernels, *views, **settings: kernels.entropy_gradient(*views, **settings)),
    settings=_SETTINGS,
)
#: The usual case in one operation: scores, and one class for each row.
ENTROPY = Primitive(
    "cross_entropy",
    _infer_entropy,
    Recipe(
        lambda kernels, *views, **settings: kernels.entropy(*views, **settings),
        validate=_check_labels,
    ),
    _entropy_derivative,
    {0: (0, 1)},
    _SETTINGS,
    checks=True,
)
#: A logarithm that passes back 0 for 0, even at a probability of 0.
LOG_PROBABILITY = unary(
    "log_probability", lambda x: maths.log(x), lambda g, x: g if g == ZERO else g / x
)
#: x * y, but 0 where x is, so that a class that is masked with -inf adds nothing.
WEIGH = binary(
    "weigh",
    lambda x, y: x if x == ZERO else x * y,
    (lambda g, y: g * y, (1,)),
    (lambda g, x: g * x, (0,)),
)


def cross_entropy(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    *,
    name: str | None = None,
) -> Tensor:
    """Softmax cross-entropy loss between logits and class labels, for classification.

    16-bit inputs are computed in float32, and the loss is rounded once.

    Parameters
    ----------
    input : Tensor or array_like
        The logits: an unnormalized score for each class, along ``axis``.
    label : Tensor or array_like
        The integer class indices, from 0, in the shape of ``input`` with ``axis`` left out or of
        length 1.
    weight : Tensor or array_like, optional
        The class weights, one for each class; the mean is then a weighted one. By default all
        classes count equally.
    ignore_index : int, default -100
        A label, such as padding, whose samples add nothing to the loss or its gradient, and are not
        counted in the mean. Soft labels have none.
    reduction : str, default "mean"
        The reduction: ``"mean"`` averages the losses, ``"sum"`` adds them, and ``"none"`` returns
        each one.
    soft_label : bool, default False
        True takes soft labels: a probability for each class, in the shape of ``input``. False takes
        class indices.
    axis : int, default -1
        The axis of the classes.
    use_softmax : bool, default True
        True applies softmax to ``input``; False takes it as probabilities.
    label_smoothing : float, default 0.0
        Label smoothing, from 0 to 1: the share of each label that is spread evenly over all the
        classes. 0 turns it off.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    TypeError
        If a label is not a whole number and ``soft_label`` is False.
    ValueError
        If a label is out of range or the shapes do not fit.

    Examples
    --------
    >>> import oarlock as ol
    >>> scores = ol.Parameter([[0.0, 0.0], [0.0, 1000.0]])
    >>> loss = ol.nn.functional.cross_entropy(scores, [0, 1])
    >>> print(f"{loss:.4f}")  # (log(2) + 0) / 2
    0.3466
    >>> loss.backward()
    >>> scores.grad.tolist()
    [[-0.25, 0.25], [0.0, 0.0]]
    """
    _check_reduction(reduction)
    x = floating("input", input)
    dtype, ndim = x._data.dtype, x._data.ndim
    axis = axis_of("axis", axis, ndim)
    if type(ignore_index) is not int:
        ignore_index = _checks.integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit int64, but is {ignore_index}")
    smoothing = label_smoothing
    if type(smoothing) is not float or smoothing:
        smoothing = _checks.real("label_smoothing", smoothing, at_least=0, at_most=1)
    soft = soft_label is not False and _checks.flag("soft_label", soft_label)
    if soft:
        label = operand_as("label", label, COMPUTE[dtype], x)
    else:
        label = index_operand("label", label, x)
    x = as_type(x, COMPUTE[dtype])
    order = None
    if axis != ndim - 1:
        order = [*range(axis), *range(axis + 1, ndim), axis]
        x, label = x.transpose(order), label.transpose(order) if label.ndim == ndim else label
    scores = use_softmax is True or _checks.flag("use_softmax", use_softmax)
    if scores and weight is None and not soft:
        loss = apply(
            ENTROPY,
            x,
            as_type(label, int64),
            ignore_index=ignore_index,
            reduction=reduction,
            smoothing=smoothing,
        )
    else:
        logs = apply(LOG_SOFTMAX, x, axis=ndim - 1) if scores else apply(LOG_PROBABILITY, x)
        loss = _from_logs(logs, label, weight, ignore_index, reduction, soft, smoothing)
    if order and loss.ndim == ndim:
        loss = loss.transpose(inverse(order))
    return as_type(loss, dtype)


def _infer_target(
    label: Shaped, x: Shaped, ignore_index: int, soft: bool, smoothing: float
) -> Signature:
    if not soft:
        _infer_entropy(x, label, "none")
    elif not agree(label.shape, x.shape):
        raise ValueError(
            f"with soft_label=True, label must have the shape of input, {list(x.shape)}, "
            f"not {list(label.shape)}"
        )
    return x.shape, x.dtype


def _target(
    xp: Namespace, label: Array, x: Array, ignore_index: int, soft: bool, smoothing: float
) -> Array:
    classes = x.shape[-1]
    if soft:
        smoothed: Array = label * (1 - smoothing) + smoothing / classes
        return smoothed
    rows, columns = _kept(label, ignore_index)
    check_range("label", columns, classes)
    target = xp.zeros((label.size, classes), x.dtype)
    target[rows] = smoothing / classes
    target[rows, columns] += 1 - smoothing
    return target.reshape(x.shape)


TARGET_GRAD = Primitive(
    "target_grad",
    like(0),
    settings=("smoothing",),
    forward=lambda xp, g, smoothing: g * (1 - smoothing),
)
#: The probability that the labels give to each class; all zero in a row that is ignored.
TARGET = Primitive(
    "target",
    _infer_target,
    None,
    lambda emit, i, g, result, *_, smoothing, **__: emit(TARGET_GRAD, g, smoothing=smoothing),
    settings=("ignore_index", "soft", "smoothing"),
    forward=_target,
    checks=True,
)


def _from_logs(
    logs: Tensor,
    label: Tensor,
    weight: TensorLike | None,
    ignore_index: int,
    reduction: str,
    soft: bool,
    smoothing: float,
) -> Tensor:
    """Return the cross-entropy with soft labels or weights, from log-probabilities."""
    settings = {"ignore_index": ignore_index, "soft": soft, "smoothing": smoothing}
    target = apply(TARGET, label, logs.detach(), **settings)
    keepdim = label.ndim == logs.ndim
    losses = 0 - apply(WEIGH, target, logs).sum(-1, keepdim=keepdim)
    if weight is not None:
        weight = as_type(operand("weight", weight, logs), logs.dtype)
        if not agree(weight._data.shape, logs._data.shape[-1:]):
            raise ValueError(
                f"weight must have shape {logs.shape[-1:]}, one for each class, not {weight.shape}"
            )
        target = target * weight
        losses = apply(WEIGH, target.sum(-1, keepdim=keepdim), losses)
    if reduction == "none":
        return losses
    if reduction == "sum" or (soft and weight is None):
        return losses.sum() if reduction == "sum" else losses.mean()
    count = target.sum()
    return losses.sum() / (count + (count == 0))
