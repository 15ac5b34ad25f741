"""Adam."""

import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock import _checks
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
    #: 1 - beta2
    rest2: float
    epsilon: float
    #: The share of each weight that AdamW takes away.
    decay: float


def coefficients_with(
    rate: float, step: float, beta1: float, beta2: float, epsilon: float, weight_decay: float
) -> Coefficients:
    """Return the coefficients of Adam, or with a decay those of AdamW."""
    # The bias of the second moment is moved out of the root, which saves a division.
    root = math.sqrt(1 - beta2**step)
    return Coefficients(
        rate=rate * root / (1 - beta1**step),
        beta1=beta1,
        rest1=1 - beta1,
        beta2=beta2,
        rest2=1 - beta2,
        epsilon=epsilon * root,
        decay=rate * weight_decay,
    )


class Adam(Optimizer):
    r"""Adaptive moment estimation (Adam): scale each step by the gradient's first two moments.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        u &\leftarrow \begin{cases} \max(u, v) & \mathtt{amsgrad} \\
            v & \text{otherwise} \end{cases} \\
        p &\leftarrow p - \eta \, \frac{m / (1 - \beta_1^t)}{\sqrt{u / (1 - \beta_2^t)} + \epsilon}

    Parameters
    ----------
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    amsgrad : bool, default False
        True uses AMSGrad, which divides by the largest second moment so far and stores one more
        array; False divides by the current one.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(3)
    >>> opt = ol.optimizer.Adam(0.1, parameters=[w])
    >>> opt.apply_gradients([(w, np.array([1000.0, 0.01, -1.0]))])
    >>> w.round(4)  # the size of a step does not depend on that of the gradient
    array([-0.1, -0.1,  0.1])

    References
    ----------
    Kingma and Ba, `Adam: A Method for Stochastic Optimization <https://arxiv.org/abs/1412.6980>`_.
    """

    slots = (
        Slot("moment1"),
        Slot("moment2"),
        Slot("moment2_max", active="amsgrad", fallback="moment2"),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "epsilon": non_negative,
        "amsgrad": _checks.flag,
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
        amsgrad: bool = False,
        use_multi_tensor: bool = False,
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
        return coefficients_with(rate, step, beta1, beta2, epsilon, 0.0)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment1 = c.beta1 * state.moment1 + c.rest1 * grad
        moment2 = c.beta2 * state.moment2 + c.rest2 * grad * grad
        # Without amsgrad, moment2_max reads as zero.
        largest = state.moment2_max if state.moment2_max > moment2 else moment2
        change = c.rate * moment1 / (math.sqrt(largest) + c.epsilon)
        return param - change, (moment1, moment2, largest)
