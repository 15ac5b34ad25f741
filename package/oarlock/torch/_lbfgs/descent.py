"""PyTorch's rule for where L-BFGS moves next, and when it stops."""

import dataclasses
import math

import numpy as np

from oarlock._dtypes import Array
from oarlock.optimizer._lbfgs.descent import Limits, NotFinite, line_from, line_search, moved
from oarlock.optimizer._lbfgs.history import History
from oarlock.optimizer._lbfgs.objective import Objective, Sample
from oarlock.optimizer._lbfgs.search import TorchRule
from oarlock.torch._state import Entry

#: A pair is kept if its move times its change of gradient is above this.
_LEAST_PRODUCT = 1e-10
#: A line search finds each weight to within this, whatever ``tolerance_change`` is.
_SEARCH_TOLERANCE = 1e-9


@dataclasses.dataclass
class Progress:
    """What the latest iteration leaves for the next."""

    history: History
    #: The multiple of the identity that the estimate of the inverse Hessian starts from.
    scale: float
    direction: Array
    #: The size of the step along ``direction``, and the loss before it.
    size: float
    loss: float


@dataclasses.dataclass
class Descent:
    """The iterations of one step. ``master`` is always a point that was accepted."""

    limits: Limits
    #: The state whose "n_iter" it keeps up, which closures read.
    entry: Entry
    progress: Progress | None
    master: Array | None

    def run(self, objective: Objective, rate: float) -> None:
        """Iterate until a limit is reached, or raise `NotFinite`."""
        here = self._accept(objective, objective.start(self.master))
        if here.steepest <= self.limits.tolerance_grad:
            return
        with objective.returning_to(self._accepted):
            for iteration in range(1, self.limits.max_iter + 1):
                self.entry["n_iter"] += 1
                try:
                    there = self._iterate(objective, here, rate, iteration)
                except BaseException:  # a first move that failed must not lose its caution
                    self.entry["n_iter"] -= 1
                    raise
                if there is None:
                    break
                here = there

    def _accepted(self) -> Array:
        assert self.master is not None  # a run sets it first
        return self.master

    def _accept(self, objective: Objective, sample: Sample) -> Sample:
        """Go on from where the closure left the parameters, which it may have clamped."""
        if sample.loss == math.inf:
            raise NotFinite
        self.master = objective.read(sample.master)
        return sample._replace(master=self.master)

    @np.errstate(all="ignore")
    def _propose(self, here: Sample, rate: float) -> tuple[Progress, float]:
        """Choose a direction, and return the size of step to try along it."""
        last = self.progress
        if last is None:
            history = History.starting_at(here.point, here.gradient)
            scale = 1.0
            rate *= 1 / max(1.0, float(abs(here.gradient).sum()))
        else:
            history = last.history
            move = last.direction * last.size
            kept = history.advance(
                here.point, here.gradient, self.limits.history_size, move=move, least=_LEAST_PRODUCT
            )
            scale = 1 / history.curvature if kept else last.scale
        self.progress = Progress(history, scale, history.direction(scale), 0.0, here.loss)
        return self.progress, rate

    def _iterate(
        self, objective: Objective, here: Sample, rate: float, iteration: int
    ) -> Sample | None:
        """Move once. Return the sample to go on from, or None if the step is over."""
        limits = self.limits
        progress, size = self._propose(here, rate)
        direction = progress.direction
        line = line_from(here, direction)
        if not math.isfinite(line.slope):
            raise NotFinite
        if line.slope > -limits.tolerance_change:
            progress.size = size  # torch records this move, though it does not make it
            return None
        if limits.searches:
            rule = TorchRule(limits.max_eval - objective.calls + 1, objective.space.real)
            found = line_search(objective, here, line, size, _SEARCH_TOLERANCE, rule)
            size, there = found.size, found.sample
            if not (size or objective.was_finite):
                raise NotFinite
            self.master = moved(here, direction, size)  # a new vector undoes what a closure wrote
            there = there._replace(master=self.master)
        else:
            master = moved(here, direction, size)
            if not objective.space.can_hold(master):
                raise NotFinite
            if iteration == limits.max_iter:  # the next step starts by evaluating this point
                self.master = master
                progress.size = size
                return None
            there = self._accept(objective, objective.sample(master))
        progress.size = size
        over = (
            objective.calls >= limits.max_eval
            or there.steepest <= limits.tolerance_grad
            or size * line.longest <= limits.tolerance_change
            or abs(there.loss - here.loss) < limits.tolerance_change
        )
        return None if over else there
