"""Adamax."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, passed_on
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    beta1: float
    #: 1 - beta1
    rest1: float
    beta2: float
    epsilon: float


class Adamax(Optimizer):
    r"""Adamax: Adam with the infinity norm of recent gradients in place of the second moment.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        u &\leftarrow \max(\beta_2 u + \epsilon, \lvert g \rvert) \\
        p &\leftarrow p - \frac{\eta}{1 - \beta_1^t} \, \frac{m}{u}

    Parameters
    ----------
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the infinity norm, in [0, 1).
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(1)
    >>> opt = ol.optimizer.Adamax(0.1, parameters=[w])
    >>> for gradient in (1.0, 100.0, 1.0):  # a spike sets the divisor, and then fades slowly
    ...     opt.apply_gradients([(w, [gradient])])
    ...     print(opt.state_dict()["state"]["0"]["inf_norm"].round(4))
    [1.]
    [100.]
    [99.9]

    References
    ----------
    Kingma and Ba, `Adam: A Method for Stochastic Optimization <https://arxiv.org/abs/1412.6980>`_.
    """

    slots = (Slot("moment"), Slot("inf_norm"))
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "epsilon": non_negative,
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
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
    def coefficients(
        rate: float, step: float, beta1: float, beta2: float, epsilon: float
    ) -> Coefficients:
        return Coefficients(rate / (1 - beta1**step), beta1, 1 - beta1, beta2, epsilon)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment = c.beta1 * state.moment + c.rest1 * grad
        inf_norm = np.maximum(c.beta2 * state.inf_norm + c.epsilon, abs(grad))
        return param - c.rate * moment / inf_norm, (moment, inf_norm)
