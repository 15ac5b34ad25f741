"""Schedulers whose rate falls a little at every epoch."""

import math

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


class ExponentialDecay(LRScheduler):
    r"""Exponential decay: multiply the learning rate by the same factor at every epoch.

    .. math:: \eta_t = \eta \gamma^t

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    gamma : float
        The decay factor :math:`\gamma` that multiplies the learning rate, in (0, 1).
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
    r"""Natural exponential decay: lower the learning rate as a power of e.

    .. math:: \eta_t = \eta \exp(-\gamma t)

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    gamma : float
        The decay rate :math:`\gamma` per epoch, above 0. A larger one decays faster.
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
    r"""Inverse time decay: lower the learning rate in inverse proportion to the epoch.

    .. math:: \eta_t = \frac{\eta}{1 + \gamma t}

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    gamma : float
        The decay rate :math:`\gamma` per epoch, at least 0. A larger one decays faster.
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
    r"""Polynomial decay: lower the learning rate to a final value, by default linearly.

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
        The base learning rate :math:`\eta`, at least 0.
    decay_steps : int
        The length :math:`T` of the decay, in epochs (calls of ``step()``), at least 1.
    end_lr : float, default 0.0001
        The final learning rate :math:`\eta_{\min}`, at least 0.
    power : float, default 1.0
        The exponent :math:`k` of the polynomial, above 0; 1 gives linear decay.
    cycle : bool, default False
        True extends the decay by ``decay_steps`` each time it ends, which raises the learning rate
        again; False stays at ``end_lr``.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range, or ``end_lr`` is left at its default and that is above
        ``learning_rate``.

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
