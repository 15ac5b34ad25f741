"""Schedulers that begin by raising the rate."""

import math
from collections.abc import Mapping
from typing import Any

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler
from oarlock.optimizer.lr._plateau import ReduceOnPlateau

_INNER_STATE = "LinearWarmup_LR"


class LinearWarmup(LRScheduler):
    r"""Linear warm-up: raise the learning rate, then hand over to a constant or a scheduler.

    .. math::

        \eta_t = \begin{cases}
            a + (b - a) \frac{t}{T} & t < T \\
            \eta & t \ge T
        \end{cases}

    Parameters
    ----------
    learning_rate : float or LRScheduler
        The learning rate :math:`\eta` after the warm-up. A scheduler starts from its epoch 0 when
        the warm-up ends, and is stepped and saved by this one.
    warmup_steps : int
        The length :math:`T` of the warm-up, in epochs (calls of ``step()``), at least 1.
    start_lr : float
        The learning rate :math:`a` at which the warm-up starts, at least 0.
    end_lr : float
        The learning rate :math:`b` towards which the warm-up rises, above ``start_lr``.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    TypeError
        If ``learning_rate`` is a :class:`ReduceOnPlateau`, whose steps need a metric.
    ValueError
        If an argument is out of range, or ``end_lr`` is not above ``start_lr``.

    Examples
    --------
    >>> import oarlock as ol
    >>> decay = ol.optimizer.lr.ExponentialDecay(0.4, gamma=0.5)
    >>> scheduler = ol.optimizer.lr.LinearWarmup(decay, 2, start_lr=0.0, end_lr=0.4)
    >>> for epoch in range(5):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.0
    1 0.2
    2 0.4
    3 0.2
    4 0.1
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if isinstance(learning_rate, ReduceOnPlateau):
            raise TypeError(
                "learning_rate cannot be a ReduceOnPlateau, whose steps need a metric: warm up "
                "towards a number, then pass the ReduceOnPlateau to set_lr_scheduler()"
            )
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = _arguments.rate("learning_rate", learning_rate)
        self.learning_rate = learning_rate
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps, at_least=1)
        self.start_lr = _arguments.rate("start_lr", start_lr)
        self.end_lr = _checks.real("end_lr", end_lr, above=self.start_lr)
        super().__init__(self.start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        epoch = self.last_epoch
        after = self.learning_rate
        if epoch < self.warmup_steps:
            return self.start_lr + (self.end_lr - self.start_lr) * epoch / self.warmup_steps
        if not isinstance(after, LRScheduler):
            return after
        # A subclass may build on its last rate, so it must not see one epoch twice.
        if after.last_epoch != epoch - self.warmup_steps:
            after.step(epoch - self.warmup_steps)
        return after()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if isinstance(self.learning_rate, LRScheduler):
            state[_INNER_STATE] = self.learning_rate.state_dict()
        return state

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        if isinstance(self.learning_rate, LRScheduler):
            self._checked_state(state_dict)  # so that a refusal leaves the inner one alone too
            self.learning_rate.set_state_dict(state_dict[_INNER_STATE])
        super()._restore(state_dict)


class LinearLR(LRScheduler):
    r"""Linear schedule: scale the learning rate by a factor that changes linearly, then stays.

    .. math:: \eta_t = \eta \left(a + (b - a) \frac{\min(t, T)}{T}\right)

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    total_steps : int
        The length :math:`T` of the change, in epochs (calls of ``step()``), at least 1.
    start_factor : float, default 0.3333333333333333
        The multiplier :math:`a` of the learning rate at epoch 0, in [0, 1].
    end_factor : float, default 1.0
        The multiplier :math:`b` of the learning rate from ``total_steps`` on, in [0, 1].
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
    >>> scheduler = ol.optimizer.lr.LinearLR(0.6, total_steps=2)
    >>> for epoch in range(4):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.2
    1 0.4
    2 0.6
    3 0.6
    """

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.total_steps = _checks.integer("total_steps", total_steps, at_least=1)
        self.start_factor = _checks.real("start_factor", start_factor, at_least=0, at_most=1)
        self.end_factor = _checks.real("end_factor", end_factor, at_least=0, at_most=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        done = self.last_epoch / self.total_steps
        if done >= 1:
            return self.base_lr * self.end_factor
        return self.base_lr * (self.start_factor + (self.end_factor - self.start_factor) * done)


class NoamDecay(LRScheduler):
    r"""Noam schedule of the Transformer: linear warm-up, then inverse square root decay.

    .. math::

        \eta_t = \frac{\eta}{\sqrt{d}} \begin{cases}
            \frac{t}{T^{1.5}} & t < T \\
            \frac{1}{\sqrt{t}} & t \ge T
        \end{cases}

    Parameters
    ----------
    d_model : int
        The hidden size :math:`d` of the model, above 0.
    warmup_steps : int
        The length :math:`T` of the warm-up, in epochs (calls of ``step()``), at least 1.
    learning_rate : float, default 1.0
        The multiplier :math:`\eta` of the whole schedule, at least 0. It is not the peak learning
        rate, which is this over the square root of ``d_model * warmup_steps``.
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
    >>> scheduler = ol.optimizer.lr.NoamDecay(d_model=100, warmup_steps=4)
    >>> for epoch in range(6):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.0
    1 0.0125
    2 0.025
    3 0.0375
    4 0.05
    5 0.0447

    References
    ----------
    Vaswani et al., "Attention Is All You Need", 2017.
    """

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        # Recipes pass a fractional width to set the peak rate.
        self.d_model = _checks.real("d_model", d_model, above=0)
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps, at_least=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        epoch, warmup = self.last_epoch, self.warmup_steps
        if epoch < warmup:
            return self.base_lr * epoch / (warmup * math.sqrt(self.d_model * warmup))
        return self.base_lr / math.sqrt(self.d_model * epoch)
