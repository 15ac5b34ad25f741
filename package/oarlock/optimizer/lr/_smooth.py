"""Schedulers whose rate falls a little at every epoch."""

import math

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


class ExponentialDecay(LRScheduler):
    r"""Multiply the rate by the same factor at every epoch.

    .. math:: \eta_t = \eta \gamma^t

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`.
    gamma : float
        The factor :math:`\gamma` of each drop, below 1.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.ExponentialDecay(0.5, gamma=0.9)
    >>> for epoch in range(3):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.5
    1 0.45
    2 0.405
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = _checks.real("gamma", gamma, above=0, below=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch)


class NaturalExpDecay(LRScheduler):
    r"""Let the rate fall as the natural exponential of the epoch.

    .. math:: \eta_t = \eta \exp(-\gamma t)

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`.
    gamma : float
        The speed :math:`\gamma` of the decay.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.NaturalExpDecay(1.0, gamma=0.5)
    >>> for epoch in range(3):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 1.0
    1 0.6065
    2 0.3679
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = _checks.real("gamma", gamma, above=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


class InverseTimeDecay(LRScheduler):
    r"""Let the rate fall in inverse proportion to the epoch.

    .. math:: \eta_t = \frac{\eta}{1 + \gamma t}

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`.
    gamma : float
        The speed :math:`\gamma` of the decay.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.InverseTimeDecay(0.6, gamma=0.5)
    >>> for epoch in range(3):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.6
    1 0.4
    2 0.3
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = _checks.real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr / (1 + self.gamma * self.last_epoch)


class PolynomialDecay(LRScheduler):
    r"""Lower the rate to a final value along a power curve, by default a straight line.

    .. math::

        \begin{aligned}
        D &= \begin{cases}
            T \max(1, \lceil t / T \rceil) & \mathtt{cycle} \\
            T & \lnot\mathtt{cycle}
        \end{cases} \\
        \eta_t &= \eta_{\min} + (\eta - \eta_{\min}) \left(1 - \frac{\min(t, D)}{D}\right)^k
        \end{aligned}

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`.
    decay_steps : int
        The number of epochs :math:`T` until the final rate.
    end_lr : float, default 0.0001
        The final rate :math:`\eta_{\min}`.
    power : float, default 1.0
        The exponent :math:`k` of the curve.
    cycle : bool, default False
        Whether to extend the decay by ``decay_steps`` each time it ends, which raises the rate
        again. By default the final rate is kept.
    last_epoch : int, default -1
        The last epoch already done. The schedule starts at the next one, by default epoch 0.
    verbose : bool, default False
        Whether to print the rate at each step.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.PolynomialDecay(1.0, decay_steps=3, end_lr=0.1)
    >>> for epoch in range(5):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 1.0
    1 0.7
    2 0.4
    3 0.1
    4 0.1
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = _arguments.DEFAULT_END,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps = _checks.integer("decay_steps", decay_steps, at_least=1)
        self.end_lr = _arguments.end_rate("end_lr", end_lr, learning_rate)
        self.power = _checks.real("power", power, above=0)
        self.cycle = _checks.flag("cycle", cycle)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        epoch, span = self.last_epoch, self.decay_steps
        if epoch > span:
            if not self.cycle:
                return self.end_lr
            span *= math.ceil(epoch / span)
        return self.end_lr + (self.base_lr - self.end_lr) * math.pow(1 - epoch / span, self.power)
