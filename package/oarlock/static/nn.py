"""Layers as functions, which make their own parameters."""

import math
from collections.abc import Callable

from oarlock import _checks
from oarlock.autograd._apply import is_symbolic, program_for
from oarlock.ir import UNKNOWN
from oarlock.nn._activations import relu, sigmoid, softmax
from oarlock.nn._create import AttrLike, create_parameter
from oarlock.ops import matmul_with_flatten, tanh
from oarlock.ops._operands import floating
from oarlock.tensor import Tensor
from oarlock.tensor._types import TensorLike

__all__ = ["fc"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": relu,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "tanh": tanh,
}


def fc(
    x: TensorLike,
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: AttrLike | None = None,
    bias_attr: AttrLike | bool | None = None,
    activation: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Fully connected (dense) layer, built on :func:`~oarlock.matmul_with_flatten`.

    Each call creates new parameters, in the float type of the input.

    Parameters
    ----------
    x : Tensor or list of Tensor
        The input. Each of several gets a weight of its own, and the products are added.
    size : int
        The number of output features.
    num_flatten_dims : int, default 1
        How many leading axes are kept; the rest are flattened. -1 keeps all but the last.
    weight_attr : ParamAttr, optional
        The weight's name, initializer and training settings. A str stands for the name, and an
        ``Assign`` for the initializer. By default the weight is Xavier uniform.
    bias_attr : ParamAttr or bool, optional
        The bias's name, initializer and training settings; False leaves the bias out. By default it
        starts at zero.
    activation : str, optional
        The activation function: ``"relu"``, ``"sigmoid"``, ``"softmax"`` or ``"tanh"``. By default
        there is none.
    name : str, optional
        The first part of the parameters' names. By default ``fc_0``, ``fc_1`` and so on within
        the program.

    Raises
    ------
    ValueError
        If ``activation`` is unknown, or if ``num_flatten_dims`` leaves no axis on one side or would
        flatten an axis of unknown length.

    Examples
    --------
    >>> import oarlock as ol
    >>> program = ol.static.Program()
    >>> with ol.static.program_guard(program):
    ...     scores = ol.static.nn.fc(ol.static.data("images", [None, 8, 8]), 10)
    >>> scores.shape, [p.shape for p in program.all_parameters()]
    ([-1, 10], [[64, 10], [10]])
    """
    if isinstance(x, list | tuple) and x and all(isinstance(item, Tensor) for item in x):
        inputs = [floating("x", item) for item in x]
    else:
        inputs = [floating("x", x)]
    size = _checks.integer("size", size, at_least=1)
    kept = _checks.integer("num_flatten_dims", num_flatten_dims)
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
    if name is None:
        taken = {str(p.name).partition(".")[0] for p in program_for(*inputs).all_parameters()}
        name = next(f"fc_{i}" for i in range(len(taken) + 1) if f"fc_{i}" not in taken)
    dtype = inputs[0].dtype
    place = "cpu" if is_symbolic(inputs[0]) else inputs[0].place
    splits = [item.ndim - 1 if kept == -1 else kept for item in inputs]
    weights, biases = [], []
    for i, (item, split) in enumerate(zip(inputs, splits, strict=True)):
        if not 0 < split < item.ndim or UNKNOWN in item.shape[split:]:
            raise ValueError(
                f"num_flatten_dims is {kept} and x has shape {item.shape}, but it must leave at "
                "least one axis on each side, and only known lengths to flatten"
            )
        shape, path = [math.prod(item.shape[split:]), size], f"{name}.weight{i or ''}"
        weights.append(create_parameter(shape, dtype, path, weight_attr, place=place))
        weights[-1]._outputs_last = True
    if bias_attr is not False:
        biases.append(create_parameter([size], dtype, f"{name}.bias", bias_attr, True, place=place))
    first, *rest = map(matmul_with_flatten, inputs, weights, splits)
    output = sum([*rest, *biases], first)
    return output if activation is None else _ACTIVATIONS[activation](output)
