"""Rprop."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock._engine.declarations import Slot
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, Shaped, passed_on
from oarlock.optimizer._machinery.checks import Check, numbers


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    smallest: float
    largest: float
    shrink: float
    grow: float
    #: A literal would make the rule's arithmetic float64.
    zero: float


def _range(name: str, value: object) -> tuple[float, ...]:
    smallest, largest = pair = numbers(name, value, 2)
    if not 0 < smallest <= largest:
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {pair}")
    return pair


def _etas(name: str, value: object) -> tuple[float, ...]:
    shrink, grow = pair = numbers(name, value, 2)
    if not 0 < shrink < 1 < grow:
        raise ValueError(f"{name} must be (shrink, grow) with 0 < shrink < 1 < grow, not {pair}")
    return pair


class Rprop(Optimizer):
    r"""Resilient backpropagation (Rprop): adapt step sizes by gradient signs, for full batches.

    .. math::

        k &\leftarrow \begin{cases} \kappa_1 & g h < 0 \\ \kappa_2 & g h > 0 \\
            1 & \text{otherwise} \end{cases} \\
        s &\leftarrow \operatorname{clip}(k s, a, b) \\
        h &\leftarrow \begin{cases} 0 & g h < 0 \\ g & \text{otherwise} \end{cases} \\
        p &\leftarrow p - s \operatorname{sign}(h)

    The learning rate is only the first step, :math:`s_0 = \eta`; changing it later has no effect.

    Parameters
    ----------
    learning_rate_range : tuple of float, default (1e-05, 50)
        The smallest and the largest step size, :math:`(a, b)`, with ``0 < a <= b``.
    etas : tuple of float, default (0.5, 1.2)
        The step size factors :math:`(\kappa_1, \kappa_2)`. The first, in (0, 1), applies when a
        gradient changes sign; the second, above 1, when it keeps its sign.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(1)
    >>> opt = ol.optimizer.Rprop(1.0, parameters=[w], etas=(0.25, 2.0))
    >>> for gradient in (5.0, 0.1, -3.0, -3.0):  # it pauses when the sign changes
    ...     opt.apply_gradients([(w, [gradient])])
    ...     print(w)
    [-1.]
    [-3.]
    [-3.]
    [-2.5]
    """

    slots = (Slot("previous_grad"), Slot("step_size", low_precision=False))
    _setting_checks: ClassVar[dict[str, Check]] = {"learning_rate_range": _range, "etas": _etas}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        learning_rate_range: tuple[float, float] = (1e-5, 50),
        parameters: Iterable[object] | None = None,
        *,
        etas: tuple[float, float] = (0.5, 1.2),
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
        values = settings["learning_rate_range"] + settings["etas"]
        names = "_smallest", "_largest", "_shrink", "_grow"
        return settings | dict(zip(names, values, strict=True))

    @staticmethod
    def coefficients(
        rate: float, step: float, _smallest: float, _largest: float, _shrink: float, _grow: float
    ) -> Coefficients:
        return Coefficients(rate, _smallest, _largest, _shrink, _grow, zero=0.0)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        zero, previous = c.zero, state.previous_grad
        # Zero means no step yet, which in lazy mode differs from row to row.
        size = state.step_size if state.step_size > zero else c.rate
        # The product of two gradients could underflow.
        agreement = grad if previous > zero else -grad if previous < zero else zero
        size = size * c.shrink if agreement < zero else size * c.grow if agreement > zero else size
        size = c.smallest if size < c.smallest else c.largest if size > c.largest else size
        kept = zero if agreement < zero else grad
        return param - (size if kept > zero else -size if kept < zero else kept), (kept, size)
