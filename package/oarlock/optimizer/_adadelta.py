"""Adadelta."""

import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, passed_on
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    epsilon: float
    rho: float
    #: 1 - rho
    rest: float


class Adadelta(Optimizer):
    r"""Adadelta: scale each gradient by the RMS of recent steps over that of recent gradients.

    .. math::

        v &\leftarrow \rho v + (1 - \rho) g^2 \\
        d &\leftarrow \frac{\sqrt{u + \epsilon}}{\sqrt{v + \epsilon}} \, g \\
        u &\leftarrow \rho u + (1 - \rho) d^2 \\
        p &\leftarrow p - \eta d

    The paper's rule has no learning rate; for it, pass ``learning_rate=1.0``.

    Parameters
    ----------
    epsilon : float, default 1e-06
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    rho : float, default 0.95
        The exponential decay rate :math:`\rho` of the moving averages, in [0, 1).

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(2)
    >>> opt = ol.optimizer.Adadelta(1.0, epsilon=1e-4, rho=0.75, parameters=[w])
    >>> opt.apply_gradients([(w, [1000.0, -10.0])])
    >>> w.round(4)  # epsilon, not the gradient, sets the size of the first step
    array([-0.02,  0.02])

    References
    ----------
    Zeiler, `ADADELTA: An Adaptive Learning Rate Method <https://arxiv.org/abs/1212.5701>`_.
    """

    slots = (Slot("avg_squared_grad"), Slot("avg_squared_update"))
    _setting_checks: ClassVar[dict[str, Check]] = {"epsilon": non_negative, "rho": decay_rate}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Iterable[object] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        use_lowprecision_moment: bool = False,
        ema_decay: float | None = None,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))

    @staticmethod
    def coefficients(rate: float, step: float, epsilon: float, rho: float) -> Coefficients:
        return Coefficients(rate, epsilon, rho, 1 - rho)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        squared_grad = c.rho * state.avg_squared_grad + c.rest * grad * grad
        ratio = (state.avg_squared_update + c.epsilon) / (squared_grad + c.epsilon)
        update = math.sqrt(ratio) * grad
        squared_update = c.rho * state.avg_squared_update + c.rest * update * update
        return param - c.rate * update, (squared_grad, squared_update)
