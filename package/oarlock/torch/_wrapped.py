"""What `interop.TorchOptimizer` adds to the front: its core is the user's, who may still use it."""

import collections
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from oarlock._adapters.torch import plain
from oarlock._engine.record import Arguments, Record
from oarlock._runtime import signals
from oarlock.optimizer import Lamb, Optimizer
from oarlock.optimizer._machinery import imports
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.imports import TORCH_OPTIONS, TORCH_SLOTS
from oarlock.optimizer.lr import LRScheduler
from oarlock.regularizer import L2Decay
from oarlock.torch._front import Closure, Front, StateDict, beside
from oarlock.torch._groups import ParamGroup, Renames
from oarlock.torch._state import Entries, Entry, tensor_over

_FLAGS = {"nesterov": ("use_nesterov",), "amsgrad": ("amsgrad",)}


def _renames_for(core: Optimizer) -> Renames:
    options = TORCH_OPTIONS | _FLAGS
    if isinstance(core, Lamb):
        options["weight_decay"] = ("lamb_weight_decay",)
    return {key: names for key, names in options.items() if set(names) <= core._checks.keys()}


def _as_tensors(value: object) -> object:
    """Replace the arrays in a snapshot, which ``torch.load`` would refuse."""
    if isinstance(value, dict):
        return {key: _as_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_tensors(item) for item in value]
    return tensor_over(value) if isinstance(value, np.ndarray) else value


def _plain_entry(entry: Entry) -> Entry:
    return {
        key: plain(value) if isinstance(value, torch.Tensor) else value
        for key, value in entry.items()
    }


class Wrapped(Front):
    """Changes go both ways: from the groups and the state to the core, and back."""

    def __init__(self, core: Optimizer) -> None:
        self.wrapped = core
        self._attach(core)
        defaults = self._keys_for(core._defaults | {"rate_factors": (1.0,)})
        # torch's constructor would add a group, and we show the core's own.
        empty: StateDict = {
            "state": collections.defaultdict(dict),
            "param_groups": [],
            "defaults": {},
        }
        torch.optim.Optimizer.__setstate__(self, empty)
        self.defaults = defaults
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
        self._unwrapped()._bring_up_to_date()
        return {**torch.optim.Optimizer.__getstate__(self), "wrapped": self.wrapped}

    def _attach_copy(self) -> None:
        self._attach(self.wrapped)
        stepper = self._core._stepper
        stepper.refresh(self._core._describe)
        self._known = [record.parameter for record in stepper.records]
        for group in self.param_groups:
            indices = {at for at in map(stepper.index_of, group["params"]) if at is not None}
            self._groups.seen.append(self._groups.note(group, sorted(indices)))

    @property
    def state(self) -> Entries:
        optimizer = self._unwrapped()
        optimizer._pull()
        entries: Entries = vars(optimizer)["state"]
        return entries

    @state.setter
    def state(self, entries: Entries) -> None:
        optimizer = self._unwrapped()
        optimizer._pull()
        optimizer.__dict__["state"] = entries

    def _has_own_step(self) -> bool:
        return self._takes_closure or super()._has_own_step()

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
        if self._core._stepper.touched:
            self._show_touched()

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _show_touched(self) -> None:
        stepper = self._core._stepper
        with stepper.lock, signals.deferred():
            touched = sorted(stepper.touched)
            for index in touched:
                if index < len(self._known):
                    self._show_parameter(index)
            self._show_groups(range(len(self._known), len(stepper.records)))
            stepper.refresh(self._core._describe, touched)
            self._publish()

    def _show_parameter(self, index: int) -> None:
        """Put a record's parameter in the place of any that it has replaced."""
        old = self._known[index]
        new = self._core._stepper.records[index].parameter
        if old is new:
            return
        self._known[index] = new
        entries = vars(self)["state"]
        if old in entries:
            entries[new] = entries.pop(old)
        lists = [group["params"] for group in self.param_groups]
        lists += [seen.params for seen in self._groups.seen]
        for params in lists:
            params[:] = [new if each is old else each for each in params]

    def _show_groups(self, indices: Iterable[int]) -> None:
        records = self._core._stepper.records
        by_group: dict[int, list[int]] = {}
        for index in indices:
            by_group.setdefault(id(records[index].group), []).append(index)
            self._known.append(records[index].parameter)
        for each in by_group.values():
            arguments = records[each[0]].group
            group = {"params": [records[at].parameter for at in each], **self._keys_for(arguments)}
            if all(records[at].name for at in each):
                group["param_names"] = [records[at].name for at in each]
            if "name" in arguments:
                group["name"] = arguments["name"]
            self.param_groups.append(group)
            self._groups.seen.append(self._groups.note(group, each))

    def _rebuild(self) -> None:
        self._groups.rebuild(self.param_groups, list(map(self._base_of, self.param_groups)))
        self._known = [record.parameter for record in self._core._stepper.records]

    def _base_of(self, group: ParamGroup) -> Arguments:
        """Return the arguments that a group's parameters have had, which its keys may not show."""
        stepper = self._core._stepper
        for parameter in group["params"]:
            if (index := stepper.index_of(parameter)) is not None:
                return stepper.records[index].group | {"_maximize": False}
        multiplier = float(group["lr"]) / self._rate if self._rate else 1.0
        return self._core._defaults | {"rate_factors": (multiplier,)}

    def _follow_groups(self) -> None:
        self._pull()
        rate = self._core.get_lr()
        super()._follow_groups()
        if rate != self._rate and self._core.get_lr() == rate:  # the core's own rate has changed
            self._show_rate(rate)
        self._rate = self._core.get_lr()

    def _show_rate(self, rate: float) -> None:
        self.defaults["lr"] = rate
        seen = self._groups.seen
        for number, group in enumerate(self.param_groups):
            (multiplier,) = self._base_of(group)["rate_factors"]
            group["lr"] = rate * multiplier
            seen[number] = self._groups.note(group, seen[number].indices)

    def _bring_up_to_date(self) -> None:
        with self._core._stepper.lock:
            self._follow()
            super()._bring_up_to_date()

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def add_param_group(self, param_group: ParamGroup) -> None:
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("param_group must be a dict with the key 'params'")
        with signals.deferred():
            self._unwrapped()._add_group(param_group)

    def _add_group(self, given: ParamGroup) -> None:
        self._follow()
        own, shown = self._sorted_keys(given)
        self._check_group({"lr": 0, **shown})
        if "lr" in shown and isinstance(self._core._rate, LRScheduler):
            raise ValueError("a scheduler gives the rate; pass learning_rate, a multiplier of it")
        if isinstance(own["params"], list) and not own["params"]:
            self._add_empty_group(own)
        else:
            self._core.add_param_group(own)
            self._pull()
        group = self.param_groups[-1] | shown
        if isinstance(given, dict):  # as under torch, the caller's dict becomes the group
            given.clear()
            given.update(group)
            group = given
        self.param_groups[-1] = group

    def _add_empty_group(self, own: Arguments) -> None:
        """Add a group that only holds a place, which the core would refuse."""
        multiplier = non_negative("learning_rate", own.get("learning_rate", 1.0))
        renamed = set[str]().union(*self._renames.values())
        keys = self._keys_for(self._core._defaults | own | {"rate_factors": (multiplier,)})
        group = {key: own[key] for key in own if key not in {*renamed, "learning_rate"}} | keys
        self._check_group(group)
        self._groups.seen.append(self._groups.note(group, []))
        self.param_groups.append(group)

    def _sorted_keys(self, given: ParamGroup) -> tuple[Arguments, ParamGroup]:
        """Return a new group's options under the core's names, and those that torch's show."""
        own_names = {"params", "learning_rate", "name", *self._core._checks} - self._renames.keys()
        own = {key: value for key, value in given.items() if key in own_names}
        if not isinstance(own["params"], torch.Tensor | Mapping | set):
            own["params"] = list(own["params"])
        untouched = self._keys_for(self._core._defaults | {"rate_factors": (1.0,)})
        shown = {}
        for key, value in self.defaults.items():
            names = ("learning_rate",) if key == "lr" else self._renames.get(key, ())
            if own.keys().isdisjoint(names) and value != untouched.get(key):
                shown[key] = value
        shown |= {key: value for key, value in given.items() if key not in own_names}
        for key in self._renames.keys() & shown.keys():
            names = self._renames[key]
            own |= zip(names, shown[key] if len(names) > 1 else [shown[key]], strict=True)
        return own, shown

    def step(self, closure: Closure | None = None) -> Any:
        if not self._takes_closure:
            return Front.step(self, closure)
        return self._step_with(closure)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _step_with(self, closure: Closure | None) -> object:
        self._follow_groups()
        step: Callable[..., object] = self._core.step
        return step(closure and torch.enable_grad()(closure))

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        optimizer = self._unwrapped()
        stepper = self._core._stepper
        with stepper.lock:
            optimizer._follow_groups()
            if self._core._stepper is not stepper:  # its new records have no state yet
                optimizer._follow()
        self._core.clear_grad(not set_to_none)

    def _packed(self) -> StateDict:
        state_dict = super()._packed()
        own = self._core.state_dict(copy=self._takes_closure)
        numbers = self._numbers()
        number_of = {each.key: numbers[each.parameter] for each in self._core._stepper.records}
        states = own.pop("state")
        if self._takes_closure:  # its state is not in slots
            state_dict["state"] = {
                number_of[key]: _as_tensors(state) for key, state in states.items()
            }
        own.pop("learning_rate", None)
        shown = {"learning_rate multiplier"}.union(*self._renames.values())
        for settings in own["settings"]:
            settings["params"] = [number_of[key] for key in settings["params"]]
            for name in shown & settings.keys():
                del settings[name]
        return state_dict | {key: _as_tensors(value) for key, value in own.items()}

    def _loaded_groups(self, state_dict: StateDict) -> list[ParamGroup]:
        groups = super()._loaded_groups(state_dict)
        triples = zip(groups, self.param_groups, state_dict["param_groups"], strict=True)
        for group, own, saved in triples:
            kept = {"param_names", *(_FLAGS.keys() - saved.keys())}
            if isinstance(self._core._rate, LRScheduler):
                kept.add("lr")
            if "kind" not in state_dict and isinstance(self._core, Lamb):
                kept.add("weight_decay")  # in a state that records no kind, it is not Lamb's decay
            group.update((key, own[key]) for key in kept & own.keys())
            self._check_group(group)
        return groups

    def _load(self, state_dict: StateDict) -> None:
        self._core._stepper.check_not_averaging("load_state_dict")
        self._follow()
        if "param_groups" in state_dict:
            self._load_with_groups(state_dict)
        else:
            self._core.set_state_dict(state_dict)
        self._follow()

    def _load_with_groups(self, saved: StateDict) -> None:
        groups = self._loaded_groups(saved)
        # The groups take care of `maximize`, which the core's own loader refuses.
        saved_groups = [group | {"maximize": False} for group in saved["param_groups"]]
        saved = saved | {"param_groups": saved_groups}
        pairs = imports.torch_pairs(saved, self._core._stepper.records)
        cores, programs = self._split(saved, {number: record for record, number, _ in pairs})
        saved["state"] = cores
        rest = {key: value for key, value in saved.items() if key != "param_groups"}
        origin = imports.torch_origin(saved, pairs, type(self._core))
        self._core.set_state_dict(rest | origin | {"state": imports.torch_state(saved, pairs)})
        self._follow_groups()
        if isinstance(self._core._rate, LRScheduler):
            for group, own in zip(groups, self.param_groups, strict=True):
                group["lr"] = own["lr"]
        self.__setstate__({"state": self._joined(programs), "param_groups": groups})

    def _split(self, saved: StateDict, records: dict[object, Record]) -> tuple[Entries, Entries]:
        """Return the saved state that is the core's, by number, and what is the program's own."""
        # In a state that we did not save, an unknown key is the sign of another optimizer.
        is_ours = "kind" in saved and not self._takes_closure
        cores: Entries = {}
        programs: Entries = {}
        for number, entry in saved["state"].items():
            record = records.get(number)
            if record is None:
                programs[number] = entry
                continue
            keys = self._mirror.keys_of(record) | TORCH_SLOTS.keys() if is_ours else entry.keys()
            cores[number] = _plain_entry({key: entry[key] for key in entry if key in keys})
            if others := [key for key in entry if key not in keys]:
                parameter = record.parameter
                programs[parameter] = {key: beside(parameter, entry[key]) for key in others}
        return cores, programs

    def _joined(self, programs: Entries) -> Entries:
        """Return the core's present entries, with these values of the program's own."""
        entries: Entries = collections.defaultdict(dict, programs)
        for record in self._core._stepper.records:
            if values := self._mirror.values_in(record, self.state.get(record.parameter)):
                entries[record.parameter] = values | entries[record.parameter]
        return entries
