"""Mixed-precision (AMP) loss scaling, which keeps small float16 gradients from underflowing."""

import functools
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsInt

from oarlock import _checks
from oarlock._adapters import framework_of
from oarlock._dtypes import float16
from oarlock._runtime import signals
from oarlock.amp import _gradients
from oarlock.amp._passes import ScaledPasses
from oarlock.ir import Operation
from oarlock.optimizer import Optimizer
from oarlock.optimizer._base.backward import Pairs
from oarlock.optimizer._machinery.checkpoint import check_keys
from oarlock.optimizer._machinery.checks import Check
from oarlock.tensor import Tensor

__all__ = ["GradScaler"]

_FLOOR, _CEILING = 1.0, 2.0**64
_CHECKS: dict[str, Check] = {
    "scale": lambda name, value: _checks.real(name, value, above=0, at_most=_CEILING),
    "incr_ratio": lambda name, value: _checks.real(name, value, above=1),
    "decr_ratio": lambda name, value: _checks.real(name, value, above=0, below=1),
    "incr_every_n_steps": lambda name, value: _checks.integer(name, value, at_least=1),
    "decr_every_n_nan_or_inf": lambda name, value: _checks.integer(name, value, at_least=1),
    "use_dynamic_loss_scaling": _checks.flag,
    "incr_count": lambda name, value: _checks.integer(name, value, at_least=0),
    "decr_count": lambda name, value: _checks.integer(name, value, at_least=0),
}


def _checked(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an oarlock Optimizer, not {reprlib.repr(optimizer)}")
    return optimizer


class GradScaler:
    """Dynamic loss scaling for mixed precision, so that float16 gradients do not underflow.

    The optimizer unscales and checks the gradients inside its own step, and skips the step if any
    has overflowed. The scale never shrinks below 1; a step skipped at 1 gives a warning.

    Gradients are unscaled by the scale that they carry, even if :meth:`update` has since changed
    it. A step on gradients that were never scaled is refused.

    Parameters
    ----------
    enable : bool, default True
        True scales the loss; False leaves the loss and the step as they would be without a scaler.
    init_loss_scaling : float, default 65536.0
        The initial loss scale, above 0 and at most ``2**64``.
    incr_ratio : float, default 2.0
        The growth factor of the loss scale, above 1.
    decr_ratio : float, default 0.5
        The backoff factor that shrinks the loss scale, in (0, 1).
    incr_every_n_steps : int, default 2000
        The growth interval: the number of steps in a row with finite gradients after which the loss
        scale grows, at least 1.
    decr_every_n_nan_or_inf : int, default 1
        The number of steps in a row with a NaN or Inf gradient after which the loss scale shrinks,
        at least 1.
    use_dynamic_loss_scaling : bool, default True
        True adapts the loss scale in :meth:`update`; False keeps it fixed.

    Raises
    ------
    ValueError
        If an argument is out of range.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = ol.Parameter(np.ones(1, np.float16))
    >>> opt, scaler = ol.optimizer.SGD(0.25, parameters=[w]), ol.amp.GradScaler()
    >>> for _ in range(2):  # the first scale is too large for float16
    ...     scaler.scale(w.sum()).backward()
    ...     scaler.step(opt)
    ...     scaler.update()
    ...     opt.clear_grad()
    ...     print(w.tolist(), scaler.state_dict()["scale"], opt.skipped_steps)
    [1.0] 32768.0 1
    [0.75] 32768.0 1
    """

    _state: dict[str, Any]
    #: Since the last update, whether each optimizer skipped its step.
    _stepped: dict[Optimizer, SupportsInt]
    #: Since the last update, whether `unscale_` found each optimizer's gradients finite.
    _unscaled: dict[Optimizer, bool]
    #: Whether each earlier step was skipped, until the scale has followed them.
    _unread: list[SupportsInt]

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 65536.0,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        self._enabled = _checks.flag("enable", enable)
        self.set_state_dict(
            {
                "scale": _CHECKS["scale"]("init_loss_scaling", init_loss_scaling),
                "incr_ratio": incr_ratio,
                "decr_ratio": decr_ratio,
                "incr_every_n_steps": incr_every_n_steps,
                "decr_every_n_nan_or_inf": decr_every_n_nan_or_inf,
                "use_dynamic_loss_scaling": use_dynamic_loss_scaling,
                "incr_count": 0,
                "decr_count": 0,
            }
        )

    @functools.cached_property
    def _passes(self) -> ScaledPasses:
        return ScaledPasses()

    def _read_scale(self) -> float:
        """Return the scale, having read the outcome of the last steps, which may wait for a GPU."""
        state = self._state
        outcomes = self._unread
        self._unread = []
        scale: float = state["scale"]
        if not outcomes:
            return scale
        skipped = any(outcomes)
        adapts = state["use_dynamic_loss_scaling"]
        state["incr_count"] = 0 if skipped else state["incr_count"] + 1
        state["decr_count"] = state["decr_count"] + 1 if skipped else 0
        if adapts and state["decr_count"] >= state["decr_every_n_nan_or_inf"]:
            smaller = max(scale * state["decr_ratio"], min(scale, _FLOOR))
            state |= {"scale": smaller, "decr_count": 0}
        elif adapts and state["incr_count"] >= state["incr_every_n_steps"]:
            state |= {"scale": min(scale * state["incr_ratio"], _CEILING), "incr_count": 0}
        if skipped and scale <= _FLOOR:
            message = "a gradient was not finite at the smallest loss scale, so a step was skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return float(state["scale"])

    def scale(self, var: Any) -> Any:
        """Multiply a loss by the loss scale, before its backward pass.

        Parameters
        ----------
        var : Tensor
            The loss: a tensor of Oarlock, PyTorch or Paddle, or a number.

        Returns
        -------
        Tensor
            The scaled loss, in float32 if the loss has 16 bits.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.amp.GradScaler(init_loss_scaling=1024).scale(ol.to_tensor(0.5)).item()
        512.0
        """
        if not self._enabled:
            return var
        if str(getattr(var, "dtype", "")).endswith("float16"):  # as every framework spells both
            var = var.float() if framework_of(var) == "torch" else var.astype("float32")
        scale = self._read_scale()
        return self._passes.watched(var * scale, scale)

    def _factor(self, optimizer: Optimizer) -> float:
        """Return the factor that unscales an optimizer's gradients, or refuse them."""
        passes = self._passes
        stepper = optimizer._stepper
        passes.check_unmixed(stepper)
        for other in self._unscaled:
            if any(other._stepper.index_of(each.parameter) is not None for each in stepper.records):
                raise RuntimeError(
                    "unscale_() has unscaled a gradient that this optimizer shares with another; "
                    "leave unscaling to step(), and clipping to the optimizers' grad_clip"
                )
        if passes.has_scaled(stepper) and not _gradients.any_from(stepper, "plain"):
            return 1 / passes.scale
        # Being scaled makes no difference at a scale of 1, to zeros, or after an overflow.
        if (
            self._read_scale() != 1
            and _gradients.any_nonzero(stepper)
            and _gradients.all_finite(stepper)
        ):
            raise RuntimeError(
                "this optimizer's gradients were not scaled, or have been used already; call "
                "scaler.scale(loss).backward() in place of loss.backward()"
            )
        return 1.0

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the gradients now, to read or change them before the step.

        16-bit gradients become float32. An optimizer's ``grad_clip`` does not need this call.

        Parameters
        ----------
        optimizer : Optimizer
            The optimizer whose parameters hold the scaled gradients.

        Raises
        ------
        RuntimeError
            If the gradients were not scaled, or ``unscale_`` or :meth:`step` has been called for
            this optimizer since the last :meth:`update`.
        ValueError
            If a PyTorch or Paddle parameter has a float16 gradient, which would underflow.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([3.0])
        >>> opt, scaler = ol.optimizer.SGD(0.25, parameters=[w]), ol.amp.GradScaler()
        >>> scaler.scale((w * w).sum()).backward()
        >>> scaler.unscale_(opt)
        >>> w.grad.tolist()
        [6.0]
        """
        stepper = _checked(optimizer)._stepper
        if not self._enabled:
            return
        if optimizer in self._unscaled or optimizer in self._stepped:
            raise RuntimeError("call unscale_() once and before step(), then update()")
        factor = self._factor(optimizer)
        held = _gradients.held_by(stepper)
        if any(framework_of(each.parameter) and each.values.dtype == float16 for each in held):
            raise ValueError(
                "another framework's float16 gradients would vanish if unscaled in place; leave "
                "unscaling to step(), and clipping to the optimizer's grad_clip"
            )
        with signals.deferred():
            self._unscaled[optimizer] = _gradients.multiply(stepper, factor)
            self._passes.use(stepper)

    def _step(self, optimizer: Optimizer, pairs: Pairs | None, own: bool = False) -> None:
        if optimizer in self._stepped:
            raise RuntimeError("this optimizer has already stepped; call update() first")
        if optimizer in self._unscaled and _gradients.any_from(optimizer._stepper, "scaled"):
            raise RuntimeError("a backward pass came after unscale_(); call it after the last one")
        if not self._unscaled.get(optimizer, True):  # clipping by hand may have hidden it since
            optimizer._stepper.count_skip()
            self._stepped[optimizer] = True
        elif own:
            optimizer.step()
            self._stepped[optimizer] = False
        else:
            factor = 1.0 if optimizer in self._unscaled else self._factor(optimizer)
            self._stepped[optimizer] = optimizer._update(pairs, factor)
            self._passes.use(optimizer._stepper)

    def step(self, optimizer: Optimizer) -> None:
        """Step the optimizer with the unscaled gradients, or skip the step if any is NaN or Inf.

        Parameters
        ----------
        optimizer : Optimizer
            The optimizer whose parameters hold the scaled gradients.

        Raises
        ------
        RuntimeError
            If the gradients did not come from a value that :meth:`scale` returned, or this
            optimizer has stepped since the last :meth:`update`.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([3.0])
        >>> opt, scaler = ol.optimizer.SGD(0.25, parameters=[w]), ol.amp.GradScaler()
        >>> scaler.scale((w * w).sum()).backward()
        >>> scaler.step(opt)
        >>> w.tolist()
        [1.5]
        """
        if not self._enabled:
            optimizer.step()
        elif not _checked(optimizer)._has_own_step():
            self._step(optimizer, None)
        else:  # a subclass's step must run, and see the true gradients
            if optimizer not in self._unscaled and optimizer not in self._stepped:
                self.unscale_(optimizer)
            self._step(optimizer, None, own=True)

    def update(self) -> None:
        """Update the loss scale. Call it once per iteration, after all optimizers have stepped.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([3.0])
        >>> scaler = ol.amp.GradScaler(init_loss_scaling=8, incr_every_n_steps=1)
        >>> scaler.scale(w.sum()).backward()
        >>> scaler.step(ol.optimizer.SGD(parameters=[w]))
        >>> scaler.update()
        >>> scaler.state_dict()["scale"]
        16.0
        """
        self._read_scale()  # each update counts, even with no call of `scale` in between
        self._unread += [*self._stepped.values(), *(not ok for ok in self._unscaled.values())]
        self._stepped = {}
        self._unscaled = {}

    def minimize(
        self,
        optimizer: Optimizer,
        loss: Tensor,
        startup_program: object = None,
        parameters: Iterable[object] | None = None,
        no_grad_set: Iterable[object] | None = None,
    ) -> tuple[list[Operation], Pairs]:
        """Step as the optimizer's ``minimize`` does, then call :meth:`update`.

        Parameters
        ----------
        optimizer : Optimizer
            The optimizer whose parameters hold the scaled gradients.
        loss : Tensor
            The scaled loss, on which ``backward()`` has been called.
        startup_program : Program, optional
            Has no effect, since state is made at the first step.
        parameters : iterable, optional
            The parameters to use, or their names. By default, all of them.
        no_grad_set : iterable, optional
            Tensors, or their names, to treat as constants.

        Returns
        -------
        tuple
            The update operations, of which eager mode has none, and the ``(parameter, gradient)``
            pairs.

        Raises
        ------
        RuntimeError
            If ``backward()`` has not been called on the scaled loss.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([3.0])
        >>> opt, scaler = ol.optimizer.SGD(0.25, parameters=[w]), ol.amp.GradScaler()
        >>> scaled = scaler.scale((w * w).sum())
        >>> scaled.backward()
        >>> _ = scaler.minimize(opt, scaled)
        >>> w.tolist()
        [1.5]
        """
        if not self._enabled:
            return optimizer.minimize(loss, startup_program, parameters, no_grad_set)
        if isinstance(loss, Tensor) and not loss._backward_done:  # it may not be the scaled one
            raise RuntimeError("call scaler.scale(loss).backward() before minimize")
        pairs = _checked(optimizer).backward(loss, startup_program, parameters, no_grad_set)
        self._step(optimizer, pairs)
        self.update()
        return [], pairs

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict for a checkpoint, from which training resumes exactly.

        Returns
        -------
        dict
            The scale, the settings and the counts of good and skipped steps in a row.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.amp.GradScaler().state_dict()["scale"]
        65536.0
        """
        self._read_scale()
        return dict(self._state)

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Load a state dict to resume. ``load_state_dict`` is another name for this method.

        Parameters
        ----------
        state_dict : dict
            What :meth:`state_dict` returned.

        Raises
        ------
        ValueError
            If a key is missing or unknown, or a value is out of range. Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> scaler = ol.amp.GradScaler()
        >>> scaler.set_state_dict(ol.amp.GradScaler(init_loss_scaling=8).state_dict())
        >>> scaler.scale(1.0)
        8.0
        >>> scaler.load_state_dict(ol.amp.GradScaler().state_dict())
        >>> scaler.scale(1.0)
        65536.0
        """
        cure = "it must come from a GradScaler's state_dict()"
        check_keys("state_dict", state_dict, set(_CHECKS), set(), cure)
        self._state = {key: check(key, state_dict[key]) for key, check in _CHECKS.items()}
        self._stepped = {}
        self._unscaled = {}
        self._unread = []

    load_state_dict = set_state_dict
