"""Adagrad."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

from oarlock._backend.engine import Slot
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, arguments
from oarlock.optimizer._declarations import Check, non_negative


class Adagrad(Optimizer):
    r"""Divide each gradient by the root of the sum of its squares so far.

    .. math::

        v &\leftarrow v + g^2 \\
        p &\leftarrow p - \frac{\eta g}{\sqrt{v} + \epsilon}

    Parameters
    ----------
    epsilon : float, default 1e-06
        A small number :math:`\epsilon` that keeps the divisor above zero.
    initial_accumulator_value : float, default 0.0
        The value :math:`a` at which the sum starts: :math:`v_0 = a`.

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
        parameters: Iterable[Any] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: Clip | None = None,
        initial_accumulator_value: float = 0.0,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        use_lowprecision_moment: bool = False,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))

    @staticmethod
    def coefficients(rate: float, step: float, epsilon: float) -> Any:
        return rate, epsilon

    @staticmethod
    def rule(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        rate, epsilon = coefficients
        moment = state[0] + grad * grad
        return param - rate * grad / (math.sqrt(moment) + epsilon), (moment,)
