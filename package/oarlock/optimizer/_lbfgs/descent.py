"""The iterations of L-BFGS: where to move next, and when to stop."""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock.optimizer._lbfgs.history import History
from oarlock.optimizer._lbfgs.objective import Objective, Sample, peak
from oarlock.optimizer._lbfgs.search import CURVATURE, TorchRule, Trial, strong_wolfe

#: A first move shorter than this share of the weights could be lost in their rounding.
_LEAST_FIRST_MOVE = 1e-3
#: The tolerances shrink in proportion to a curvature below this. That of an ordinary mean loss,
#: such as a logistic regression's, is above it.
_FLAT = 0.01

StopReason = Literal[
    "tolerance_grad",
    "tolerance_change",
    "rounding",
    "max_iter",
    "max_eval",
    "zero_rate",
    "line_search_failed",
    "loss_rose",
    "not_finite",
]
#: The latest sample, and the reason to stop there, if there is one.
_Outcome = tuple[Sample, StopReason | None]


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


class Line(NamedTuple):
    """A direction from a sample."""

    direction: Array
    #: The derivative of the loss along it, at that sample.
    slope: float
    #: Its largest magnitude.
    longest: float


def line_from(sample: Sample, direction: Array) -> Line:
    """Measure a direction."""
    return Line(direction, slope_at(sample, direction), peak(direction))


class Found(NamedTuple):
    """The outcome of a line search."""

    size: float
    sample: Sample
    #: Whether the slope has flattened as the conditions ask. If not, the search gave up.
    is_flat: bool
    #: How far the loss can fall along the line, to judge by the slopes of the first trial alone.
    promised: float


def line_search(
    objective: Objective,
    here: Sample,
    line: Line,
    size: float,
    tolerance: float,
    rule: TorchRule | None = None,
) -> Found:
    """Return a size of step and the sample there, finding each weight to within ``tolerance``."""
    direction, slope, longest = line
    slopes = []

    def attempt(size: float) -> Trial[Sample]:
        sample = objective.sample(moved(here, direction, size))
        slopes.append(slope_at(sample, direction))
        return Trial(size, sample.loss, slopes[-1], sample)

    start = Trial(0.0, here.loss, slope, here)
    found = strong_wolfe(attempt, start, size, tolerance / longest if longest else math.inf, rule)
    promised = math.inf
    if slopes and 0 < (bend := slopes[0] - start.slope) < math.inf:
        promised = size * start.slope * (start.slope / bend) / 2
    return Found(found.size, found.sample, abs(found.slope) <= -CURVATURE * start.slope, promised)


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

    def run(self, objective: Objective, rate: float) -> StopReason:
        """Iterate until there is a reason to stop, and return it, or raise `NotFinite`."""
        here = objective.start(self.master)
        self.master = here.master
        first_loss = here.loss
        if here.loss == math.inf:
            raise NotFinite
        reason: StopReason | None = "tolerance_grad" if self._has_converged(here) else None
        iteration = 0
        with objective.returning_to(self._accepted):
            while reason is None:
                iteration += 1
                here, reason = self._iterate(objective, here, rate, iteration)
                if self._has_converged(here):
                    reason = "tolerance_grad"
                elif reason is None and iteration == self.limits.max_iter:
                    reason = "max_iter"
                elif reason is None and objective.calls >= self.limits.max_eval:
                    reason = "max_eval"
        if here.loss <= first_loss:
            return reason
        # With no line search the loss may rise for a while on its way down, but not for good.
        allowed = abs(first_loss) if reason in ("max_iter", "max_eval") else 0.0
        allowed = max(allowed, self.limits.tolerance_change, objective.space.noise_at(here))
        return "loss_rose" if here.loss - first_loss > allowed else reason

    def _accepted(self) -> Array:
        assert self.master is not None  # a run sets it first
        return self.master

    def _scale(self) -> float:
        """Return the factor on the tolerances, or 0 if no curvature is known."""
        return min(1.0, self.history.curvature / _FLAT) if self.history else 0.0

    def _has_converged(self, here: Sample) -> bool:
        scale = self._scale() or min(1.0, abs(here.loss))
        return here.steepest <= self.limits.tolerance_grad * scale

    def _least_gain(self) -> float:
        return self.limits.tolerance_change * self._scale()

    def _is_settled(self, here: Sample, there: Sample, line: Line, size: float) -> bool:
        """Say whether a move changed the weights or the loss by less than the tolerance."""
        is_short = size * line.longest <= self.limits.tolerance_change
        return is_short or abs(there.loss - here.loss) < self._least_gain()

    def _iterate(self, objective: Objective, here: Sample, rate: float, iteration: int) -> _Outcome:
        """Move once."""
        direction, size = self._proposal(here, rate)
        line = line_from(here, direction)
        if not math.isfinite(line.slope):
            raise NotFinite
        if not size:
            return here, "zero_rate"
        if line.slope >= -self._least_gain():
            return self._restart(objective, here, rate, "tolerance_change")
        if self.limits.searches or size > rate:  # a first move that was made longer is a guess
            return self._search(objective, here, line, size, rate)
        master = moved(here, direction, size)
        if not objective.space.can_hold(master):
            raise NotFinite
        if iteration == self.limits.max_iter:  # the next step starts by evaluating this point
            self.master = master
            return here, "max_iter"
        there = objective.sample(master)
        if there.loss == math.inf:
            raise NotFinite
        self.master = there.master
        if not self._is_settled(here, there, line, size):
            return there, None
        # An equal loss means little if the move has jumped across a valley.
        has_jumped = -line.slope * size > self._negligible(objective, here)
        return there, None if has_jumped and slope_at(there, direction) > 0 else "tolerance_change"

    def _negligible(self, objective: Objective, here: Sample) -> float:
        """Return the largest gain that a search may fail to find."""
        return max(10 * self._least_gain(), objective.space.noise_at(here))

    def _search(
        self, objective: Objective, here: Sample, line: Line, size: float, rate: float
    ) -> _Outcome:
        """Move as far as a line search says. If that is nowhere, find out why."""
        found = line_search(objective, here, line, size, self.limits.tolerance_change)
        there = found.sample
        self.master = there.master
        is_settled = self._is_settled(here, there, line, found.size)
        if not is_settled and there.loss < here.loss:
            return there, None
        if found.is_flat:
            return there, "tolerance_change" if is_settled else "rounding"
        promised = found.promised
        if self._scale():  # the history makes a promise too
            promised = min(promised, -line.slope * size)
        reason: StopReason = "line_search_failed"
        if size * line.longest <= self.limits.tolerance_change:
            reason = "tolerance_change"
        elif promised <= self._negligible(objective, here):
            reason = "tolerance_change" if promised <= 10 * self._least_gain() else "rounding"
        return self._restart(objective, there, rate, reason)

    def _restart(
        self, objective: Objective, here: Sample, rate: float, reason: StopReason
    ) -> _Outcome:
        """Search along the gradient where the history leads nowhere, or else stop for a reason.

        If the loss falls by much more than the history allowed for, the history is forgotten.
        """
        enough = 10 * self._least_gain()
        line = line_from(here, -here.gradient)
        size = rate * _first_size(here)
        if not self._scale() or -line.slope * size <= enough:
            return here, reason
        there = line_search(objective, here, line, size, self.limits.tolerance_change).sample
        if here.loss - there.loss <= enough:
            return here, reason
        self.history = History.starting_at(here.point, here.gradient)
        self.master = there.master
        return there, None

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
