"""The iterations of L-BFGS: where to move next, and when to stop."""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock.optimizer._lbfgs.history import History
from oarlock.optimizer._lbfgs.objective import Objective, Sample, peak
from oarlock.optimizer._lbfgs.search import TorchRule, Trial, strong_wolfe

#: A first move shorter than this share of the weights could be lost in their rounding.
_LEAST_FIRST_MOVE = 1e-3


class NotFinite(Exception):
    """The loss, a gradient or a move was not finite."""


class Limits(NamedTuple):
    """The optimizer's arguments."""

    max_iter: int
    max_eval: int
    tolerance_grad: float
    tolerance_change: float
    history_size: int
    searches: bool

    @classmethod
    def checked(
        cls, arguments: Mapping[str, object], tolerance: Callable[[str, object], float]
    ) -> "Limits":
        """Return the limits among some arguments, given the check for the two tolerances."""
        max_iter = _checks.integer("max_iter", arguments["max_iter"], at_least=1)
        max_eval = max_iter * 5 // 4 if arguments["max_eval"] is None else arguments["max_eval"]
        search = arguments["line_search_fn"]
        limits = cls(
            max_iter=max_iter,
            max_eval=_checks.integer("max_eval", max_eval, at_least=1),
            tolerance_grad=tolerance("tolerance_grad", arguments["tolerance_grad"]),
            tolerance_change=tolerance("tolerance_change", arguments["tolerance_change"]),
            history_size=_checks.integer("history_size", arguments["history_size"], at_least=1),
            searches=search is not None,
        )
        if search not in (None, "strong_wolfe"):
            wrong = reprlib.repr(search)
            raise ValueError(f"line_search_fn must be 'strong_wolfe' or None, not {wrong}")
        return limits


@np.errstate(all="ignore")
def slope_at(sample: Sample, direction: Array) -> float:
    """Return the derivative of the loss along a direction."""
    return float(sample.gradient @ direction)


@np.errstate(all="ignore")
def moved(sample: Sample, direction: Array, size: float) -> Array:
    """Return the weights after a step of some size from a sample."""
    master = direction * size
    master += sample.master
    return master


def line_search(
    objective: Objective,
    here: Sample,
    direction: Array,
    size: float,
    tolerance: float,
    rule: TorchRule | None = None,
) -> tuple[float, Sample]:
    """Return a size of step and the sample there, finding each weight to within ``tolerance``."""

    def attempt(size: float) -> Trial[Sample]:
        sample = objective.sample(moved(here, direction, size))
        return Trial(size, sample.loss, slope_at(sample, direction), sample)

    start = Trial(0.0, here.loss, slope_at(here, direction), here)
    longest = peak(direction)
    found = strong_wolfe(attempt, start, size, tolerance / longest if longest else math.inf, rule)
    return found.size, found.sample


def _first_size(here: Sample) -> float:
    """Return the factor on the rate for a move along the gradient, with no curvature known."""
    length = float(abs(here.gradient).sum())
    least = _LEAST_FIRST_MOVE * max(1.0, peak(here.point))
    if length >= min(least, 1.0):
        return 1 / max(1.0, length)
    # The whole loss is tiny, or the point is near its minimum. Only the first needs a longer move.
    return max(1.0, min(least / length, abs(here.loss) / length / here.steepest))


@dataclasses.dataclass
class Descent:
    """What lasts from step to step. ``master`` is always a point that was accepted."""

    limits: Limits
    history: History | None = None
    master: Array | None = None

    def run(self, objective: Objective, rate: float) -> None:
        """Iterate until a limit is reached, or raise `NotFinite`."""
        start = objective.start(self.master)
        self.master = start.master
        if start.loss == math.inf:
            raise NotFinite
        here: Sample | None = start
        with objective.returning_to(self._accepted):
            for iteration in range(1, self.limits.max_iter + 1):
                if here is None:
                    break
                here = self._iterate(objective, here, rate, iteration)

    def _accepted(self) -> Array:
        assert self.master is not None  # a run sets it first
        return self.master

    def _curvature(self) -> float:
        return self.history.curvature if self.history else 0.0

    def _iterate(
        self, objective: Objective, here: Sample, rate: float, iteration: int
    ) -> Sample | None:
        """Move once. Return the sample to go on from, or None if the step is over."""
        limits = self.limits
        tolerance = limits.tolerance_change
        if here.steepest <= limits.tolerance_grad * min(1.0, self._curvature() or abs(here.loss)):
            return None
        direction, size = self._proposal(here, rate)
        slope = slope_at(here, direction)
        if not math.isfinite(slope):
            raise NotFinite
        least_gain = tolerance * min(1.0, self._curvature())
        if not size:
            return None
        if slope >= -least_gain:
            return self._restart(objective, here, rate, least_gain) if iteration == 1 else None
        if limits.searches or size > rate:  # a first move that was made longer is only a guess
            size, there = line_search(objective, here, direction, size, tolerance)
            if not size and iteration == 1:
                return self._restart(objective, here, rate, least_gain)
        else:
            master = moved(here, direction, size)
            if not objective.space.can_hold(master):
                raise NotFinite
            if iteration == limits.max_iter:  # the next step starts by evaluating this point
                self.master = master
                return None
            there = objective.sample(master)
        if there.loss == math.inf:
            raise NotFinite
        self.master = there.master
        settled = size * peak(direction) <= tolerance or abs(there.loss - here.loss) < least_gain
        return None if settled or objective.calls >= limits.max_eval else there

    def _restart(
        self, objective: Objective, here: Sample, rate: float, least_gain: float
    ) -> Sample | None:
        """Search along the gradient where the history leads nowhere, as it would at every step.

        If the loss falls by much more than the history allowed for, the history is forgotten.
        """
        if not self._curvature() or objective.calls >= self.limits.max_eval:
            return None
        direction, size = -here.gradient, rate * _first_size(here)
        if -slope_at(here, direction) * size <= 10 * least_gain:  # it has simply converged
            return None
        _, there = line_search(objective, here, direction, size, self.limits.tolerance_change)
        if here.loss - there.loss <= 10 * least_gain:
            return None
        self.history = History.starting_at(here.point, here.gradient)
        self.master = there.master
        return there if objective.calls < self.limits.max_eval else None

    def _proposal(self, here: Sample, rate: float) -> tuple[Array, float]:
        """Return a direction, and the size of step to try along it."""
        if self.history is None:
            self.history = History.starting_at(here.point, here.gradient)
            rate *= _first_size(here)
        else:
            self.history.advance(here.point, here.gradient, self.limits.history_size)
        direction = self.history.direction()
        for span in here.idle:
            direction[span] = 0
        return direction, rate
