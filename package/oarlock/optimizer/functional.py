"""Adam and AdamW as functions that update arrays in place, for callers who keep the state."""

from oarlock.optimizer._adam import Adam
from oarlock.optimizer._adamw import AdamW
from oarlock.optimizer._machinery import in_place
from oarlock.optimizer._machinery.checks import decay_rate, non_negative
from oarlock.tensor import SparseRows
from oarlock.tensor._types import SupportsDLPack, TensorLike

__all__ = ["adam_", "adamw_"]


def _settings(beta1: float, beta2: float, epsilon: float) -> dict[str, float]:
    return {
        "beta1": decay_rate("beta1", beta1),
        "beta2": decay_rate("beta2", beta2),
        "epsilon": non_negative("epsilon", epsilon),
    }


def adam_(
    param: SupportsDLPack,
    grad: TensorLike | SparseRows,
    *,
    moment1: SupportsDLPack,
    moment2: SupportsDLPack,
    step: int,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    moment2_max: SupportsDLPack | None = None,
    master: SupportsDLPack | None = None,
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
    arrays: list[object] = [grad, param, master, moment1, moment2, moment2_max]
    penalty = non_negative("weight_decay", weight_decay)
    in_place.update(Adam, arrays, step, learning_rate, penalty, _settings(beta1, beta2, epsilon))


def adamw_(
    param: SupportsDLPack,
    grad: TensorLike | SparseRows,
    *,
    moment1: SupportsDLPack,
    moment2: SupportsDLPack,
    step: int,
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    moment2_max: SupportsDLPack | None = None,
    master: SupportsDLPack | None = None,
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
    arrays: list[object] = [grad, param, master, moment1, moment2, moment2_max]
    settings = _settings(beta1, beta2, epsilon)
    settings["weight_decay"] = non_negative("weight_decay", weight_decay)
    in_place.update(AdamW, arrays, step, learning_rate, 0.0, settings)
