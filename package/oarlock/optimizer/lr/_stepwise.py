"""Schedulers whose rate is constant between drops."""

import math
from bisect import bisect_right
from collections.abc import Iterable

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


class StepDecay(LRScheduler):
    r"""Step decay: multiply the learning rate by a factor at regular intervals.

    .. math:: \eta_t = \eta \gamma^{\lfloor t / T \rfloor}

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    step_size : int
        The interval :math:`T` between decays, in epochs (calls of ``step()``), at least 1.
    gamma : float, default 0.1
        The decay factor :math:`\gamma` that multiplies the learning rate, in [0, 1).
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range.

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
    r"""Multi-step decay: multiply the learning rate by a factor at each milestone.

    .. math:: \eta_t = \eta \gamma^{\sum_i [t \ge m_i]}

    A bracket is 1 if its condition holds, and 0 otherwise.

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    milestones : list of int
        The epochs :math:`m` at which the learning rate changes, counted from 0, in ascending order.
    gamma : float, default 0.1
        The decay factor :math:`\gamma` that multiplies the learning rate, in [0, 1).
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range, or ``milestones`` is not in ascending order.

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
    r"""Piecewise constant schedule: take the next learning rate of a list at each boundary.

    .. math:: \eta_t = v_{\sum_i [t \ge m_i]}

    A bracket is 1 if its condition holds, and 0 otherwise.

    Parameters
    ----------
    boundaries : list of int
        The epochs :math:`m` at which the learning rate changes, counted from 0, in ascending order.
    values : list of float
        The learning rates :math:`v`, each at least 0: one more than there are boundaries.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range, ``boundaries`` is not in ascending order, or ``values`` has
        the wrong length.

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
