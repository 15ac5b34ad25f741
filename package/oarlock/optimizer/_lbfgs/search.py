"""A line search for a step that meets the strong Wolfe conditions."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from oarlock._dtypes import DType

_DECREASE = 1e-4
CURVATURE = 0.9
_MAX_TRIALS = 26

#: What the caller keeps of each evaluation. The search only hands it back.
_Sample = TypeVar("_Sample")


class Trial(NamedTuple, Generic[_Sample]):
    """The loss and its slope after a step of some size. A loss that is not finite is inf."""

    size: float
    loss: float
    slope: float
    sample: _Sample


class TorchRule(NamedTuple):
    """Asks for PyTorch's choices, where the conditions leave one open.

    It lets the second trial rise above the first, and takes the lower end of a bracket for the
    best even if that has not fallen enough.
    """

    max_trials: int
    #: The type in which a loss is compared with the one that it has to fall to.
    real: DType

    @np.errstate(over="ignore")
    def reaches(self, loss: float, target: float) -> bool:
        """Say whether a loss is no higher than a target, once both are rounded."""
        return bool(self.real.type(loss) <= self.real.type(target))


def _interpolated(one: Trial[_Sample], other: Trial[_Sample], low: float, high: float) -> float:
    """Return the minimum of the cubic through two trials, kept in bounds; or else their middle."""
    a, b = (one, other) if one.size < other.size else (other, one)
    width = b.size - a.size
    if not width:
        return (low + high) / 2
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    square = bend * bend - a.slope * b.slope
    if 0 <= square < math.inf and (divisor := b.slope - a.slope + 2 * math.sqrt(square)):
        return min(max(b.size - width * (b.slope + math.sqrt(square) - bend) / divisor, low), high)
    return (low + high) / 2


def strong_wolfe(
    attempt: Callable[[float], Trial[_Sample]],
    start: Trial[_Sample],
    size: float,
    resolution: float,
    rule: TorchRule | None = None,
) -> Trial[_Sample]:
    """Return the first trial that meets the conditions, or else the best, which may be ``start``.

    The step grows until an acceptable one is bracketed between ``best`` and ``bound``. The
    bracket then shrinks, down to a width of ``resolution``.
    """
    best, bound = start, None
    crowded = False
    best_wins_ties = True
    for count in range(1, 1 + (rule.max_trials if rule else _MAX_TRIALS)):
        trial, previous = attempt(size), best
        growing = bound is None
        if rule and growing and count == rule.max_trials:
            return trial if trial.loss < start.loss else start
        target = start.loss + _DECREASE * size * start.slope
        enough = rule.reaches(trial.loss, target) if rule else trial.loss <= target
        may_rise = (growing and count <= 2) if rule else best is start
        if not enough or (trial.loss >= best.loss and not may_rise):
            bound = trial
        elif abs(trial.slope) <= -CURVATURE * start.slope:
            return trial
        else:
            if trial.slope * (bound.size - best.size if bound else 1) >= 0:
                bound = best
            best = trial
        if bound is None:
            size = _interpolated(previous, best, size + 0.01 * (size - previous.size), 10 * size)
            continue
        if rule:  # ties go to the end that began as the earlier trial, and to what replaces it
            best_wins_ties = best is previous if growing else best_wins_ties
            if bound.loss < best.loss or (bound.loss == best.loss and not best_wins_ties):
                best, bound = bound, best
                best_wins_ties = not best_wins_ties
        low, high = sorted((best.size, bound.size))
        if high - low <= max(resolution, 16 * math.ulp(high)):
            break
        size = _interpolated(best, bound, low, high)
        margin = 0.1 * (high - low)
        # One trial may crowd an end of the bracket. A second in a row is moved away from it.
        inside = min(max(size, low + margin), high - margin)
        crowded = inside != size and low < size < high and not crowded
        size = size if crowded else inside
    return best
