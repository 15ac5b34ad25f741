"""Lion."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, passed_on
from oarlock.optimizer._machinery.checks import Check, decay_rate


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    beta1: float
    #: 1 - beta1
    rest1: float
    beta2: float
    #: 1 - beta2
    rest2: float
    decay: float


class Lion(Optimizer):
    r"""Evolved sign momentum (Lion): step by the sign of a moving average of the gradient.

    .. math::

        p &\leftarrow (1 - \eta \lambda) \, p
            - \eta \operatorname{sign}(\beta_1 m + (1 - \beta_1) g) \\
        m &\leftarrow \beta_2 m + (1 - \beta_2) g

    Every element that moves does so by the full learning rate, so use a smaller one than for AdamW.

    Parameters
    ----------
    beta1 : float, default 0.9
        The interpolation factor :math:`\beta_1`, in [0, 1): the share of the momentum in the
        direction of a step.
    beta2 : float, default 0.99
        The exponential decay rate :math:`\beta_2` of the momentum, in [0, 1).
    weight_decay : float, default 0.0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off. A
        parameter's own regularizer replaces it.

    Raises
    ------
    TypeError
        If ``weight_decay`` is an ``L1Decay`` or ``L2Decay``, and not a number.
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(3)
    >>> opt = ol.optimizer.Lion(0.1, parameters=[w])
    >>> opt.apply_gradients([(w, [1000.0, -1e-12, 0.0])])
    >>> w
    array([-0.1,  0.1,  0. ])

    References
    ----------
    Chen et al.,
    `Symbolic Discovery of Optimization Algorithms <https://arxiv.org/abs/2302.06675>`_.
    """

    slots = (Slot("moment"),)
    _setting_checks: ClassVar[dict[str, Check]] = {"beta1": decay_rate, "beta2": decay_rate}

    def __init__(
        self,
        learning_rate: Rate = 0.0001,
        beta1: float = 0.9,
        beta2: float = 0.99,
        parameters: Iterable[object] | None = None,
        weight_decay: float = 0.0,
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
        rate: float, step: float, beta1: float, beta2: float, weight_decay: float
    ) -> Coefficients:
        return Coefficients(rate, beta1, 1 - beta1, beta2, 1 - beta2, decay=rate * weight_decay)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        blend = c.beta1 * state.moment + c.rest1 * grad
        change = c.rate if blend > 0 else -c.rate if blend < 0 else blend  # zero or NaN is kept
        return param - (c.decay * param + change), (c.beta2 * state.moment + c.rest2 * grad,)
