"""Stepping each parameter inside the backward pass."""

import functools
import weakref

import torch

from oarlock._adapters import dtensors
from oarlock._engine.declarations import Reduction
from oarlock._engine.record import Record
from oarlock.torch._front import Front


def _check_record(record: Record) -> None:
    if record.update is None:
        raise ValueError("step_in_backward cannot take the steps of LBFGS, which needs a closure")
    if record.options.limits.joint:
        raise ValueError(
            "step_in_backward cannot clip by the global norm, which needs all gradients at "
            "once; use ClipGradByNorm or ClipGradByValue"
        )
    rule = record.update.rule
    reductions = [stage.per for stage in rule.stages if isinstance(stage, Reduction)]
    if "optimizer" in reductions or rule.slots_per("optimizer"):
        raise ValueError("step_in_backward cannot run a rule that needs all parameters at once")
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_sharded = dtensors.is_distributed(record.parameter)
    if has_ranks and not is_sharded and torch.distributed.get_world_size() > 1:
        raise ValueError(
            "step_in_backward would use each rank's own gradient, before DDP has averaged it; "
            "call optimizer.step() after backward"
        )


def _check(optimizer: Front) -> None:
    """Refuse a step that is not the sum of one for each parameter."""
    core = optimizer._core
    core._stepper.refresh(core._describe)
    for record in core._stepper.records:
        _check_record(record)
    if not optimizer._steps_apart:
        raise ValueError(
            f"step_in_backward cannot run {type(optimizer).__name__}, which counts the steps of "
            "whole groups"
        )
    if optimizer._has_own_step():
        raise ValueError("step_in_backward would go around the optimizer's own step()")
    if optimizer._optimizer_step_pre_hooks:
        raise ValueError("step_in_backward would go around the optimizer's step pre-hooks")


def _is_hooked(parameter: torch.Tensor) -> bool:
    hooks = parameter._post_accumulate_grad_hooks or {}
    return any(isinstance(getattr(hook, "__self__", None), Hooks) for hook in hooks.values())


class _Passes:
    """Refuses a second step of a parameter in one backward pass, with the passes nested in it."""

    def __init__(self) -> None:
        #: The ids of the parameters that each running pass has stepped. The pass owns its set.
        self._stepped: weakref.WeakValueDictionary[int, set[int]] = weakref.WeakValueDictionary()

    def add(self, ids: set[int]) -> None:
        """Note that the running pass steps these parameters."""
        number = torch._C._current_graph_task_id()
        stepped = self._stepped.get(number)
        if stepped is None:
            stepped = self._stepped[number] = set()
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self._end, stepped))
        if not stepped.isdisjoint(ids):
            raise RuntimeError(
                "step_in_backward stepped a parameter on a part of its gradient, as it is shared "
                "across a reentrant checkpoint; pass use_reentrant=False"
            )
        stepped |= ids

    def _end(self, stepped: set[int]) -> None:
        """Hand what a pass has stepped to the pass around it, if one of its nodes started it."""
        node = torch._C._current_autograd_node()
        if node is None:
            return

        def hand_over(*gradients: object) -> None:
            handle.remove()
            self.add(stepped)

        handle = node.register_hook(hand_over)


class Hooks:
    """The hooks of one optimizer. `remove` ends them, as does leaving a ``with`` block."""

    def __init__(self, optimizer: Front) -> None:
        self._optimizer = optimizer
        optimizer._follow_groups()
        _check(optimizer)
        if any(tensor.requires_grad for tensor in optimizer._groups.idle):
            raise ValueError("a parameter is lazy or on the meta device; give it its memory first")
        #: The stepper that was last checked, and the pass in which the groups were last read.
        self._checked = optimizer._core._stepper
        self._pass: int | None = None
        self._passes = _Passes()
        tensors: list[torch.Tensor] = [record.parameter for record in self._checked.records]
        parameters = [tensor for tensor in tensors if tensor.requires_grad]
        if any(map(_is_hooked, parameters)):
            raise ValueError("a parameter is stepped in backward already; remove() that first")
        self._handles = [each.register_post_accumulate_grad_hook(self._step) for each in parameters]

    def _begin_pass(self) -> None:
        optimizer = self._optimizer
        optimizer._follow_groups()
        stepper = optimizer._core._stepper
        has_changed = stepper is not self._checked or None in stepper.described_with
        if has_changed or optimizer._optimizer_step_pre_hooks:
            _check(optimizer)
            self._checked = stepper
        optimizer._opt_called = True  # or torch's schedulers warn that no step was taken

    def _step(self, parameter: torch.Tensor) -> None:
        number = torch._C._current_graph_task_id()
        if number != self._pass:
            self._begin_pass()
            self._pass = number
        index = self._optimizer._core._stepper.index_of(parameter)
        if index is None or parameter.grad is None:
            return
        self._passes.add({id(parameter)})
        try:
            self._optimizer._step_alone(index)
        finally:  # or a warning that is an error would leave a used gradient for the next pass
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
        If ``optimizer`` is not one of Oarlock's.
    ValueError
        If the step needs all gradients at once, as LBFGS and a clip by the global norm do; if the
        gradients have yet to be averaged over several ranks; or if it would go around an
        overridden ``step`` or a step's pre-hook.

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
    return Hooks(optimizer._unwrapped())
