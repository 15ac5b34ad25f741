"""The ``torch.optim.Optimizer`` that every class here is, around any Oarlock optimizer."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, TypeAlias

import torch

from oarlock._runtime import signals
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery import docstrings
from oarlock.torch._groups import Groups, ParamGroup, Renames, Translation
from oarlock.torch._state import Entries, Mirror

#: What torch's optimizers take as ``params``: tensors, named tensors or groups.
Params: TypeAlias = Iterable[torch.Tensor | tuple[str, torch.Tensor] | ParamGroup]
#: A number, or a tensor that holds one.
Scalar: TypeAlias = "float | torch.Tensor"
Closure = Callable[[], Any]
StateDict = dict[str, Any]

#: The arguments of a constructor that are Oarlock's own, and are not shown in ``param_groups``.
_OWN = ("grad_clip", "lazy_mode", "multi_precision", "use_lowprecision_moment", "offload")
#: The largest count that torch's float32 "step" holds exactly.
_FLOAT32_STEPS = 2**24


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

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("oarlock.torch.") and hasattr(cls, "_core_type"):
            docstrings.complete(cls, cls._core_type)

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take a subclass's ``locals()``: ``params``, torch's defaults and Oarlock's options."""
        unlisted = ("self", "__class__", "params", *_OWN)
        defaults = {name: value for name, value in arguments.items() if name not in unlisted}
        self._own = {name: arguments[name] for name in _OWN if name in arguments}
        self._attach(self._new_core(defaults))
        super().__init__(arguments["params"], defaults)

    def _new_core(self, defaults: ParamGroup) -> Optimizer:
        settings = Translation(self._core_type._argument_checks(), self._renames).arguments(
            defaults
        )
        settings.pop("_maximize", None)
        return self._core_type(1.0, **settings, **self._own)

    def _attach(self, core: Optimizer) -> None:
        self._core = core
        self._groups = Groups(core, self._renames)
        self._mirror = Mirror(core, self._state_keys, counts=self._counts_steps)

    def __getstate__(self) -> dict[str, Any]:
        self._core._stepper.synchronize()
        return {**super().__getstate__(), "_own": self._own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_core" not in vars(self):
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
        parameters = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
        return any(parameter.dtype == torch.float16 for parameter in parameters)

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
        self._groups.rebuild(self.param_groups)
        if self._core._stepper.records:
            self._core._stepper.adapter.ignore_freezing()  # torch steps whatever has a gradient

    def _follow_groups(self) -> None:
        if self._groups.has_same_parameters(self.param_groups):
            self._groups.follow_options(self.param_groups)
            return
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
        self._follow()
        scale, stepper = getattr(self, "grad_scale", None), self._core._stepper
        try:
            if getattr(self, "found_inf", False):
                stepper.count_skip()
            elif scale is not None:
                self._core._update(unscale=1 / float(scale))
            elif stepper.records:
                self._core.step()
        finally:  # a warning may be an error
            self._publish()

    def _step_alone(self, parameter: torch.Tensor) -> None:
        """Update one parameter from its gradient, once `_follow_groups` has run."""
        index = self._core._stepper.index_of(parameter)
        if index is not None:
            self._mirror.take(self.state, [index])
            try:
                self._core._update([(parameter, parameter.grad)])
            finally:
                self._publish()

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def state_dict(self) -> StateDict:
        self._core._stepper.synchronize()
        hook = self.register_state_dict_post_hook(type(self)._completed, prepend=True)
        try:
            return super().state_dict()  # type: ignore[no-any-return]
        finally:
            hook.remove()

    def _completed(self, state_dict: StateDict) -> StateDict:
        """Give a state dict its last touches, before the program's own hooks see it."""
        step_type = torch.promote_types(torch.get_default_dtype(), torch.float32)
        for key, entry in state_dict["state"].items():
            step = entry.get("step") if isinstance(entry, dict) else None
            if isinstance(step, torch.Tensor) and step.item() <= _FLOAT32_STEPS:
                state_dict["state"][key] = entry | {"step": step.to(step_type, copy=True)}
        return state_dict

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def load_state_dict(self, state_dict: StateDict) -> None:
        # torch's own would round the float32 state of 16-bit parameters to their type.
        state_dict = copy.copy(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        with signals.deferred():
            self._load(state_dict)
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
        groups = []
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            kept = {key: own[key] for key in (*self.defaults, "param_names") if key in own}
            groups.append(kept | copy.deepcopy(saved) | {"params": own["params"]})
        return groups

    def _load(self, state_dict: StateDict) -> None:
        """Take a state dict's groups and tensors, or refuse them all."""
        groups = self._loaded_groups(state_dict)
        keys, parameters = (
            itertools.chain.from_iterable(group["params"] for group in each)
            for each in (state_dict["param_groups"], groups)
        )
        owners = dict(zip(keys, parameters, strict=True))
        state: Entries = collections.defaultdict(dict)
        for key, entry in state_dict["state"].items():
            state[owners.get(key, key)] = dict(entry) if key in owners else entry
        before = {"state": self.state, "param_groups": self.param_groups}
        self.__setstate__({"state": state, "param_groups": groups})
        try:
            self._follow_groups()
            self._check_complete()
            self._follow()
        except BaseException:
            self.__setstate__(before)
            raise

    def _check_complete(self) -> None:
        """Refuse the state of another kind of optimizer."""
        self._core._stepper.refresh(self._core._describe)
        for record in self._core._stepper.records:
            entry = self.state.get(record.parameter)
            needed = [self._state_keys.get(s.name, s.name) for s in record.slots if not s.fallback]
            if entry and (missing := [key for key in needed if key not in entry]):
                raise ValueError(
                    f"the saved state of parameter {record.key} has {list(entry)} and lacks "
                    f"{missing}, so it is not that of {type(self).__name__} with these options"
                )
