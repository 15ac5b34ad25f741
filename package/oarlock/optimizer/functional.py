"""Adam and AdamW as functions that update arrays in place, for callers who keep the state."""

import contextlib
import functools
import warnings
from typing import Any

import numpy as np

from oarlock import _writes
from oarlock._dtypes import COMPUTE, FLOAT_NAMES, DType, bfloat16, float32, float64
from oarlock._engine.description import Variant
from oarlock._runtime import devices, layout, lazy
from oarlock.optimizer._adam import Adam
from oarlock.optimizer._adamw import AdamW
from oarlock.optimizer._declarations import decay_rate, non_negative, step_count
from oarlock.optimizer._frameworks import HOLDERS, framework_of
from oarlock.optimizer._holders import dense_gradient
from oarlock.tensor import SparseRows, Tensor
from oarlock.tensor._convert import contents

__all__ = ["adam_", "adamw_"]

#: The arrays that are written, in the order of the engine's streams.
_WRITTEN = ("param", "master", "moment1", "moment2", "moment2_max")
_OPTIONAL = ("master", "moment2_max")


def _writable(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return contents(value)
    if not devices.is_array(value):
        raise TypeError(
            f"{name} is updated in place, so it must be an array or a Tensor, "
            f"not {type(value).__name__}"
        )
    return devices.adopt(value)


def _gradient(grad: Any, param: Any) -> Any:
    if isinstance(grad, SparseRows) and param.ndim:
        grad = grad.to_dense(len(param))
    return dense_gradient("grad", grad, param)


@functools.cache
def _compiled(cls: type[Adam], place: str, penalized: bool, *dtypes: DType | None) -> Any:
    """Check the types of the gradient and of each written array, and return their update."""
    grad, param, master, *moments = dtypes
    if grad is None or param is None or param not in COMPUTE:
        raise TypeError(f"param must be {FLOAT_NAMES}, not {param}")
    if master is not None and (master != float32 or param.itemsize != 2):
        raise TypeError(
            f"master must be float32 and param 16-bit, but they are {master} and {param}"
        )
    allowed = (float32, bfloat16) if COMPUTE[param] == float32 else (float64,)
    for name, dtype in zip(_WRITTEN[2:], moments, strict=True):
        if dtype is not None and dtype not in allowed:
            wanted = " or ".join(map(str, allowed))
            raise TypeError(f"{name} must be {wanted} for a {param} param, not {dtype}")
    model = cls(parameters=[np.zeros(0)])
    rule = model._stepper.entries(model._entry)[0].rule
    variant = Variant(rule, grad, param, master is not None, tuple(moments), penalized)
    return lazy.module("_engine.direct").Update(variant, place)


def _check_apart(arrays: list[Any]) -> None:
    named = {name: array for name, array in zip(_WRITTEN, arrays, strict=True) if array is not None}
    for name, array in named.items():
        if layout.overlaps_itself(array):
            raise ValueError(f"the elements of {name} share memory; pass a copy")
    clash = layout.shared(list(named.values()))
    if clash is not None:
        raise ValueError(f"{list(named)[clash]} overlaps another array; give each its own memory")


def _update(
    cls: Any, arrays: list[Any], step: Any, rate: Any, l2: float, settings: tuple[float, ...]
) -> None:
    """Check the gradient and the written arrays, in that order in ``arrays``, and update them."""
    numbers = step_count("step", step, 1), non_negative("learning_rate", rate), l2, settings
    foreign: list[tuple[str, Any]] = []
    given_grad = arrays[0]
    for index, name in enumerate(_WRITTEN, 1):
        array = arrays[index]
        if type(array) is not np.ndarray:
            if array is None and name in _OPTIONAL:
                continue
            if framework := framework_of(array):
                foreign.append((framework, array))
            array = arrays[index] = _writable(name, array)
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError(f"{name} is read-only; pass a copy")
    param = arrays[1]
    kind, shape, device = type(param), param.shape, param.device
    if type(arrays[0]) is not kind or arrays[0].dtype not in COMPUTE:
        arrays[0] = _gradient(arrays[0], param)
    dtypes: list[DType | None] = []
    for index, array in enumerate(arrays):
        dtypes.append(None if array is None else array.dtype)
        if array is not None and (type(array), array.shape, array.device) != (kind, shape, device):
            raise ValueError(
                f"{('grad', *_WRITTEN)[index]} has shape {list(array.shape)} on "
                f"{devices.place_of(array)}, but param has shape {list(shape)} on "
                f"{devices.place_of(param)}"
            )
    place = devices.place_of(param)
    update = _compiled(cls, place, l2 > 0, *dtypes)
    if place == "cpu":
        _run(update, arrays, numbers)
    else:
        with contextlib.ExitStack() as stack:
            for framework in filter(None, {framework_of(given_grad), *dict(foreign)}):
                stack.enter_context(HOLDERS[framework].gpu_context(place))
            _run(update, arrays, numbers)
    _writes.record([_writes.stamp_of(array) for array in arrays[1:] if array is not None])
    for framework, tensor in foreign:
        HOLDERS[framework].mark_written([tensor])
    if update.take_report():
        message = "some elements of param kept their values, as their update was not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _run(update: Any, arrays: list[Any], numbers: tuple[Any, ...]) -> None:
    if arrays[1].size and not update.try_dense(arrays, *numbers):
        _check_apart(arrays[1:])
        update.through_copies(arrays, *numbers)


def _settings(beta1: Any, beta2: Any, epsilon: Any) -> tuple[float, ...]:
    return decay_rate("beta1", beta1), decay_rate("beta2", beta2), non_negative("epsilon", epsilon)


def adam_(
    param: Any,
    grad: Any,
    *,
    moment1: Any,
    moment2: Any,
    step: int,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    moment2_max: Any = None,
    master: Any = None,
) -> None:
    r"""Take one step of :class:`~oarlock.optimizer.Adam` in place, on state that you keep.

    Parameters
    ----------
    param : array or Tensor
        The parameter to update: float16, bfloat16, float32 or float64, on the CPU or a GPU, in any
        memory layout. The other arrays have its shape and device.
    grad : array_like
        The gradient, which is not modified.
    moment1 : array or Tensor
        The first moment, updated in place; start it at zero. It is float64 if ``param`` is, else
        float32 or bfloat16.
    moment2 : array or Tensor
        The second moment, updated in place; start it at zero. It takes the same dtypes as
        ``moment1``.
    step : int
        The step count :math:`t` for bias correction, which is 1 in the first call.
    learning_rate : float, default 0.001
        The learning rate :math:`\eta`, at least 0.
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0.0
        The L2 regularization coefficient, at least 0, whose penalty is added to the gradient; 0
        turns it off.
    moment2_max : array or Tensor, optional
        The largest second moment so far, updated in place. Passing it turns AMSGrad on.
    master : array or Tensor, optional
        The float32 master weights of a float16 or bfloat16 ``param``, updated in place. Without
        them, such a ``param`` is rounded stochastically.

    Raises
    ------
    TypeError
        If an array to be updated is not an array or a Tensor, or has the wrong dtype. Nothing is
        changed.
    ValueError
        If the arrays differ in shape or device, are read-only or overlap, or a hyperparameter is
        out of range. Nothing is changed.

    Examples
    --------
    >>> import numpy as np
    >>> from oarlock.optimizer.functional import adam_
    >>> w, m, v = np.zeros(2), np.zeros(2), np.zeros(2)
    >>> adam_(w, np.array([10.0, -1.0]), moment1=m, moment2=v, step=1, learning_rate=0.1)
    >>> w.round(4), m.round(4), v.round(4)
    (array([-0.1,  0.1]), array([ 1. , -0.1]), array([0.1  , 0.001]))
    """
    arrays = [grad, param, master, moment1, moment2, moment2_max]
    penalty = non_negative("weight_decay", weight_decay)
    _update(Adam, arrays, step, learning_rate, penalty, _settings(beta1, beta2, epsilon))


def adamw_(
    param: Any,
    grad: Any,
    *,
    moment1: Any,
    moment2: Any,
    step: int,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    moment2_max: Any = None,
    master: Any = None,
) -> None:
    r"""Take one step of :class:`~oarlock.optimizer.AdamW` in place, on state that you keep.

    Parameters
    ----------
    param : array or Tensor
        The parameter to update: float16, bfloat16, float32 or float64, on the CPU or a GPU, in any
        memory layout. The other arrays have its shape and device.
    grad : array_like
        The gradient, which is not modified.
    moment1 : array or Tensor
        The first moment, updated in place; start it at zero. It is float64 if ``param`` is, else
        float32 or bfloat16.
    moment2 : array or Tensor
        The second moment, updated in place; start it at zero. It takes the same dtypes as
        ``moment1``.
    step : int
        The step count :math:`t` for bias correction, which is 1 in the first call.
    learning_rate : float, default 0.001
        The learning rate :math:`\eta`, at least 0.
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0.01
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.
    moment2_max : array or Tensor, optional
        The largest second moment so far, updated in place. Passing it turns AMSGrad on.
    master : array or Tensor, optional
        The float32 master weights of a float16 or bfloat16 ``param``, updated in place. Without
        them, such a ``param`` is rounded stochastically.

    Raises
    ------
    TypeError
        If an array to be updated is not an array or a Tensor, or has the wrong dtype. Nothing is
        changed.
    ValueError
        If the arrays differ in shape or device, are read-only or overlap, or a hyperparameter is
        out of range. Nothing is changed.

    Examples
    --------
    >>> import numpy as np
    >>> from oarlock.optimizer.functional import adamw_
    >>> w, m, v = np.ones(2), np.zeros(2), np.zeros(2)
    >>> gradient = np.array([0.0, 1.0])
    >>> adamw_(w, gradient, moment1=m, moment2=v, step=1, learning_rate=0.1, weight_decay=0.5)
    >>> w.round(4)  # the weight decays even where its gradient is zero
    array([0.95, 0.85])
    """
    arrays = [grad, param, master, moment1, moment2, moment2_max]
    settings = *_settings(beta1, beta2, epsilon), non_negative("weight_decay", weight_decay)
    _update(AdamW, arrays, step, learning_rate, 0.0, settings)
