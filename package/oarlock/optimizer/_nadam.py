"""NAdam."""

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

    moment_rate: float
    grad_rate: float
    beta1: float
    #: 1 - beta1
    rest1: float
    beta2: float
    #: 1 - beta2
    rest2: float
    epsilon: float


class NAdam(Optimizer):
    r"""Nesterov-accelerated Adam (NAdam), whose momentum grows during training.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        \mu &\leftarrow \beta_1 (1 - 0.5 \cdot 0.96^{t \psi}) \\
        \nu &\leftarrow \beta_1 (1 - 0.5 \cdot 0.96^{(t + 1) \psi}) \\
        \Pi &\leftarrow \mu \Pi \\
        d &\leftarrow \frac{\nu m}{1 - \nu \Pi} + \frac{(1 - \mu) g}{1 - \Pi} \\
        p &\leftarrow p - \frac{\eta d}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}

    The product of the momenta starts at :math:`\Pi_0 = 1`.

    Parameters
    ----------
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    momentum_decay : float, default 0.004
        The momentum decay :math:`\psi`, at least 0: the speed at which the momentum rises from half
        of ``beta1`` to all of it.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(2)
    >>> opt = ol.optimizer.NAdam(0.1, parameters=[w])
    >>> opt.apply_gradients([(w, [1000.0, -0.01])])
    >>> w.round(4)  # looking ahead, it goes a little further than Adam
    array([-0.1056,  0.1056])
    """

    slots = (Slot("moment1"), Slot("moment2"))
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "epsilon": non_negative,
        "momentum_decay": non_negative,
    }

    def __init__(
        self,
        learning_rate: Rate = 0.002,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        momentum_decay: float = 0.004,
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
        rate: float, step: float, beta1: float, beta2: float, epsilon: float, momentum_decay: float
    ) -> Coefficients:
        ratio = 0.96**momentum_decay
        lag = 0.5
        product = 1.0
        count = 0
        while count < step and product > 1e-17:  # below this, 1 - product is 1
            lag *= ratio
            product *= beta1 * (1 - lag)
            count += 1
        lag = 0.5 * 0.96 ** (step * momentum_decay)
        now, ahead = beta1 * (1 - lag), beta1 * (1 - lag * ratio)
        root = math.sqrt(1 - beta2**step)
        moment_rate = rate * root * ahead / (1 - product * ahead)
        grad_rate = rate * root * (1 - now) / (1 - product)
        return Coefficients(
            moment_rate, grad_rate, beta1, 1 - beta1, beta2, 1 - beta2, epsilon * root
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment1 = c.beta1 * state.moment1 + c.rest1 * grad
        moment2 = c.beta2 * state.moment2 + c.rest2 * grad * grad
        change = (c.moment_rate * moment1 + c.grad_rate * grad) / (math.sqrt(moment2) + c.epsilon)
        return param - change, (moment1, moment2)
