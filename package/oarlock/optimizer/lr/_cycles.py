"""Schedulers whose rate rises and falls."""

import itertools
import math
from collections.abc import Callable

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


def _cosine(start: float, end: float, done: float) -> float:
    """Go from ``start`` to ``end`` along half a cosine wave as ``done`` goes from 0 to 1."""
    # Weighing both ends makes each of them exact, and keeps the rate from dipping below zero.
    weight = 0.5 + 0.5 * math.cos(math.pi * done)
    return start * weight + end * (1.0 - weight)


def _line(start: float, end: float, done: float) -> float:
    return start * (1.0 - done) + end * done


class CosineAnnealingDecay(LRScheduler):
    r"""Cosine annealing: lower the learning rate along half a cosine wave.

    .. math::

        \eta_t = \eta_{\min} + \frac{\eta - \eta_{\min}}{2}
            \left(1 + \cos\left(\frac{\pi t}{T}\right)\right)

    After ``T_max`` epochs the wave goes on, so the rate rises again.

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    T_max : int
        The half period :math:`T`, after which the learning rate is ``eta_min``, in epochs (calls of
        ``step()``), at least 1.
    eta_min : float, default 0
        The minimum learning rate :math:`\eta_{\min}`, at least 0.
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
    >>> scheduler = ol.optimizer.lr.CosineAnnealingDecay(0.1, T_max=4)
    >>> for epoch in range(5):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.1
    1 0.0854
    2 0.05
    3 0.0146
    4 0.0

    References
    ----------
    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.
    """

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max = _checks.integer("T_max", T_max, at_least=1)
        self.eta_min = _arguments.rate("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return _cosine(self.base_lr, self.eta_min, self.last_epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    r"""Cosine annealing with warm restarts (SGDR): each cycle starts again from the top.

    .. math::

        \begin{aligned}
        n &= \begin{cases}
            \lfloor t / T \rfloor & m = 1 \\
            \lfloor \log(1 + (m - 1) t / T) / \log(m) \rfloor & m > 1
        \end{cases} \\
        s &= \begin{cases}
            n T & m = 1 \\
            T \frac{m^n - 1}{m - 1} & m > 1
        \end{cases} \\
        \eta_t &= \eta_{\min} + \frac{\eta - \eta_{\min}}{2}
            \left(1 + \cos\left(\frac{\pi (t - s)}{T m^n}\right)\right)
        \end{aligned}

    Here :math:`n` counts the restarts so far, and :math:`s` is the epoch of the latest.

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    T_0 : int
        The length :math:`T` of the first cycle, in epochs (calls of ``step()``), at least 1.
    T_mult : int, default 1
        The factor :math:`m` by which each cycle is longer than the one before, at least 1; 1 keeps
        them equal.
    eta_min : float, default 0
        The minimum learning rate :math:`\eta_{\min}`, at least 0.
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
    >>> scheduler = ol.optimizer.lr.CosineAnnealingWarmRestarts(0.1, T_0=2, T_mult=2)
    >>> for epoch in range(7):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.1
    1 0.05
    2 0.1
    3 0.0854
    4 0.05
    5 0.0146
    6 0.1

    References
    ----------
    Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.
    """

    def __init__(
        self,
        learning_rate: float,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_0 = _checks.integer("T_0", T_0, at_least=1)
        self.T_mult = _checks.integer("T_mult", T_mult, at_least=1)
        self.eta_min = _arguments.rate("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        position, length = self.last_epoch, self.T_0
        if self.T_mult == 1:
            position %= length
        # Counting is exact, where a logarithm can round to the wrong side of a restart.
        while position >= length:
            position -= length
            length *= self.T_mult
        return _cosine(self.base_lr, self.eta_min, position / length)


class OneCycleLR(LRScheduler):
    r"""One-cycle policy (1cycle): raise the learning rate to a peak, then anneal it.

    With the default two phases and cosine curves, the rate is:

    .. math::

        \begin{aligned}
        P &= r T - 1 \\
        \eta_t &= \begin{cases}
            \eta + \frac{\eta / d - \eta}{2}
                \left(1 + \cos\left(\frac{\pi t}{P}\right)\right) & t < P \\
            \eta_{\min} + \frac{\eta - \eta_{\min}}{2}
                \left(1 + \cos\left(\frac{\pi (\min(t, T - 1) - P)}{T - 1 - P}\right)\right)
                & t \ge P
        \end{cases}
        \end{aligned}

    Parameters
    ----------
    max_learning_rate : float
        The peak learning rate :math:`\eta`, at least 0.
    total_steps : int
        The length :math:`T` of the cycle, in epochs (calls of ``step()``), at least 1. The last of
        them has the final learning rate, or the peak if ``phase_pct`` is 1. Later epochs keep the
        final rate.
    divide_factor : float, default 25.0
        The ratio :math:`d` of the peak learning rate to the initial one, above 0.
    end_learning_rate : float, default 0.0001
        The final learning rate :math:`\eta_{\min}`, at least 0.
    phase_pct : float, default 0.3
        The warm-up fraction :math:`r`, in [0, 1]: the share of the cycle in which the learning rate
        rises.
    anneal_strategy : str, default 'cos'
        The annealing curve of each phase: ``"cos"`` for cosine, or ``"linear"``.
    three_phase : bool, default False
        True first returns to the initial learning rate as fast as it rose, and only then falls to
        the final one; ``phase_pct`` must be below 0.5. False falls straight from the peak.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range, or ``end_learning_rate`` is left at its default and that is
        above ``max_learning_rate``.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.OneCycleLR(1.0, total_steps=6, phase_pct=0.5)
    >>> for epoch in range(7):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.04
    1 0.52
    2 1.0
    3 0.75
    4 0.2501
    5 0.0001
    6 0.0001

    References
    ----------
    Smith and Topin, "Super-Convergence: Very Fast Training of Neural Networks Using Large
    Learning Rates", 2017.
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = _arguments.DEFAULT_END,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        peak = _arguments.rate("max_learning_rate", max_learning_rate)
        self.total_steps = _checks.integer("total_steps", total_steps, at_least=1)
        first = peak / _checks.real("divide_factor", divide_factor, above=0)
        self._final = _arguments.end_rate("end_learning_rate", end_learning_rate, peak)
        share = _checks.real("phase_pct", phase_pct, at_least=0, at_most=1)
        strategy = _arguments.choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self._curve = _cosine if strategy == "cos" else _line
        rise = share * self.total_steps - 1
        corners = [(0.0, first), (rise, peak), (self.total_steps - 1, self._final)]
        if _checks.flag("three_phase", three_phase):
            if share >= 0.5:
                raise ValueError(f"phase_pct must be below 0.5 with three_phase, not {share}")
            corners.insert(2, (2 * rise, first))
        # A short cycle may leave no room for a phase.
        self._phases = [(*a, *b) for a, b in itertools.pairwise(corners) if b[0] > a[0]]
        super().__init__(first, last_epoch, verbose)

    def get_lr(self) -> float:
        epoch = self.last_epoch
        for start, start_rate, end, end_rate in self._phases:
            if epoch <= end:
                return self._curve(start_rate, end_rate, (epoch - start) / (end - start))
        return self._final


class CyclicLR(LRScheduler):
    r"""Cyclical learning rate (CLR): move linearly up and down between two bounds.

    .. math::

        \begin{aligned}
        s &= t \bmod (U + D) \\
        h &= \begin{cases}
            1 & \mathtt{triangular} \\
            2^{-\lfloor t / (U + D) \rfloor} & \mathtt{triangular2} \\
            \gamma^t & \mathtt{exp\_range}
        \end{cases} \\
        \eta_t &= \eta + h (\eta_{\max} - \eta) \min\left(\frac{s}{U}, \frac{U + D - s}{D}\right)
        \end{aligned}

    The relative amplitude :math:`h` is set by ``mode``, unless there is a ``scale_fn``.

    Parameters
    ----------
    base_learning_rate : float
        The learning rate :math:`\eta` at the start and the end of each cycle, at least 0.
    max_learning_rate : float
        The peak learning rate :math:`\eta_{\max}`, at least 0.
    step_size_up : int
        The length :math:`U` of the rising half of a cycle, in epochs (calls of ``step()``), at
        least 1.
    step_size_down : int, optional
        The length :math:`D` of the falling half of a cycle, in epochs (calls of ``step()``), at
        least 1. By default, ``step_size_up``.
    mode : str, default 'triangular'
        The amplitude policy: ``"triangular"`` keeps the amplitude, ``"triangular2"`` halves it
        after each cycle, and ``"exp_range"`` multiplies it by ``exp_gamma`` after each epoch.
    exp_gamma : float, default 1.0
        The decay factor :math:`\gamma` of the amplitude for ``"exp_range"``, in (0, 1].
    scale_fn : callable, optional
        A custom amplitude policy: a function from one number to a multiplier of the amplitude. By
        default ``mode`` is used.
    scale_mode : str, default 'cycle'
        What ``scale_fn`` receives: ``"cycle"`` for the cycle, counted from 1, or
        ``"iterations"`` for the epoch.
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
    >>> scheduler = ol.optimizer.lr.CyclicLR(0.1, 0.5, step_size_up=2, mode="triangular2")
    >>> for epoch in range(7):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.1
    1 0.3
    2 0.5
    3 0.3
    4 0.1
    5 0.2
    6 0.3

    References
    ----------
    Smith, "Cyclical Learning Rates for Training Neural Networks", 2017.
    """

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        base = _arguments.rate("base_learning_rate", base_learning_rate)
        self.max_lr = _arguments.rate("max_learning_rate", max_learning_rate)
        self.step_size_up = _checks.integer("step_size_up", step_size_up, at_least=1)
        down = step_size_up if step_size_down is None else step_size_down
        self.step_size_down = _checks.integer("step_size_down", down, at_least=1)
        self.gamma = _checks.real("exp_gamma", exp_gamma, above=0, at_most=1)
        self.scale_fn = None if scale_fn is None else _arguments.function("scale_fn", scale_fn)
        self.scale_mode = _arguments.choice("scale_mode", scale_mode, "cycle", "iterations")
        if scale_fn is None:
            mode = _arguments.choice("mode", mode, "triangular", "triangular2", "exp_range")
        if self.gamma != 1 and (mode != "exp_range" or scale_fn is not None):
            raise ValueError("exp_gamma applies only to mode='exp_range', with no scale_fn")
        self.mode = mode
        super().__init__(base, last_epoch, verbose)

    def get_lr(self) -> float:
        epoch, up, down = self.last_epoch, self.step_size_up, self.step_size_down
        cycles, position = divmod(epoch, up + down)
        height = position / up if position <= up else (up + down - position) / down
        if self.scale_fn is not None:
            scale = self.scale_fn(cycles + 1 if self.scale_mode == "cycle" else epoch)
            height *= _checks.real("the result of scale_fn", scale)
        elif self.mode == "triangular2":
            height *= math.pow(0.5, cycles)
        elif self.mode == "exp_range":
            height *= math.pow(self.gamma, epoch)
        return _line(self.base_lr, self.max_lr, height)
