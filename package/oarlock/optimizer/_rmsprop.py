"""RMSProp."""

import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock import _checks
from oarlock._engine.declarations import Slot
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, Shaped, passed_on
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative, share


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    rho: float
    #: 1 - rho
    rest: float
    #: The same if it is centered, and otherwise 0.
    centering: float
    epsilon: float
    momentum: float


class RMSProp(Optimizer):
    r"""Root mean square propagation (RMSProp): divide each gradient by its moving RMS.

    .. math::

        v &\leftarrow \rho v + (1 - \rho) g^2 \\
        a &\leftarrow \begin{cases} \rho a + (1 - \rho) g & \mathtt{centered} \\
            0 & \text{otherwise} \end{cases} \\
        b &\leftarrow \mu b + \frac{\eta g}{\sqrt{v - a^2 + \epsilon}} \\
        p &\leftarrow p - b

    Parameters
    ----------
    rho : float, default 0.95
        The exponential decay rate :math:`\rho` of the moving averages, in [0, 1).
    epsilon : float, default 1e-06
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    momentum : float, default 0.0
        The momentum factor :math:`\mu`, in [0, 1]; 0 turns momentum off.
    centered : bool, default False
        True uses centered RMSProp, which divides by the gradient's standard deviation and stores
        one more array; False divides by its root mean square. The variance is a difference
        that rounding would swamp, so with True ``moment_bits`` applies to the momentum alone.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> for centered in (False, True):  # a steady gradient has little variance
    ...     w = np.zeros(1)
    ...     opt = ol.optimizer.RMSProp(0.01, rho=0.5, centered=centered, parameters=[w])
    ...     for _ in range(6):
    ...         opt.apply_gradients([(w, [1.0])])
    ...     print(w.round(3))
    [-0.067]
    [-0.253]
    """

    slots = (
        Slot("mean_square", low_precision="_uncentered"),
        Slot("mean_grad", active="centered", low_precision=False),
        Slot("momentum", active="momentum"),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "rho": decay_rate,
        "epsilon": non_negative,
        "momentum": share,
        "centered": _checks.flag,
    }

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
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

    def settings_for(self, parameter: Shaped, settings: Arguments) -> Arguments:
        return settings | {"_uncentered": not settings["centered"]}

    @staticmethod
    def coefficients(
        rate: float, step: float, rho: float, epsilon: float, momentum: float, centered: float
    ) -> Coefficients:
        return Coefficients(rate, rho, 1 - rho, centered * (1 - rho), epsilon, momentum)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        mean_square = c.rho * state.mean_square + c.rest * grad * grad
        mean = c.rho * state.mean_grad + c.centering * grad
        # Rounding can leave the variance of a steady gradient below zero.
        divisor = math.sqrt(abs(mean_square - mean * mean) + c.epsilon)
        velocity = c.momentum * state.momentum + c.rate * grad / divisor
        return param - velocity, (mean_square, mean, velocity)
