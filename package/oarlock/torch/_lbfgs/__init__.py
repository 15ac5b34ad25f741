"""PyTorch's L-BFGS."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from oarlock import _checks
from oarlock._adapters import dtensors
from oarlock._dtypes import Array
from oarlock._engine.record import Options, Record
from oarlock._runtime import devices, signals
from oarlock.optimizer import Optimizer, _lbfgs
from oarlock.optimizer._lbfgs.descent import Limits, NotFinite
from oarlock.optimizer._lbfgs.objective import Objective, Space, check_closure
from oarlock.tensor._tensor import Settings
from oarlock.torch._front import Front, Params, Scalar, StateDict
from oarlock.torch._groups import ParamGroup, rate_of
from oarlock.torch._lbfgs.descent import Descent
from oarlock.torch._lbfgs.state import COUNTS, Exchange
from oarlock.torch._state import Entry

_Loss = TypeVar("_Loss")

#: The frames from `LBFGS._run` up to the caller of ``step``, through torch's wrappers.
_CALLER = 6


class Core(_lbfgs.LBFGS):
    """Holds the parameters. It starts with none, and reads none of a group's options."""

    def __init__(self, learning_rate: float) -> None:
        Optimizer.__init__(self, learning_rate)
        self._checks = {}

    def _describe(
        self, record: Record, parameter: object, array: Array, own: Settings
    ) -> tuple[Options, None]:
        return Options(), None


def _limits(group: ParamGroup) -> Limits:
    return Limits.checked(group, _checks.real)  # programs turn a tolerance off with -1


class LBFGS(Front):
    r"""PyTorch's L-BFGS: a quasi-Newton method for smooth, full-batch losses.

    Its direction is that of :class:`oarlock.optimizer.LBFGS`, but its tolerances are absolute and
    it does not restart where it stalls. It takes one parameter group, and keeps its state under the
    first parameter. All parameters form one vector, which is float32 for 16-bit ones.

    Parameters
    ----------
    tolerance_grad : float, default 1e-07
        The convergence tolerance on the gradient: a step ends when no element is larger than this
        in magnitude. A negative one is never met.
    tolerance_change : float, default 1e-09
        The convergence tolerance on progress: a step ends when the loss or the weights change by
        less than this. A negative one is never met.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, there is more than one parameter group, or a parameter
        is a DTensor.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    >>> opt = oarlock.torch.LBFGS([x], max_iter=50, line_search_fn="strong_wolfe")
    >>> def closure():
    ...     opt.zero_grad()
    ...     loss = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    ...     loss.backward()
    ...     return loss
    >>> round(opt.step(closure).item(), 1), x.detach().numpy().round(3)
    (24.2, array([1., 1.]))
    """

    _chosen_scaling = False  # its step cannot unscale
    _core_type = Core
    _core: Core

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        max_eval = _limits(locals()).max_eval
        super().__init__(locals())

    def _attach(self, core: Optimizer) -> None:
        super()._attach(core)
        self._exchange = Exchange()
        #: While a step is under way, what brings ``state`` up to date.
        self._publish_step: Callable[[], None] | None = None

    @property
    def skipped_steps(self) -> int:
        """The number of steps that ended early for a NaN or Inf loss or gradient.

        Examples
        --------
        >>> import warnings
        >>> import torch
        >>> import oarlock.torch
        >>> w = torch.ones(1, requires_grad=True)
        >>> opt = oarlock.torch.LBFGS([w])
        >>> def closure():
        ...     loss = torch.inf * w.sum()
        ...     loss.backward()
        ...     return loss
        >>> with warnings.catch_warnings(action="ignore"):
        ...     loss = opt.step(closure)
        >>> opt.skipped_steps, w.item()
        (1, 1.0)
        """
        return self._core.skipped_steps

    def _check_group(self, group: ParamGroup) -> None:
        if len(self.param_groups) != 1:
            raise ValueError("LBFGS moves all parameters as one vector; pass them in one group")
        if any(map(dtensors.is_distributed, group["params"])):
            raise ValueError("LBFGS needs whole parameters on every rank, so it takes no DTensor")
        super()._check_group(group)
        _limits(group)

    def _space(self) -> Space:
        self._follow_groups()
        if not self._core._stepper.records:
            raise ValueError("LBFGS has no floating-point parameter to optimize")
        return self._core._space()

    def _descent(self, space: Space, entry: Entry) -> Descent:
        """Return the descent that the group and an entry describe now."""
        limits = _limits(self.param_groups[0])
        with self._core._stepper.adapter.in_order():
            progress = self._exchange.progress(space, entry, limits.history_size)
            return Descent(limits, entry, progress, self._exchange.master(space, entry))

    def _load(self, state_dict: StateDict) -> None:
        for entry in state_dict["state"].values():
            if isinstance(entry, dict) and entry and not all(key in entry for key in COUNTS):
                raise ValueError(f"the saved state has {list(entry)}, so it is not that of LBFGS")
        super()._load(state_dict)

    def _follow(self) -> None:
        """Check a loaded state, and copy its history, which its owner may go on to overwrite."""
        _limits(self.param_groups[0])
        params = self.param_groups[0]["params"]
        if params and (entry := self.state.get(params[0])):
            space = self._space()
            with devices.using(space.place):
                self._exchange.publish(space, self._descent(space, entry))

    def state_dict(self) -> StateDict:
        if self._publish_step:  # a closure or a signal handler is saving
            self._publish_step()
        return cast(StateDict, super().state_dict())

    def step(self, closure: Callable[[], _Loss]) -> _Loss:  # type: ignore[override]
        """Run L-BFGS iterations until a tolerance or a limit is reached.

        If the loss or a gradient is not finite, the weights stay at the last good point, with a
        warning.

        Parameters
        ----------
        closure : callable
            A function of no arguments that clears the gradients, computes the loss and the
            gradients, and returns the loss.

        Returns
        -------
        Tensor
            What the first call returned: the loss before the step.

        Raises
        ------
        TypeError
            If ``closure`` is not callable.

        Examples
        --------
        >>> import torch
        >>> import oarlock.torch
        >>> w = torch.tensor([5.0], requires_grad=True)
        >>> opt = oarlock.torch.LBFGS([w])
        >>> def closure():
        ...     opt.zero_grad()
        ...     loss = (w - 3).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> opt.step(closure).item(), w.item(), opt.state[w]["func_evals"]
        (4.0, 3.0, 3)
        """
        check_closure(closure)
        return cast(_Loss, self._run(closure))

    def _evaluate(self, closure: Callable[[], object], entry: Entry) -> object:
        with torch.enable_grad():
            loss = closure()
        entry["func_evals"] += 1
        self._core._stepper.refresh(self._core._describe)  # it may have set a parameter's `data`
        return loss

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _run(self, closure: Callable[[], object]) -> object:
        space = self._space()
        stepper = self._core._stepper
        group = self.param_groups[0]
        entry = self.state.setdefault(group["params"][0], {})
        for key in COUNTS:
            entry.setdefault(key, 0)
        evaluate = functools.partial(self._evaluate, closure, entry)
        objective = Objective(space, stepper.adapter, evaluate, clears=False)
        with stepper.lock, devices.using(space.place):
            descent = self._descent(space, entry)
            self._publish_step = functools.partial(self._exchange.publish, space, descent)
            try:
                descent.run(objective, rate_of(group))
            except NotFinite:
                self._core._report_not_finite(_CALLER)
            finally:
                with signals.deferred():
                    self._publish_step = None
                    self._exchange.publish(space, descent)
        return objective.first_result
