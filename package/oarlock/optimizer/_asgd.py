"""ASGD."""

import functools
from collections.abc import Iterable
from typing import ClassVar

from oarlock import _checks
from oarlock._engine.declarations import Slot
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, Shaped, passed_on
from oarlock.optimizer._machinery.checks import Check


def _exact_sum(a: float, b: float) -> tuple[float, float]:
    """Return ``a + b``, and what rounding took from it."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


class ASGD(Optimizer):
    r"""Stochastic average gradient (SAG): step along the mean of the latest gradients.

    .. math::

        p \leftarrow p - \frac{\eta}{\min(t, n)} \sum_{i=\max(1, t - n + 1)}^{t} g_i

    Unlike PyTorch's optimizer of this name, it does not average the weights. In lazy mode, a row
    that a batch leaves out keeps its earlier gradient for that batch.

    Parameters
    ----------
    batch_num : int, default 1
        The number :math:`n` of gradients to average, at least 1: usually the batches in an epoch.
        Each is stored. With 1 this is plain SGD.
    moment_bits : int, default 32
        Has no effect: a gradient must leave the sum exactly as it entered.
    use_lowprecision_moment : bool, default False
        Has no effect: a gradient must leave the sum exactly as it entered.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(1)
    >>> opt = ol.optimizer.ASGD(1.0, batch_num=2, parameters=[w])
    >>> for gradient in (4.0, 0.0, 0.0):  # a gradient counts for two steps
    ...     opt.apply_gradients([(w, [gradient])])
    ...     print(w)
    [-4.]
    [-6.]
    [-6.]

    References
    ----------
    Schmidt, Le Roux and Bach, `Minimizing Finite Sums with the Stochastic Average Gradient
    <https://arxiv.org/abs/1309.2388>`_.
    """

    slots = (
        Slot("gradients", active="_averages", low_precision=False, history="batch_num"),
        Slot("sum", active="_averages", low_precision=False),
        Slot("sum_error", active="_averages", low_precision=False),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "batch_num": functools.partial(_checks.integer, at_least=1)
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        batch_num: int = 1,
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
        return settings | {"_averages": settings["batch_num"] > 1}

    @staticmethod
    def coefficients(rate: float, step: float, batch_num: float) -> tuple[float]:
        return (rate / (step if step < batch_num else batch_num),)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: tuple[float]) -> Updated:
        (rate,) = c
        # A plain running sum would keep the rounding error of one huge gradient for ever.
        change, first_error = _exact_sum(grad, -state.gradients)
        total, second_error = _exact_sum(state.sum, change)
        total, error = _exact_sum(total, state.sum_error + (first_error + second_error))
        return param - rate * total, (grad, total, error)
