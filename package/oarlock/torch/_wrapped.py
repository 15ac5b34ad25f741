"""What `interop.TorchOptimizer` adds to the front: its core is the user's, who may still use it."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from oarlock._adapters.torch import plain
from oarlock._engine.record import Arguments
from oarlock.optimizer import Lamb, Optimizer
from oarlock.optimizer._machinery import imports
from oarlock.optimizer._machinery.imports import TORCH_OPTIONS, TORCH_SLOTS
from oarlock.optimizer.lr import LRScheduler
from oarlock.regularizer import L2Decay
from oarlock.torch._front import Closure, Front, StateDict
from oarlock.torch._groups import ParamGroup, Renames
from oarlock.torch._state import Entries, tensor_over

_FLAGS = {"nesterov": ("use_nesterov",), "amsgrad": ("amsgrad",)}


def _renames_for(core: Optimizer) -> Renames:
    options = TORCH_OPTIONS | _FLAGS
    if isinstance(core, Lamb):
        options["weight_decay"] = ("lamb_weight_decay",)
    return {key: names for key, names in options.items() if set(names) <= core._checks.keys()}


def _as_tensors(value: Any) -> Any:
    """Replace the arrays in a snapshot, which ``torch.load`` would refuse."""
    if isinstance(value, dict):
        return {key: _as_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_tensors(item) for item in value]
    return tensor_over(value) if isinstance(value, np.ndarray) else value


class Wrapped(Front):
    """Changes go both ways: from the groups and the state to the core, and back."""

    def __init__(self, core: Optimizer) -> None:
        self.wrapped = core
        self._attach(core)
        defaults = self._keys_for(core._defaults | {"rate_factors": (1.0,)})
        # Its constructor wants a group, and we show the core's own.
        torch.optim.Optimizer.__init__(self, [{"params": []}], defaults)
        self.param_groups.clear()
        self._groups.seen = []
        core._stepper.touched.update(range(len(core._stepper.records)))
        self._pull()

    def _attach(self, core: Optimizer) -> None:
        self._renames = _renames_for(core)
        own = {slot.name for slot in core.slots}
        self._state_keys = {name: key for key, name in TORCH_SLOTS.items() if key not in own}
        self._takes_closure = "closure" in inspect.signature(core.step).parameters
        #: The core's rate, when the groups last agreed with it.
        self._rate = core.get_lr()
        #: The parameter of each of the core's records, as the groups have it.
        self._known: list[object] = []
        super()._attach(core)

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return {**torch.optim.Optimizer.__getstate__(self), "wrapped": self.wrapped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)
        if "_core" not in vars(self):
            self._attach(self.wrapped)
            stepper, groups = self._core._stepper, self._groups
            stepper.refresh(self._core._describe)
            self._known = [record.parameter for record in stepper.records]
            groups.seen = []
            for group in self.param_groups:
                indices = {stepper.index_of(each) for each in group["params"]} - {None}
                groups.seen.append(groups.note(group, sorted(indices)))  # type: ignore[arg-type]

    @property
    def state(self) -> Entries:
        self._pull()
        return vars(self)["state"]  # type: ignore[no-any-return]

    @state.setter
    def state(self, entries: Entries) -> None:
        self.__dict__["state"] = entries

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return super()._step_supports_amp_scaling and not self._core._has_own_step()

    def _keys_for(self, arguments: Arguments) -> ParamGroup:
        """Return torch's keys for the arguments of a group."""
        (multiplier,) = arguments["rate_factors"]
        keys: ParamGroup = {"lr": self._core.get_lr() * multiplier}
        for key, names in self._renames.items():
            values = tuple(arguments[name] for name in names)
            keys[key] = values if len(values) > 1 else values[0]
        decay = keys.pop("weight_decay")
        if type(arguments["weight_decay"]) is float:  # a group's, which Lamb takes for its own
            decay = arguments["weight_decay"]
        if isinstance(decay, L2Decay):
            keys["weight_decay"] = decay._coeff
        elif decay is None or type(decay) is float:
            keys["weight_decay"] = decay or 0.0
        return keys | ({"dampening": 0} if "nesterov" in keys and "momentum" in keys else {})

    def _pull(self) -> None:
        """Show the parameters and the state that the core has been given since the last time."""
        stepper = self._core._stepper
        if not stepper.touched or self._groups.seen is None:
            return
        entries = vars(self)["state"]
        for index in sorted(at for at in stepper.touched if at < len(self._known)):
            old, new = self._known[index], stepper.records[index].parameter
            if old is not new:
                self._known[index] = new
                entries.pop(old, None)
                for group, seen in zip(self.param_groups, self._groups.seen, strict=False):
                    for params in group["params"], seen.params:
                        params[:] = [new if each is old else each for each in params]
        self._show_groups(range(len(self._known), len(stepper.records)))
        stepper.refresh(self._core._describe, sorted(stepper.touched))
        self._publish()

    def _show_groups(self, indices: Iterable[int]) -> None:
        records, members = self._core._stepper.records, dict[int, list[int]]()
        for index in indices:
            members.setdefault(id(records[index].group), []).append(index)
            self._known.append(records[index].parameter)
        for each in members.values():
            arguments = records[each[0]].group
            group = {"params": [records[at].parameter for at in each], **self._keys_for(arguments)}
            if all(records[at].name for at in each):
                group["param_names"] = [records[at].name for at in each]
            if "name" in arguments:
                group["name"] = arguments["name"]
            self.param_groups.append(group)
            assert self._groups.seen is not None
            self._groups.seen.append(self._groups.note(group, each))

    def _rebuild(self) -> None:
        multipliers, rate = None, self._rate
        if isinstance(self._core._rate, LRScheduler):
            multipliers = [self._multiplier(group, rate) for group in self.param_groups]
        self._groups.rebuild(self.param_groups, multipliers)
        self._known = [record.parameter for record in self._core._stepper.records]

    def _multiplier(self, group: ParamGroup, rate: float) -> float:
        """Return a group's multiplier of a scheduler's rate: as it was, or else from its ``lr``."""
        stepper = self._core._stepper
        for parameter in group["params"]:
            if (index := stepper.index_of(parameter)) is not None:
                return float(stepper.records[index].group["rate_factors"][0])
        return float(group["lr"]) / rate if rate else 1.0

    def _follow_groups(self) -> None:
        self._pull()
        core, rate = self._core, self._core.get_lr()
        super()._follow_groups()
        if rate != self._rate and core.get_lr() == rate:  # the core's own rate has changed
            assert self._groups.seen is not None
            for number, (group, seen) in enumerate(
                zip(self.param_groups, self._groups.seen, strict=True)
            ):
                group["lr"] = rate * self._multiplier(group, self._rate)
                self._groups.seen[number] = self._groups.note(group, seen.indices)
        self._rate = core.get_lr()

    def add_param_group(self, param_group: ParamGroup) -> None:
        if self._groups.seen is None:  # torch's constructor is calling
            super().add_param_group(param_group)
            return
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("param_group must be a dict with the key 'params'")
        self._follow_groups()
        names = self._groups.translation.names
        shown = {
            k: v
            for k, v in param_group.items()
            if k not in self._core._checks or k in self._renames
        }
        own = {key: value for key, value in param_group.items() if key not in shown}
        own |= {key: shown.pop(key) for key in ("params", "learning_rate", "name") if key in shown}
        self._check_group({"lr": 0, **shown})
        for key in self._renames.keys() & shown.keys():
            values = shown[key] if len(names[key]) > 1 else [shown[key]]
            own |= dict(zip(names[key], values, strict=True))
        self._core.add_param_group(own)
        self._pull()
        self.param_groups[-1].update(shown)

    def step(self, closure: Closure | None = None) -> Any:
        if not self._takes_closure:
            return Front.step(self, closure)
        self._follow_groups()
        return self._core.step(closure and torch.enable_grad()(closure))  # type: ignore[call-arg]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._follow_groups()
        self._core.clear_grad(not set_to_none)

    def state_dict(self) -> StateDict:
        self._follow()
        state_dict: StateDict = super().state_dict()
        return state_dict

    def _completed(self, state_dict: StateDict) -> StateDict:
        own = self._core.state_dict(copy=self._takes_closure)
        states, records = own.pop("state"), self._core._stepper.records
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        tensors = (tensor for group in self.param_groups for tensor in group["params"])
        by_id = {id(tensor): key for key, tensor in zip(keys, tensors, strict=True)}
        key_of = {record.key: by_id[id(record.parameter)] for record in records}
        if self._takes_closure:  # its state is not in slots
            state_dict["state"] = {key_of[key]: _as_tensors(each) for key, each in states.items()}
        own.pop("learning_rate", None)
        shown = {"learning_rate multiplier"}.union(*self._renames.values())
        for settings in own["settings"]:
            settings["params"] = [key_of[key] for key in settings["params"]]
            for name in shown & settings.keys():
                del settings[name]
        return super()._completed(state_dict) | _as_tensors(own)  # type: ignore[no-any-return]

    def _load(self, state_dict: StateDict) -> None:
        self._follow()
        if "param_groups" in state_dict:
            self._load_with_groups(state_dict)
        else:
            self._core.set_state_dict(state_dict)
        self._follow()

    def _load_with_groups(self, saved: StateDict) -> None:
        core, records = self._core, self._core._stepper.records
        groups = self._loaded_groups(saved)
        for group, own in zip(groups, self.param_groups, strict=True):
            if "param_names" in own:
                group["param_names"] = own["param_names"]
            if isinstance(core._rate, LRScheduler):
                group["lr"] = own["lr"]
            if "kind" not in saved and isinstance(core, Lamb):
                # Before states recorded their kind, this was not Lamb's decay.
                group["weight_decay"] = own["weight_decay"]
            self._check_group(group)
        # The groups take care of `maximize`, which the core's own loader refuses.
        saved_groups = [group | {"maximize": False} for group in saved["param_groups"]]
        entries = {
            key: {name: plain(v) if isinstance(v, torch.Tensor) else v for name, v in entry.items()}
            for key, entry in saved["state"].items()
        }
        saved = saved | {"param_groups": saved_groups, "state": entries}
        pairs = imports.torch_pairs(saved, records)
        rest = {key: value for key, value in saved.items() if key != "param_groups"}
        origin = imports.torch_origin(saved, pairs, type(core))
        core.set_state_dict(rest | origin | {"state": imports.torch_state(saved, pairs)})
        self._follow_groups()
        if isinstance(core._rate, LRScheduler):
            groups = [
                new | {"lr": own["lr"]} for new, own in zip(groups, self.param_groups, strict=True)
            ]
        self.param_groups = groups
