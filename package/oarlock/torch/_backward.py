"""Stepping each parameter inside the backward pass."""

import torch

from oarlock._adapters import dtensors
from oarlock._engine.declarations import Reduction
from oarlock.torch._front import Front


def _check(optimizer: Front) -> None:
    """Refuse a step that is not the sum of one for each parameter."""
    core = optimizer._core
    core._stepper.refresh(core._describe)
    if core._has_own_step() or not type(optimizer).step.__module__.startswith("oarlock."):
        raise ValueError("step_in_backward would go around the optimizer's own step()")
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    for record in core._stepper.records:
        if record.update is None:
            raise ValueError(
                "step_in_backward cannot take the steps of LBFGS, which needs a closure"
            )
        if record.options.limits.joint:
            raise ValueError(
                "step_in_backward cannot clip by the global norm, which needs all gradients at "
                "once; use ClipGradByNorm or ClipGradByValue"
            )
        rule = record.update.rule
        reductions = [stage.per for stage in rule.stages if isinstance(stage, Reduction)]
        if "optimizer" in reductions or rule.slots_per("optimizer"):
            raise ValueError("step_in_backward cannot run a rule that needs all parameters at once")
        sharded = dtensors.is_distributed(record.parameter)
        if distributed and not sharded and torch.distributed.get_world_size() > 1:
            raise ValueError(
                "step_in_backward would use each rank's own gradient, before DDP has averaged it; "
                "call optimizer.step() after backward"
            )


class Hooks:
    """The hooks of one optimizer. `remove` ends them, as does leaving a ``with`` block."""

    def __init__(self, optimizer: Front) -> None:
        self._optimizer = optimizer
        optimizer._follow_groups()
        _check(optimizer)
        #: The backward pass in which the groups were last read, and the stepper that was checked.
        self._pass = None
        self._checked = optimizer._core._stepper
        parameters = [record.parameter for record in self._checked.records]
        self._handles = [
            parameter.register_post_accumulate_grad_hook(self._step)
            for parameter in parameters
            if isinstance(parameter, torch.Tensor) and parameter.requires_grad
        ]

    def _step(self, parameter: torch.Tensor) -> None:
        optimizer, current = self._optimizer, torch._C._current_graph_task_id()
        if current != self._pass:
            optimizer._follow_groups()
            stepper = optimizer._core._stepper
            if stepper is not self._checked or None in stepper.described_with:
                _check(optimizer)
                self._checked = stepper
            self._pass = current
            optimizer._opt_called = True  # or torch's schedulers warn that no step was taken
        if parameter.grad is not None and optimizer._core._stepper.index_of(parameter) is not None:
            optimizer._step_alone(parameter)
            parameter.grad = None

    def remove(self) -> None:
        """Leave the gradients in place from now on, for ``optimizer.step()``."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def step_in_backward(optimizer: Front) -> Hooks:
    """Update each parameter as soon as backward has its gradient, and free that gradient.

    The gradients of the whole model are then never in memory together. Every backward pass is a
    step, so gradients cannot be accumulated, scaled by ``GradScaler`` or clipped by hand. A
    parameter that is frozen now, or added later, keeps its gradient for ``optimizer.step()``.

    Parameters
    ----------
    optimizer : Optimizer
        One of this module's, or a :class:`~oarlock.interop.TorchOptimizer`.

    Returns
    -------
    object
        Its ``remove()`` ends the arrangement, as does leaving a ``with`` block on it.

    Raises
    ------
    TypeError
        If ``optimizer`` is not one of Oarlock's, or is ``LBFGS``.
    ValueError
        If the step needs all gradients at once, as a clip by the global norm does, or the
        gradients have yet to be averaged over several ranks.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.ones(2, requires_grad=True)
    >>> opt = oarlock.torch.AdamW([w], lr=0.25, weight_decay=0)
    >>> with oarlock.torch.step_in_backward(opt):
    ...     w.sum().backward()
    >>> w.detach(), w.grad
    (tensor([0.7500, 0.7500]), None)
    """
    if not isinstance(optimizer, Front):
        raise TypeError(f"optimizer must be one of oarlock.torch's, not {type(optimizer).__name__}")
    return Hooks(optimizer)
