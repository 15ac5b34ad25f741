"""RAdam."""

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
    beta1: float
    #: 1 - beta1
    rest1: float
    beta2: float
    #: 1 - beta2
    rest2: float
    #: What is added to the root.
    floor: float
    #: 1 once the second moment is trusted, and 0 until then.
    adapts: float


class RAdam(Optimizer):
    r"""Rectified Adam (RAdam): use the second moment only once its estimate is reliable.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        L &\leftarrow \frac{2}{1 - \beta_2} - 1 \\
        \rho &\leftarrow L - \frac{2 t \beta_2^t}{1 - \beta_2^t} \\
        r &\leftarrow \begin{cases}
            \sqrt{\frac{(\rho - 4) (\rho - 2) L}{(L - 4) (L - 2) \rho}} \,
            \frac{\sqrt{1 - \beta_2^t}}{\sqrt{v} + \epsilon} & \rho > 5 \\
            1 & \text{otherwise} \end{cases} \\
        p &\leftarrow p - \frac{\eta r m}{1 - \beta_1^t}

    Parameters
    ----------
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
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
    >>> w = np.zeros(2)
    >>> opt = ol.optimizer.RAdam(0.1, parameters=[w])
    >>> for step in range(1, 7):  # the sixth step is the first that ignores the gradient's size
    ...     before = w.copy()
    ...     opt.apply_gradients([(w, [1.0, 10.0])])
    ...     if step >= 5:
    ...         print((before - w).round(4))
    [0.1 1. ]
    [0.0026 0.0026]

    References
    ----------
    Liu et al.,
    `On the Variance of the Adaptive Learning Rate and Beyond <https://arxiv.org/abs/1908.03265>`_.
    """

    slots = (Slot("moment1"), Slot("moment2"))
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
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)
        rate /= 1 - beta1**step
        if length <= 5:  # the divisor is 1
            return Coefficients(rate, beta1, 1 - beta1, beta2, 1 - beta2, floor=1.0, adapts=0.0)
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        rate *= math.sqrt(ratio * (1 - beta2**step))
        return Coefficients(rate, beta1, 1 - beta1, beta2, 1 - beta2, floor=epsilon, adapts=1.0)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment1 = c.beta1 * state.moment1 + c.rest1 * grad
        moment2 = c.beta2 * state.moment2 + c.rest2 * grad * grad
        divisor = math.sqrt(moment2 if c.adapts else c.adapts) + c.floor
        return param - c.rate * moment1 / divisor, (moment1, moment2)
