"""Gradient descent with momentum."""

import functools
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock import _checks
from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, passed_on
from oarlock.optimizer._machinery.checks import Check, share


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    momentum: float
    grad_rate: float
    velocity_rate: float


class Momentum(Optimizer):
    r"""SGD with momentum: step along a velocity that accumulates past gradients.

    .. math::

        v &\leftarrow \mu v + s g \\
        p &\leftarrow \begin{cases} p - \eta \, (s g + \mu v) & \mathtt{use\_nesterov} \\
            p - \eta v & \text{otherwise} \end{cases}

    Parameters
    ----------
    momentum : float, default 0.9
        The momentum factor :math:`\mu`, in [0, 1]: the share of the velocity that each step keeps.
    use_nesterov : bool, default False
        True uses Nesterov momentum, which looks one step ahead; False uses classical momentum.
    rescale_grad : float, default 1.0
        The gradient scaling factor :math:`s`, above 0, applied after clipping and before weight
        decay.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(1)
    >>> opt = ol.optimizer.Momentum(1.0, momentum=0.5, parameters=[w])
    >>> for gradient in (1.0, 0.0, 0.0):  # it coasts after one push
    ...     opt.apply_gradients([(w, [gradient])])
    ...     print(w)
    [-1.]
    [-1.5]
    [-1.75]
    """

    slots = (Slot("velocity"),)
    _gain_setting = "rescale_grad"
    _setting_checks: ClassVar[dict[str, Check]] = {
        "momentum": share,
        "use_nesterov": _checks.flag,
        "rescale_grad": functools.partial(_checks.real, above=0),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[object] | None = None,
        *,
        use_nesterov: bool = False,
        weight_decay: Decay = None,
        grad_clip: Clip | None = None,
        rescale_grad: float = 1.0,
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
        rate: float, step: float, momentum: float, use_nesterov: float
    ) -> Coefficients:
        return Coefficients(
            momentum,
            grad_rate=rate * use_nesterov,
            velocity_rate=rate * (momentum if use_nesterov else 1.0),
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        velocity = c.momentum * state.velocity + grad
        return param - (c.grad_rate * grad + c.velocity_rate * velocity), (velocity,)
