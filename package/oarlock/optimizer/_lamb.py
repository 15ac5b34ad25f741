"""Lamb."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from oarlock import _checks
from oarlock._engine import Slot
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, arguments
from oarlock.optimizer._declarations import Check, callback, decay_rate, non_negative
from oarlock.optimizer._groups import Member
from oarlock.regularizer import Regularizer


def _advance(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
    _, beta1, rest1, beta2, rest2, unbias, epsilon, decay = coefficients
    moment1 = beta1 * state[0] + rest1 * grad
    moment2 = beta2 * state[1] + rest2 * grad * grad
    return unbias * moment1 / (math.sqrt(moment2) + epsilon) + decay * param, (moment1, moment2)


def _group_decay(name: str, value: Any) -> Any:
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
        parameters: Iterable[Any] | None = None,
        *,
        grad_clip: Clip | None = None,
        exclude_from_weight_decay_fn: Callable[[Any], bool] | None = None,
        always_adapt: bool = False,
        multi_precision: bool = True,
        use_lowprecision_moment: bool = False,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        given = arguments(locals())
        excludes = given.pop("exclude_from_weight_decay_fn")
        self._excludes = callback("exclude_from_weight_decay_fn", excludes)
        super().__init__(**given)

    def _admit(self, members: list[Member]) -> None:
        for member in members:
            alias, decay = member.options["weight_decay"], member.options["lamb_weight_decay"]
            if type(alias) is float and decay not in (alias, self._defaults["lamb_weight_decay"]):
                raise ValueError("a group sets both weight_decay and lamb_weight_decay; keep one")

    def _options_for(self, member: Member) -> dict[str, Any]:
        options = dict(member.options)
        if type(options["weight_decay"]) is float:
            options |= {"lamb_weight_decay": options["weight_decay"], "weight_decay": None}
        if self._excludes and self._excludes(member.given):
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
    ) -> Any:
        if (lamb_weight_decay > 0 or always_adapt > 0) and param_norm > 0 and direction_norm > 0:
            rate *= param_norm / direction_norm
        root = math.sqrt(1 - beta2**step)
        unbias = root / (1 - beta1**step)
        return rate, beta1, 1 - beta1, beta2, 1 - beta2, unbias, epsilon * root, lamb_weight_decay

    @staticmethod
    def direction(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        return _advance(param, grad, state, coefficients)[0]

    @staticmethod
    def rule(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        direction, state = _advance(param, grad, state, coefficients)
        return param - coefficients[0] * direction, state
