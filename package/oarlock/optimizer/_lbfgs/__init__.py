"""L-BFGS."""

import math
import reprlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._backend import devices, engine
from oarlock.optimizer._base import Decay, Optimizer, Rate
from oarlock.optimizer._declarations import non_negative
from oarlock.optimizer._groups import Member
from oarlock.optimizer._lbfgs import checkpoint
from oarlock.optimizer._lbfgs.history import History
from oarlock.optimizer._lbfgs.objective import Objective, Sample, Space, peak
from oarlock.optimizer._lbfgs.search import Trial, strong_wolfe
from oarlock.optimizer._sgd import SGD


@np.errstate(all="ignore")
def _slope(sample: Sample, direction: Any) -> float:
    return float(sample.gradient @ direction)


@np.errstate(all="ignore")
def _moved(sample: Sample, direction: Any, size: float) -> Any:
    master = direction * size
    master += sample.master
    return master


class LBFGS(Optimizer):
    r"""A quasi-Newton method for smooth losses on the whole data set.

    .. math::

        p \leftarrow p - \alpha H g

    :math:`H` estimates the inverse Hessian from recent changes of the weights and the gradient.
    The size :math:`\alpha` is the learning rate, or what a line search finds from there; the first
    is divided by the 1-norm of the gradient, if that is above 1. All parameters form one vector,
    which is float32 for 16-bit ones.

    Parameters
    ----------
    max_iter : int, default 20
        The most iterations in one step.
    max_eval : int, optional
        The number of calls of the closure after which a step starts no more iterations. By
        default, 1.25 times ``max_iter``.
    tolerance_grad : float, default 1e-07
        A step ends when no element of the gradient is larger than this.
    tolerance_change : float, default 1e-09
        A step ends when the loss or the weights change by less than this.
    history_size : int, default 100
        The number of changes to remember. Each takes two copies of the parameters.
    line_search_fn : str, optional
        ``"strong_wolfe"`` searches for the size of each move, and backs away from where the loss
        is not finite.
    weight_decay : float or L1Decay or L2Decay, optional
        A penalty added to the loss and the gradient; a number means ``L2Decay``. A parameter's own
        regularizer replaces it.
    grad_clip : None, optional
        Must be None: a clipped gradient would give the wrong curvature.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> x = ol.Parameter(np.array([-1.2, 1.0]))
    >>> opt = ol.optimizer.LBFGS(max_iter=50, line_search_fn="strong_wolfe", parameters=[x])
    >>> def closure():
    ...     loss = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    ...     loss.backward()
    ...     return loss
    >>> round(opt.step(closure).item(), 1), x.numpy().round(3)
    (24.2, array([1., 1.]))
    """

    rule = staticmethod(SGD.rule)  # never run: the engine only checks and describes the parameters

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        parameters: Iterable[Any] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        self._max_iter = _checks.integer("max_iter", max_iter, at_least=1)
        max_eval = self._max_iter * 5 // 4 if max_eval is None else max_eval
        self._max_eval = _checks.integer("max_eval", max_eval, at_least=1)
        self._tolerance_grad = non_negative("tolerance_grad", tolerance_grad)
        self._tolerance_change = non_negative("tolerance_change", tolerance_change)
        self._history_size = _checks.integer("history_size", history_size, at_least=1)
        if line_search_fn not in (None, "strong_wolfe"):
            wrong = reprlib.repr(line_search_fn)
            raise ValueError(f"line_search_fn must be 'strong_wolfe' or None, not {wrong}")
        if parameters is None:
            raise ValueError("LBFGS needs its parameters from the start; pass parameters=")
        self._searches = line_search_fn is not None
        self._history: History | None = None
        self._master: Any = None
        super().__init__(learning_rate, parameters, weight_decay, grad_clip=grad_clip, name=name)

    def _entry(self, member: Member, array: Any, options: dict[str, Any]) -> engine.Entry:
        entry = super()._entry(member, array, options)
        if entry.limits != engine.Limits():
            raise ValueError("LBFGS takes no grad_clip; use line_search_fn='strong_wolfe' instead")
        if entry.rate_factor != 1:
            raise ValueError(
                f"LBFGS moves all parameters at one rate, but {entry.name} has the learning_rate "
                f"multiplier {entry.rate_factor:g}; remove it"
            )
        return entry

    def _update(self, gradients: list[Any] | None = None, unscale: float | None = None) -> Any:
        raise TypeError("LBFGS evaluates the loss many times in a step; call its step(closure)")

    def _space(self) -> Space:
        entries = self._stepper.entries(self._entry)
        engine.check_entries(entries)
        return Space(entries)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Iterate until a tolerance or a limit is reached.

        If the loss or a gradient is not finite, the weights stay at the last good point, with a
        warning.

        Parameters
        ----------
        closure : callable
            Computes the loss and the gradients, and returns the loss. Gradients are cleared before
            each call.

        Returns
        -------
        Tensor
            What the first call returned: the loss before the step.

        Examples
        --------
        >>> import numpy as np
        >>> import oarlock as ol
        >>> x = np.array([5.0])
        >>> w = ol.Parameter(x)
        >>> def closure():  # with a gradient of your own
        ...     w.grad = 2 * (x - 3)
        ...     return float((x[0] - 3) ** 2)
        >>> ol.optimizer.LBFGS(parameters=[w]).step(closure), x
        (4.0, array([3.]))
        """
        if not callable(closure):
            raise TypeError(f"closure must be a function, not {reprlib.repr(closure)}")
        with self._stepper.lock:
            space, rate = self._space(), self.get_lr()
            objective = Objective(space, self._stepper.holder, closure)
            with devices.using(space.place):
                if self._history:
                    self._history.relocate(space.place, space.real)
                start = objective.start(self._master)
                self._master = start.master
                try:
                    finite = start.loss < math.inf and self._descend(objective, start, rate)
                finally:  # the parameters may be at a trial that was rejected or that raised
                    objective.store(self._master)
            if not finite:
                self._stepper.skipped += 1
                message = "the loss or a gradient was not finite, so LBFGS kept the last good point"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return objective.first_result

    def _descend(self, objective: Objective, here: Sample, rate: float) -> bool:
        """Iterate, keeping each accepted point in ``_master``, and say whether all was finite."""
        tolerance = self._tolerance_change
        for iteration in range(1, self._max_iter + 1):
            if here.steepest <= self._tolerance_grad:
                break
            direction, size = self._proposal(here, rate)
            slope, reach = _slope(here, direction), peak(direction)
            if not math.isfinite(slope):
                return False
            if slope >= -tolerance or not size:
                break
            if self._searches:
                size, there = self._search(objective, here, direction, size, tolerance / reach)
            elif iteration == self._max_iter:  # the next step starts by evaluating this point
                self._master = _moved(here, direction, size)
                break
            else:
                there = objective.sample(_moved(here, direction, size))
            if there.loss == math.inf:
                return False
            self._master, change, here = there.master, abs(there.loss - here.loss), there
            if objective.calls >= self._max_eval or size * reach <= tolerance or change < tolerance:
                break
        return True

    def _proposal(self, here: Sample, rate: float) -> tuple[Any, float]:
        """Return a direction, and the size of step to try along it."""
        if self._history is None:
            self._history = History.starting_at(here.point, here.gradient)
            rate /= max(1.0, float(abs(here.gradient).sum()))
        else:
            self._history.advance(here.point, here.gradient, self._history_size)
        direction = self._history.direction()
        for span in here.idle:
            direction[span] = 0
        return direction, rate

    @staticmethod
    def _search(
        objective: Objective, here: Sample, direction: Any, size: float, resolution: float
    ) -> tuple[float, Sample]:
        def attempt(size: float) -> Trial:
            sample = objective.sample(_moved(here, direction, size))
            return Trial(size, sample.loss, _slope(sample, direction), sample)

        start = Trial(0.0, here.loss, _slope(here, direction), here)
        found = strong_wolfe(attempt, start, size, resolution)
        return found.size, found.sample

    def state_dict(self) -> dict[str, Any]:
        with self._stepper.lock:
            plain = super().state_dict()
            if self._history is None:
                return plain
            return plain | checkpoint.snapshot(self._space(), self._history, self._master)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        history = master = None
        with self._stepper.lock:
            if isinstance(state_dict, Mapping) and "history" in state_dict:
                state_dict = dict(state_dict)
                state, shared = state_dict.get("state"), state_dict.pop("history")
                history, master = checkpoint.restored(
                    self._space(), state, shared, self._history_size
                )
                state_dict["state"] = super().state_dict()["state"]
            super().set_state_dict(state_dict)
            self._history, self._master = history, master
