"""Schedulers whose rate is constant between drops."""

import math
from bisect import bisect_right
from collections.abc import Iterable

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


class StepDecay(LRScheduler):
    r"""Multiply the rate by a factor at regular intervals.

    .. math:: \eta_t = \eta \gamma^{\lfloor t / T \rfloor}

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`.
    step_size : int
        The number of epochs :math:`T` between drops.
    gamma : float, default 0.1
        The factor :math:`\gamma` of each drop, below 1.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.StepDecay(0.5, step_size=2, gamma=0.1)
    >>> for epoch in range(5):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.5
    1 0.5
    2 0.05
    3 0.05
    4 0.005
    """

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size = _checks.integer("step_size", step_size, at_least=1)
        self.gamma = _checks.real("gamma", gamma, at_least=0, below=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch // self.step_size)


class MultiStepDecay(LRScheduler):
    r"""Multiply the rate by a factor at each of the given epochs.

    .. math:: \eta_t = \eta \gamma^{\sum_i [t \ge m_i]}

    A bracket is 1 if its condition holds, and 0 otherwise.

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`.
    milestones : list of int
        The epochs :math:`m` at which the rate changes, in ascending order.
    gamma : float, default 0.1
        The factor :math:`\gamma` of each drop, below 1.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.MultiStepDecay(0.5, milestones=[1, 4], gamma=0.1)
    >>> for epoch in range(5):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.5
    1 0.05
    2 0.05
    3 0.05
    4 0.005
    """

    def __init__(
        self,
        learning_rate: float,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones = _arguments.ascending_epochs("milestones", milestones)
        self.gamma = _checks.real("gamma", gamma, at_least=0, below=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect_right(self.milestones, self.last_epoch)


class PiecewiseDecay(LRScheduler):
    r"""Take the rate from a list, moving to the next value at each of the given epochs.

    .. math:: \eta_t = v_{\sum_i [t \ge m_i]}

    A bracket is 1 if its condition holds, and 0 otherwise.

    Parameters
    ----------
    boundaries : list of int
        The epochs :math:`m` at which the rate changes, in ascending order.
    values : list of float
        The rates :math:`v`, one more than there are boundaries.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.PiecewiseDecay([1, 3], values=[0.1, 0.5, 0.02])
    >>> for epoch in range(5):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.1
    1 0.5
    2 0.5
    3 0.02
    4 0.02
    """

    def __init__(
        self,
        boundaries: Iterable[int],
        values: Iterable[float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.boundaries = _arguments.ascending_epochs("boundaries", boundaries)
        self.values = _arguments.numbers("values", values, _arguments.rate)
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"values must hold {len(self.boundaries) + 1} rates, one more than there are "
                f"boundaries, not {len(self.values)}"
            )
        super().__init__(self.values[0], last_epoch, verbose)

    def get_lr(self) -> float:
        return self.values[bisect_right(self.boundaries, self.last_epoch)]
