"""The scheduler that follows a metric and not the epoch."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


def _metric(name: str, value: Any) -> float:
    """Return ``value`` as a float; unlike a setting, a metric may be infinite or NaN."""
    # Unlike a conversion to NumPy, item() works on any device and on a loss that has a graph.
    if hasattr(value, "item"):
        if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1:
            raise ValueError(f"{name} must be one number, not shape {shape}: take the mean")
        value = value.item()
    return value if isinstance(value, float) else _checks.real(name, value)


class ReduceOnPlateau(LRScheduler):
    r"""Reduce the learning rate on a plateau, when a metric has stopped improving.

    An epoch is bad if its metric does not beat the best so far by the threshold, or is NaN.
    After more than ``patience`` bad epochs in a row, the rate :math:`\eta` becomes
    :math:`\max(\gamma \eta, \eta_{\min})`.

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    mode : str, default 'min'
        ``"min"`` if a lower metric is better, or ``"max"`` if a higher one is.
    factor : float, default 0.1
        The decay factor :math:`\gamma` that multiplies the learning rate, in [0, 1).
    patience : int, default 10
        The number of epochs in a row without improvement that pass without a reduction, at least 0.
    threshold : float, default 0.0001
        The smallest improvement that counts, at least 0: a metric must beat the best by more than
        this margin.
    threshold_mode : str, default 'rel'
        ``"rel"`` if the margin is a share of the best metric's magnitude, or ``"abs"`` if it is
        in the metric's own units.
    cooldown : int, default 0
        The number of epochs after a reduction whose metrics are ignored, at least 0.
    min_lr : float, default 0
        The minimum learning rate :math:`\eta_{\min}`, at least 0.
    epsilon : float, default 1e-08
        The smallest reduction, at least 0: one that would change the learning rate by no more than
        this is skipped.
    verbose : bool, default False
        True prints the learning rate at each reduction; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.ReduceOnPlateau(0.1, factor=0.5, patience=1)
    >>> for loss in [3.0, 2.0, 2.0, 2.1, 1.0]:
    ...     scheduler.step(loss)
    ...     print(loss, scheduler())
    3.0 0.1
    2.0 0.1
    2.0 0.1
    2.1 0.05
    1.0 0.05
    """

    _is_curve = False

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.mode = _arguments.choice("mode", mode, "min", "max")
        self.factor = _checks.real("factor", factor, at_least=0, below=1)
        self.patience = _checks.integer("patience", patience, at_least=0)
        self.threshold = _checks.real("threshold", threshold, at_least=0)
        self.threshold_mode = _arguments.choice("threshold_mode", threshold_mode, "rel", "abs")
        self.cooldown = _checks.integer("cooldown", cooldown, at_least=0)
        self.min_lr = _arguments.rate("min_lr", min_lr)
        self.epsilon = _checks.real("epsilon", epsilon, at_least=0)
        self.best = math.inf if self.mode == "min" else -math.inf
        self.num_bad_epochs = 0
        self.cooldown_counter = 0
        super().__init__(learning_rate, verbose=verbose)

    def _enter_first_epoch(self) -> None:
        self.last_epoch = 0

    def step(self, metrics: SupportsFloat, epoch: float | None = None) -> None:  # type: ignore[override]
        """Record one epoch's metric, and reduce the learning rate if patience has run out.

        Parameters
        ----------
        metrics : float or Tensor
            The monitored metric, such as the validation loss: a number, or a tensor or array of one
            element.
        epoch : float, optional
            The number to give this epoch, which does not affect the rate. By default, the next one.

        Raises
        ------
        ValueError
            If ``metrics`` has more than one element, or ``epoch`` is negative.

        Examples
        --------
        >>> import oarlock as ol
        >>> scheduler = ol.optimizer.lr.ReduceOnPlateau(1.0, mode="max", patience=0)
        >>> scheduler.step(0.9)
        >>> scheduler.step(0.8)
        >>> scheduler()
        0.1
        """
        metric = metrics if type(metrics) is float else _metric("metrics", metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else _arguments.epoch("epoch", epoch)
        if self.cooldown_counter:
            self.cooldown_counter -= 1
        elif self._beats_best(metric):
            self.best = metric
            self.num_bad_epochs = 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self._cut()

    def _beats_best(self, metric: float) -> bool:
        margin = self.threshold
        if self.threshold_mode == "rel" and math.isfinite(self.best):
            margin *= abs(self.best)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin

    def _cut(self) -> None:
        self.num_bad_epochs = 0
        self.cooldown_counter = self.cooldown
        rate = max(self.last_lr * self.factor, self.min_lr)
        if self.last_lr - rate > self.epsilon:
            self.last_lr = rate
            if self.verbose:
                self._report()

    def get_lr(self) -> float:
        return self.last_lr

    def _resumed_rate(self, saved: object, origin: dict[str, object], remembers: bool) -> float:
        if isinstance(saved, Mapping) and saved.get("mode", self.mode) != self.mode:
            raise ValueError(f"state_dict was saved with mode={saved['mode']!r}; use the same")
        rate = super()._resumed_rate(saved, origin, remembers)
        return max(rate, min(self.min_lr, self.base_lr))

    def state_keys(self) -> None:
        self.keys = ["last_epoch", "last_lr", "best", "num_bad_epochs", "cooldown_counter"]

    def _checked_state(self, state_dict: Mapping[str, object]) -> dict[str, object]:
        state = super()._checked_state(state_dict)
        state["best"] = best = _metric("state_dict['best']", state["best"])
        if math.isnan(best):
            raise ValueError("state_dict['best'] must not be NaN, which no metric could beat")
        for key in "num_bad_epochs", "cooldown_counter":
            state[key] = _checks.integer(f"state_dict[{key!r}]", state[key], at_least=0)
        return state
