"""Adagrad."""

import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, passed_on
from oarlock.optimizer._machinery.checks import Check, non_negative


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    epsilon: float


class Adagrad(Optimizer):
    r"""Adaptive gradient (Adagrad): divide each gradient by the root of its summed squares.

    .. math::

        v &\leftarrow v + g^2 \\
        p &\leftarrow p - \frac{\eta g}{\sqrt{v} + \epsilon}

    Parameters
    ----------
    epsilon : float, default 1e-06
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    initial_accumulator_value : float, default 0.0
        The initial value :math:`a` of the sum of squared gradients, at least 0: :math:`v_0 = a`.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(2)
    >>> opt = ol.optimizer.Adagrad(1.0, parameters=[w])
    >>> for gradient in ([1.0, 0.0], [1.0, 0.0], [1.0, 1.0]):  # a rare gradient takes a full step
    ...     opt.apply_gradients([(w, gradient)])
    ...     print(w.round(3))
    [-1.  0.]
    [-1.707  0.   ]
    [-2.284 -1.   ]
    """

    slots = (Slot("moment", initial="initial_accumulator_value"),)
    _setting_checks: ClassVar[dict[str, Check]] = {
        "epsilon": non_negative,
        "initial_accumulator_value": non_negative,
    }

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameters: Iterable[object] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: Clip | None = None,
        initial_accumulator_value: float = 0.0,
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
    def coefficients(rate: float, step: float, epsilon: float) -> Coefficients:
        return Coefficients(rate, epsilon)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment = state.moment + grad * grad
        return param - c.rate * grad / (math.sqrt(moment) + c.epsilon), (moment,)
