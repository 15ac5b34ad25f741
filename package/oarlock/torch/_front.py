"""The ``torch.optim.Optimizer`` that every class here is, around any Oarlock optimizer."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeAlias

import torch

from oarlock._engine.storage import has_slot
from oarlock._runtime import signals
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery import docstrings
from oarlock.torch._groups import Groups, ParamGroup, Renames, Translation, members
from oarlock.torch._state import Entries, Entry, Mirror

#: What torch's optimizers take as ``params``: tensors, named tensors or groups.
Params: TypeAlias = Iterable[torch.Tensor | tuple[str, torch.Tensor] | ParamGroup]
#: A number, or a tensor that holds one.
Scalar: TypeAlias = "float | torch.Tensor"
Closure = Callable[[], Any]
StateDict = dict[str, Any]

#: The arguments of a constructor that are Oarlock's own, and are not shown in ``param_groups``.
_OWN = (
    "grad_clip",
    "lazy_mode",
    "multi_precision",
    "master_bits",
    "moment_bits",
    "ema_decay",
    "offload",
)
#: The largest count that torch's float32 "step" holds exactly.
_FLOAT32_STEPS = 2**24
#: The flags that torch takes to be off in a checkpoint from before it had them.
_LATER_FLAGS = ("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov")


def _with_torchs_step(entry: Entry) -> Entry:
    """Return an entry with "step" in torch's type, if that holds it."""
    step = entry.get("step") if isinstance(entry, dict) else None
    if isinstance(step, torch.Tensor) and step.item() <= _FLOAT32_STEPS:
        step_type = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return entry | {"step": step.to(step_type, copy=True)}
    return entry


def beside(parameter: torch.Tensor, value: object) -> object:
    """Move a program's own value in ``state`` as torch's load does, but never into 16 bits."""
    if isinstance(value, dict):
        return {key: beside(parameter, item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(beside(parameter, item) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    is_cast = value.is_floating_point() and parameter.dtype in (torch.float32, torch.float64)
    return value.to(parameter.device, parameter.dtype if is_cast else value.dtype)


class Front(torch.optim.Optimizer):  # type: ignore[misc]
    r"""The base of the optimizers that PyTorch programs use.

    Parameters
    ----------
    params : iterable
        The parameters to optimize: tensors, ``(name, tensor)`` pairs or parameter groups, as
        PyTorch's optimizers take them.
    lr : float or Tensor
        The learning rate :math:`\eta`, at least 0.
    maximize : bool, default False
        True climbs the gradient; False descends it.
    foreach : bool, optional
        Has no effect: all parameters are always updated in one pass.
    fused : bool, optional
        Has no effect: all parameters are always updated in one pass.
    capturable : bool, default False
        Must be False, since a step cannot be captured in a CUDA graph.
    differentiable : bool, default False
        Must be False, since autograd cannot trace a step.
    """

    param_groups: list[ParamGroup]
    defaults: ParamGroup
    state: Entries

    #: The Oarlock optimizer whose declarations take the steps.
    _core_type: ClassVar[type[Optimizer]]
    #: The keys of a group that stand for arguments of other names.
    _renames: Renames = MappingProxyType({})
    #: The key in ``state`` of each slot that has another name.
    _state_keys: Mapping[str, str] = MappingProxyType({})
    #: Whether ``state`` has a "step", which that of torch's SGD lacks.
    _counts_steps = True
    #: Whether a step is the sum of one for each parameter, as far as this class goes.
    _steps_apart = True
    #: The keys of a group that hold state, each with its value before the first step.
    _group_state: Mapping[str, object] = MappingProxyType({})
    #: What a program has assigned to `_step_supports_amp_scaling`.
    _chosen_scaling: bool | None = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("oarlock.torch.") and hasattr(cls, "_core_type"):
            docstrings.complete(cls, cls._core_type)

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take a subclass's ``locals()``: ``params``, torch's defaults and Oarlock's options."""
        unlisted = ("self", "__class__", "params", *_OWN)
        defaults = {name: value for name, value in arguments.items() if name not in unlisted}
        defaults |= self._group_state
        self._own = {name: arguments[name] for name in _OWN if name in arguments}
        self._attach(self._new_core(defaults))
        super().__init__(arguments["params"], defaults)

    def _new_core(self, defaults: ParamGroup) -> Optimizer:
        translation = Translation(self._core_type._argument_checks(), self._renames)
        settings = translation.arguments(defaults)
        settings.pop("_maximize", None)
        return self._core_type(1.0, **settings, **self._own)

    def _attach(self, core: Optimizer) -> None:
        self._core = core
        self._groups = Groups(core, self._renames)
        self._mirror = Mirror(core, self._state_keys, counts=self._counts_steps)

    def _unwrapped(self) -> Self:
        """Return the optimizer itself, where ``self`` may be Lightning's or Fabric's stand-in.

        Those inherit our methods and read our attributes, but keep whatever is assigned.
        """
        return self if "_core" in vars(self) else self.optimizer._unwrapped()

    def __getstate__(self) -> dict[str, Any]:
        self._unwrapped()._bring_up_to_date()
        return {**super().__getstate__(), "_own": self._own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "_core" not in vars(self)
        super().__setstate__(state)
        if is_copy:
            self._attach_copy()

    def _attach_copy(self) -> None:
        self._attach(self._new_core(self.defaults))

    @property
    def skipped_steps(self) -> int:
        """The number of steps that a clip by norm skipped for a NaN or Inf gradient."""
        return self._core.skipped_steps

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling to the step, which float16 gradients need.

        Trainers refuse to clip for an optimizer that says so, so it does only where it must.
        """
        optimizer = self._unwrapped()
        if optimizer._chosen_scaling is not None:
            return optimizer._chosen_scaling
        has_float16 = any(each.dtype == torch.float16 for each in members(self.param_groups))
        return has_float16 and not optimizer._has_own_step()

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._chosen_scaling = value

    def _has_own_step(self) -> bool:
        """Say whether a user's code is part of the step, and so expects to see true gradients."""
        return self._core._has_own_step() or not type(self).step.__module__.startswith("oarlock.")

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except BaseException:
            self.param_groups.pop()
            raise

    def _check_group(self, group: ParamGroup) -> None:
        """Refuse a group that cannot be obeyed. Its tensors may have no memory yet."""
        self._groups.check(group)

    def _rebuild(self) -> None:
        """Give the core new records for the parameters that are in the groups now."""
        for group in self.param_groups:
            self._check_group(group)
        self._groups.rebuild(self.param_groups, [self._core._defaults] * len(self.param_groups))
        if self._core._stepper.records:
            self._core._stepper.adapter.ignore_freezing()  # torch steps whatever has a gradient

    def _follow_groups(self) -> None:
        if self._groups.has_same_parameters(self.param_groups):
            self._groups.follow_options(self.param_groups)
            return
        self._core._stepper.check_not_averaging("a change of the parameters in param_groups")
        with signals.deferred():
            self._rebuild()
            self._mirror.forget()
            self._core._stepper.touched.clear()

    def _follow(self) -> None:
        """Have the core follow whatever has been done to ``param_groups`` and ``state``."""
        self._follow_groups()
        if not self._mirror.is_current(self.state):
            self._mirror.take(self.state, range(len(self._core._stepper.records)))
            self._mirror.snapshot(self.state)

    def _publish(self) -> None:
        """Show in ``state`` whatever the core has made or moved."""
        touched = self._core._stepper.touched
        if touched:
            with signals.deferred():
                self._mirror.publish(vars(self)["state"], sorted(touched))
                touched.clear()

    def _bring_up_to_date(self) -> None:
        """Make ``state`` fit to be saved, even by the handler of a signal that came in a step."""
        stepper = self._core._stepper
        with stepper.lock:
            stepper.check_not_averaging("saving, loading or copying the optimizer")
            stepper.synchronize()
            self._publish()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the averaged weights in the parameters for a ``with`` block, to evaluate or export.

        It is :meth:`oarlock.optimizer.Optimizer.averaged`, and needs ``ema_decay`` unless the rule
        has an average of its own.
        """
        with self._core._stepper.lock:
            self._unwrapped()._follow()
        return self._core.averaged()

    def step(self, closure: Closure | None = None) -> Any:
        """Update each parameter that has a gradient.

        Parameters
        ----------
        closure : callable, optional
            A function of no arguments that computes the gradients and returns the loss. By default
            the gradients that the parameters hold are used.

        Returns
        -------
        Tensor or None
            The loss, if there is a closure.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_step()
        return loss

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _take_step(self) -> None:
        with self._core._stepper.lock:
            self._core._stepper.check_not_averaging("a step")
            self._follow()
            try:
                self._step_core()
            finally:  # a warning may be an error
                self._publish()

    def _step_core(self) -> None:
        """Have the core, which follows the groups and the state, take a step or skip it."""
        stepper = self._core._stepper
        scale = getattr(self, "grad_scale", None)
        if getattr(self, "found_inf", False):
            stepper.count_skip()
        elif scale is not None:
            self._core._update(unscale=1 / float(scale))
        elif stepper.records:
            self._core.step()

    def _step_alone(self, index: int) -> None:
        """Update the parameter of one record from its gradient, once `_follow_groups` has run."""
        stepper = self._core._stepper
        parameter: torch.Tensor = stepper.records[index].parameter
        with stepper.lock:
            self._mirror.take(self.state, [index])
            try:
                self._core._update([(parameter, parameter.grad)])
            finally:
                self._publish()

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def state_dict(self) -> StateDict:
        optimizer = self._unwrapped()
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        with self._core._stepper.lock:
            optimizer._bring_up_to_date()
            state_dict = optimizer._packed()
        for hook in self._optimizer_state_dict_post_hooks.values():
            if (result := hook(self, state_dict)) is not None:
                state_dict = result
        return state_dict

    def _numbers(self) -> dict[torch.Tensor, int]:
        """Return the number that stands for each parameter in a state dict."""
        numbers: dict[torch.Tensor, int] = {}
        for number, parameter in enumerate(members(self.param_groups)):
            numbers.setdefault(parameter, number)
        return numbers

    def _packed(self) -> StateDict:
        """Return the state dict, as the program's hooks are to see it."""
        numbers = self._numbers()
        state = {}
        for key, entry in self.state.items():
            if not isinstance(key, torch.Tensor):
                state[key] = entry
            elif key in numbers:
                state[numbers[key]] = _with_torchs_step(entry)
            else:
                raise KeyError("state has an entry for a tensor that is in no group; remove it")
        groups = []
        for group in self.param_groups:
            options = {key: value for key, value in group.items() if key != "params"}
            groups.append(options | {"params": [numbers[each] for each in group["params"]]})
        return {"state": state, "param_groups": groups}

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def load_state_dict(self, state_dict: StateDict) -> None:
        # torch's own would round the float32 state of 16-bit parameters to their type.
        state_dict = copy.copy(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (result := hook(self, state_dict)) is not None:
                state_dict = result
        with self._core._stepper.lock, signals.deferred():
            self._unwrapped()._load(state_dict)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _loaded_groups(self, state_dict: StateDict) -> list[ParamGroup]:
        """Return the saved groups with our parameters, and our options for any that they lack."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if saved_sizes != sizes:
            raise ValueError(
                f"the saved parameter groups have the sizes {saved_sizes}, but this optimizer's "
                f"have {sizes}; build it with the same groups"
            )
        keys = (*self.defaults, *self._groups.translation.keys, "param_names")
        groups = []
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            kept = {key: own[key] for key in keys if key in own}
            kept |= {key: False for key in _LATER_FLAGS if key in own}
            groups.append(kept | copy.deepcopy(saved) | {"params": own["params"]})
        return groups

    def _owners(self, state_dict: StateDict) -> dict[object, torch.Tensor]:
        """Return the parameter for each number in a state dict."""
        numbers = members(state_dict["param_groups"])
        return dict(zip(numbers, members(self.param_groups), strict=True))

    def _load(self, state_dict: StateDict) -> None:
        """Take a state dict's groups and tensors, or refuse them all."""
        self._bring_up_to_date()
        groups = self._loaded_groups(state_dict)
        owners = self._owners(state_dict)
        state: Entries = collections.defaultdict(dict)
        for key, entry in state_dict["state"].items():
            state[owners.get(key, key)] = dict(entry) if key in owners else entry
        before = {"state": self.state, "param_groups": self.param_groups}
        try:
            self.__setstate__({"state": state, "param_groups": groups})
            self._follow_groups()
            self._core._stepper.refresh(self._core._describe)
            self._check_complete(state_dict["param_groups"])
            self._move_programs_values()
            self._follow()
        except BaseException:
            self.__dict__.update(before)
            self._groups.distrust()  # the core may have followed the refused groups
            raise

    def _check_complete(self, saved_groups: list[ParamGroup]) -> None:
        """Refuse the state of another kind of optimizer."""
        options = self.defaults.keys() & self._groups.translation.names.keys()
        is_our_kind = all(options <= group.keys() for group in saved_groups)
        for record in self._core._stepper.records:
            entry = self.state.get(record.parameter)
            if not entry or (is_our_kind and self._mirror.keys_of(record).isdisjoint(entry)):
                continue
            slots = [s for s in record.slots if not s.fallback and s.per != "optimizer"]
            needed = [self._state_keys.get(slot.name, slot.name) for slot in slots]
            if missing := [key for key in needed if not has_slot(key, None, entry)]:
                raise ValueError(
                    f"the saved state of parameter {record.key} has {list(entry)} and lacks "
                    f"{missing}, so it is not that of {type(self).__name__} with these options"
                )

    def _move_programs_values(self) -> None:
        for record in self._core._stepper.records:
            entry = self.state.get(record.parameter, {})
            for key in entry.keys() - self._mirror.keys_of(record):
                entry[key] = beside(record.parameter, entry[key])
