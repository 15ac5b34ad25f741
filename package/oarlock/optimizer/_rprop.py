"""Rprop."""

from collections.abc import Iterable
from typing import Any, ClassVar

from oarlock._engine import Slot
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, arguments
from oarlock.optimizer._declarations import Check, numbers
from oarlock.optimizer._groups import Member


def _range(name: str, value: Any) -> tuple[float, ...]:
    smallest, largest = pair = numbers(name, value, 2)
    if not 0 < smallest <= largest:
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {pair}")
    return pair


def _etas(name: str, value: Any) -> tuple[float, ...]:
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
        parameters: Iterable[Any] | None = None,
        *,
        etas: tuple[float, float] = (0.5, 1.2),
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        use_lowprecision_moment: bool = False,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))

    def _options_for(self, member: Member) -> dict[str, Any]:
        values = member.options["learning_rate_range"] + member.options["etas"]
        names = "_smallest", "_largest", "_shrink", "_grow"
        return member.options | dict(zip(names, values, strict=True))

    @staticmethod
    def coefficients(
        rate: float, step: float, _smallest: float, _largest: float, _shrink: float, _grow: float
    ) -> Any:
        return rate, _smallest, _largest, _shrink, _grow, 0.0

    @staticmethod
    def rule(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        rate, smallest, largest, shrink, grow, zero = coefficients
        # Zero means no step yet, which in lazy mode differs from row to row.
        size = state[1] if state[1] > zero else rate
        # The product of two gradients could underflow.
        agreement = grad if state[0] > zero else -grad if state[0] < zero else zero
        size = size * shrink if agreement < zero else size * grow if agreement > zero else size
        size = smallest if size < smallest else largest if size > largest else size
        kept = zero if agreement < zero else grad
        return param - (size if kept > zero else -size if kept < zero else kept), (kept, size)
