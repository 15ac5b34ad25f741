"""L-BFGS."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from oarlock._dtypes import Array
from oarlock._engine.record import Clipping, Options, Record
from oarlock._runtime import devices, signals
from oarlock.optimizer._base import Decay, Optimizer, Rate
from oarlock.optimizer._base.backward import Pairs
from oarlock.optimizer._lbfgs import checkpoint
from oarlock.optimizer._lbfgs.descent import Descent, Limits, NotFinite, StopReason
from oarlock.optimizer._lbfgs.objective import Objective, Space, check_closure
from oarlock.optimizer._machinery import identity
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.parameters import Arranged, check_one_place
from oarlock.tensor._tensor import Settings
from oarlock.tensor._types import TensorLike

_WARNINGS = {
    "line_search_failed": (
        "LBFGS found no lower loss where the gradient promises one, so it stopped short of a "
        "minimum; check that the gradient is that of the loss, and that the loss is smooth, has a "
        "minimum and is not noisy"
    ),
    "loss_rose": (
        "LBFGS ended its step at a higher loss than it began with; pass "
        "line_search_fn='strong_wolfe', or lower the learning rate"
    ),
}


class LBFGS(Optimizer):
    r"""Limited-memory BFGS (L-BFGS): a quasi-Newton method for smooth, full-batch losses.

    .. math::

        p \leftarrow p - \alpha H g

    :math:`H` estimates the inverse Hessian from recent changes of the weights and the gradient.
    The size :math:`\alpha` is the learning rate, or what a line search finds from there; the first
    is divided by the 1-norm of the gradient if that is above 1, and raised if the loss is tiny. All
    parameters form one vector, which is float32 for 16-bit ones.

    The tolerances on the gradient and the loss shrink with a loss whose curvature is below 0.01,
    so its scale does not decide where a step ends. If the estimate stops leading downhill, it is
    forgotten, as it is when parameters or their rows are added or removed. :attr:`stop_reason` says
    why a step ended.

    Parameters
    ----------
    max_iter : int, default 20
        The maximum number of iterations in one ``step()``, at least 1.
    max_eval : int, optional
        The number of closure evaluations, at least 1, after which a step starts no more iterations.
        By default, 1.25 times ``max_iter``, rounded down.
    tolerance_grad : float, default 1e-07
        The convergence tolerance on the gradient, at least 0: a step ends when no element is larger
        than this in magnitude.
    tolerance_change : float, default 1e-09
        The convergence tolerance on progress, at least 0: a step ends when the loss or the weights
        change by less than this.
    history_size : int, default 100
        The number of past updates that estimate the Hessian, at least 1. Each takes the memory of
        two copies of the parameters.
    line_search_fn : str, optional
        The line search. ``"strong_wolfe"`` searches for a step size that meets the strong Wolfe
        conditions, and backs away from where the loss is not finite. By default there is none, and
        the learning rate sets the step size.
    weight_decay : float or L1Decay or L2Decay, optional
        Weight decay, as a regularization penalty added to the loss and the gradient; a number means
        ``L2Decay``. By default there is none. A parameter's own regularizer replaces it.
    grad_clip : None, optional
        Gradient clipping is not supported, since it would give the wrong curvature. Must be None.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, ``parameters`` is missing or empty, ``grad_clip`` is
        given, or a parameter has a learning rate multiplier.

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

    _state_kind = "LBFGS"
    _stop_reason: StopReason | None = None

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        parameters: Iterable[object] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: None = None,
        name: str | None = None,
    ) -> None:
        limits = Limits.checked(locals(), non_negative)
        if parameters is None:
            raise ValueError("LBFGS needs its parameters from the start; pass parameters=")
        self._descent = Descent(limits)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip=grad_clip, name=name)

    def _take(self, parameters: object) -> None:
        with self._stepper.lock:
            super()._take(parameters)
            self._descent = Descent(self._descent.limits)  # its history lacks the new weights

    def _describe(
        self, record: Record, parameter: object, array: Array, own: Settings
    ) -> tuple[Options, None]:
        options = self._declared.options(record.arguments, own)
        if options.limits != Clipping():
            raise ValueError("LBFGS takes no grad_clip; use line_search_fn='strong_wolfe' instead")
        if options != Options(options.rate_factor, l1=options.l1, l2=options.l2):
            raise ValueError(
                "LBFGS has no lazy_mode, multi_precision, master_bits, moment_bits, "
                "use_lowprecision_moment or ema_decay"
            )
        if options.rate_factor != 1:
            raise ValueError(
                f"LBFGS moves all parameters at one rate, but {record.key} has the learning_rate "
                f"multiplier {options.rate_factor:g}; remove it"
            )
        return options, None

    def _update(
        self, pairs: Pairs | Arranged | None = None, unscale: float | None = None
    ) -> NoReturn:
        raise TypeError("LBFGS evaluates the loss many times in a step; call its step(closure)")

    def _space(self) -> Space:
        self._stepper.refresh(self._describe)
        check_one_place(self._stepper.records)
        if any(record.shard for record in self._stepper.records):
            raise ValueError("LBFGS cannot update sharded parameters; keep them whole on each rank")
        return Space(self._stepper.records)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Run L-BFGS iterations until a tolerance or a limit is reached.

        If the loss or a gradient is not finite, the weights stay at the last good point, with a
        warning. It also warns if the line search fails or the loss rises: see :attr:`stop_reason`.

        Parameters
        ----------
        closure : callable
            A function of no arguments that computes the loss and the gradients at the parameters'
            present values. It returns ``(loss, gradients)``, with the gradients as
            :meth:`apply_gradients` takes them, or just the loss if the parameters hold their
            gradients, which are cleared before each call.

        Returns
        -------
        Tensor
            The loss that the first call returned, which is that before the step.

        Raises
        ------
        TypeError
            If ``closure`` is not callable, or returns no gradients for bare arrays.

        Examples
        --------
        >>> import numpy as np
        >>> import oarlock as ol
        >>> x = np.array([5.0])
        >>> def closure():
        ...     return float((x[0] - 3) ** 2), [2 * (x - 3)]
        >>> ol.optimizer.LBFGS(parameters=[x]).step(closure), x
        (4.0, array([3.]))
        """
        check_closure(closure)
        with self._stepper.lock:
            space = self._space()
            rate = self.get_lr()
            objective = Objective(space, self._stepper.adapter, closure, read=self._read_gradients)
            self._stop_reason = None
            try:
                with devices.using(space.place):
                    if self._descent.history:
                        self._descent.history.relocate(space.place, space.real)
                    self._stop_reason = self._descent.run(objective, rate)
            except NotFinite:
                self._stop_reason = "not_finite"
                self._report_not_finite(stacklevel=2)
            if self._stop_reason in _WARNINGS:
                warnings.warn(_WARNINGS[self._stop_reason], RuntimeWarning, stacklevel=2)
        return objective.first_result

    def _read_gradients(self, returned: object) -> list[object]:
        """Return one gradient for each parameter, or None, from those that a closure returned."""
        stepper = self._stepper
        chosen, gradients = stepper.arranged(self._nest.read(returned, stepper, "closure's result"))
        if chosen is None:
            return gradients
        by_index = dict(zip(chosen, gradients, strict=True))
        return [by_index.get(index) for index in range(len(stepper.records))]

    @property
    def stop_reason(self) -> str | None:
        """Why the last step ended, or None if none has.

        It has converged if this is ``"tolerance_grad"``, ``"tolerance_change"`` or ``"rounding"``.
        The last means that the loss has too few digits to show more progress. Another step goes on
        after ``"max_iter"`` or ``"max_eval"``. ``"zero_rate"`` means a learning rate of 0.

        The rest are failures, and come with a ``RuntimeWarning``: ``"not_finite"``;
        ``"line_search_failed"``, as with a wrong gradient or a loss that is noisy or not smooth;
        and ``"loss_rose"``, if a step with no line search doubled the loss or came to rest above
        where it began.

        Examples
        --------
        >>> import numpy as np
        >>> import oarlock as ol
        >>> x = np.array([5.0])
        >>> opt = ol.optimizer.LBFGS(max_iter=1, parameters=x)
        >>> for _ in range(3):
        ...     loss = opt.step(lambda: ((x - 3) @ (x - 3), 2 * (x - 3)))
        ...     print(x, opt.stop_reason)
        [4.] max_iter
        [3.] max_iter
        [3.] tolerance_grad
        """
        return self._stop_reason

    def _report_not_finite(self, stacklevel: int) -> None:
        self._stepper.count_skip()
        message = "the loss or a gradient was not finite, so LBFGS kept the last good point"
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)

    def state_of(self, parameter: object) -> NoReturn:
        raise TypeError("LBFGS keeps one history for all its parameters; read it with state_dict()")

    def replace_parameter(
        self, old: object, new: object, *, rows: TensorLike | None = None
    ) -> None:
        with self._stepper.lock, signals.deferred():
            super().replace_parameter(old, new, rows=rows)
            if rows is not None:  # the curvature that it has seen is that of other weights
                self._descent = Descent(self._descent.limits)

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        with self._stepper.lock:
            plain = super().state_dict(copy=copy)
            history, master = self._descent.history, self._descent.master
            if history is None or master is None:
                return plain
            return plain | checkpoint.snapshot(self._space(), history, master, copy=copy)

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None:
        history = master = None
        with self._stepper.lock, signals.deferred():
            if isinstance(state_dict, Mapping) and "history" in state_dict:
                identity.check_kind(state_dict.get("kind"), type(self))
                state_dict = dict(state_dict)
                state = state_dict.get("state")
                shared = state_dict.pop("history")
                history, master = checkpoint.restored(
                    self._space(), state, shared, self._descent.limits.history_size
                )
                state_dict["state"] = super().state_dict()["state"]
            super().set_state_dict(state_dict)
            self._descent = Descent(self._descent.limits, history, master)
