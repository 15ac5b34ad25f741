"""Lamb."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from oarlock import _checks
from oarlock._engine.declarations import Reduction, Slot
from oarlock._engine.record import Arguments, Record
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, passed_on
from oarlock.optimizer._machinery.checks import Check, callback, decay_rate, non_negative
from oarlock.regularizer import Regularizer


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    #: With the trust ratio, once that is known.
    rate: float
    beta1: float
    #: 1 - beta1
    rest1: float
    beta2: float
    #: 1 - beta2
    rest2: float
    unbias: float
    epsilon: float
    decay: float


def _advance(
    param: float, grad: float, state: Fields, c: Coefficients
) -> tuple[float, float, float]:
    """Return the direction and the new moments."""
    moment1 = c.beta1 * state.moment1 + c.rest1 * grad
    moment2 = c.beta2 * state.moment2 + c.rest2 * grad * grad
    return c.unbias * moment1 / (math.sqrt(moment2) + c.epsilon) + c.decay * param, moment1, moment2


def _sizes(param: float, grad: float, state: Fields, c: Coefficients) -> tuple[float, float]:
    direction, moment1, moment2 = _advance(param, grad, state, c)
    # Moments that would overflow make the norm NaN, and so hold the whole tensor back.
    moments = abs(moment1) + moment2
    return param + (moments - moments), direction


def _group_decay(name: str, value: object) -> float | Regularizer | None:
    """Check a group's ``weight_decay``: a number is Lamb's own decay, and not a penalty."""
    return value if value is None or isinstance(value, Regularizer) else non_negative(name, value)


class Lamb(Optimizer):
    r"""Layer-wise adaptive moments (LAMB): Adam with a trust ratio, for large batches.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        d &\leftarrow \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}
            + \lambda p \\
        p &\leftarrow p - \eta \, \frac{\lVert p \rVert}{\lVert d \rVert} \, d

    The trust ratio is the norm of a tensor's weights over that of its update. It counts as 1 where
    either is zero, and by default for a parameter without weight decay.

    Parameters
    ----------
    lamb_weight_decay : float, default 0.01
        The weight decay coefficient :math:`\lambda`, at least 0. A parameter group may also set it
        as ``weight_decay``.
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    epsilon : float, default 1e-06
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    exclude_from_weight_decay_fn : callable, optional
        A filter for weight decay: a function that is called once with each parameter, and returns
        True if it does not decay. By default all decay.
    always_adapt : bool, default False
        True applies the trust ratio to every parameter; False only to those with weight decay.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, ``parameters`` is empty, or a group sets
        ``weight_decay`` and ``lamb_weight_decay`` to different numbers.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> small, large = np.array([0.01]), np.array([100.0])
    >>> opt = ol.optimizer.Lamb(0.1, parameters=[small, large])
    >>> opt.apply_gradients([(small, [1.0]), (large, [1.0])])
    >>> small, large  # each moves by a tenth of its own size
    (array([0.009]), array([90.]))

    References
    ----------
    You et al., `Large Batch Optimization for Deep Learning <https://arxiv.org/abs/1904.00962>`_.
    """

    slots = (Slot("moment1"), Slot("moment2"))
    stages = (Reduction(("param_norm", "direction_norm"), _sizes, by="norm"),)
    _setting_checks: ClassVar[dict[str, Check]] = {
        "lamb_weight_decay": non_negative,
        "beta1": decay_rate,
        "beta2": decay_rate,
        "epsilon": non_negative,
        "always_adapt": _checks.flag,
        "weight_decay": _group_decay,
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Iterable[object] | None = None,
        *,
        grad_clip: Clip | None = None,
        exclude_from_weight_decay_fn: Callable[[Any], bool] | None = None,
        always_adapt: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        use_lowprecision_moment: bool = False,
        ema_decay: float | None = None,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        given = passed_on(locals())
        excludes = given.pop("exclude_from_weight_decay_fn")
        self._excludes = callback("exclude_from_weight_decay_fn", excludes)
        super().__init__(**given)

    def _admit(self, records: list[Record]) -> None:
        for record in records:
            alias, decay = record.arguments["weight_decay"], record.arguments["lamb_weight_decay"]
            if type(alias) is float and decay not in (alias, self._defaults["lamb_weight_decay"]):
                raise ValueError("a group sets both weight_decay and lamb_weight_decay; keep one")

    def _arguments_for(self, record: Record) -> Arguments:
        options = dict(record.arguments)
        if type(options["weight_decay"]) is float:
            options |= {"lamb_weight_decay": options["weight_decay"], "weight_decay": None}
        if self._excludes and self._excludes(record.parameter):
            options["lamb_weight_decay"] = 0.0
        return options

    @staticmethod
    def coefficients(
        rate: float,
        step: float,
        lamb_weight_decay: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        always_adapt: float,
        param_norm: float,
        direction_norm: float,
    ) -> Coefficients:
        if (lamb_weight_decay > 0 or always_adapt > 0) and param_norm > 0 and direction_norm > 0:
            rate *= param_norm / direction_norm
        root = math.sqrt(1 - beta2**step)
        unbias = root / (1 - beta1**step)
        return Coefficients(
            rate, beta1, 1 - beta1, beta2, 1 - beta2, unbias, epsilon * root, lamb_weight_decay
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        direction, moment1, moment2 = _advance(param, grad, state, c)
        return param - c.rate * direction, (moment1, moment2)
