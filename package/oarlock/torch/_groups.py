"""From torch's ``param_groups``, which are the truth, to the records of an Oarlock optimizer."""

import dataclasses
import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from oarlock import _checks
from oarlock._engine.record import Arguments, Record
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import Check, non_negative

#: One of ``param_groups``: its parameters and its options.
ParamGroup = dict[str, Any]
#: For a key of a group, the arguments of the Oarlock optimizer that it stands for.
Renames = Mapping[str, tuple[str, ...]]

BETAS: dict[str, tuple[str, ...]] = {"betas": ("beta1", "beta2")}

#: The keys that cannot be obeyed if they are set, unless they are arguments of the rule.
_REFUSED = {
    "differentiable": "the step is compiled code, which autograd cannot trace; use torch.optim",
    "capturable": "a step cannot be captured in a CUDA graph; set it to False",
    "dampening": "this optimizer has no dampening; use oarlock.torch.SGD",
    "nesterov": "this optimizer has no Nesterov momentum",
    "amsgrad": "this optimizer has no AMSGrad",
}
_ABSENT = object()


def _number(value: object) -> object:
    """Return a value as it is now, which an edit in place of a tensor or a list does not change."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"an option that is a tensor must have one element, not {value.numel()}"
            )
        return value.item()
    return tuple(map(_number, value)) if isinstance(value, tuple | list) else value


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return not (isinstance(value, list) or hasattr(value, "shape"))


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    """Say whether two lists hold the very same objects. Tensors compare by value under ``==``."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Translation:
    """What the keys of a group mean to one Oarlock optimizer. All others are kept, and unread."""

    def __init__(self, checks: Mapping[str, Check], renames: Renames) -> None:
        self._checks = checks
        self.names = {name: (name,) for name in checks} | dict(renames)
        self._refused = [key for key in _REFUSED if key not in self.names]
        #: The keys that a step must look at.
        self.keys = (*self.names, *self._refused, "lr", "maximize")

    def arguments(self, keys: Mapping[str, object]) -> Arguments:
        """Return the checked arguments for some of a group's keys, but for ``lr``."""
        for key in self._refused:
            if keys.get(key):
                raise ValueError(f"{key}={keys[key]} is not supported: {_REFUSED[key]}")
        found: Arguments = {}
        for key, value in keys.items():
            if key not in self.names:
                continue
            names = self.names[key]
            values = _number(value if len(names) > 1 else (value,))
            if not isinstance(values, tuple) or len(values) != len(names):
                raise TypeError(f"{key} must be {len(names)} numbers, not {reprlib.repr(value)}")
            for name, each in zip(names, values, strict=True):
                found[name] = self._checks[name](name if len(names) > 1 else key, each)
        if "maximize" in keys and "maximize" not in self.names:
            found["_maximize"] = _checks.flag("maximize", keys["maximize"])
        return found


def rate_of(group: ParamGroup) -> float:
    """Return a group's checked learning rate."""
    return non_negative("lr", _number(group["lr"]))


@dataclasses.dataclass
class Seen:
    """A group as it was when the records were last made to agree with it."""

    params: list[torch.Tensor]
    #: The indices of its records. A parameter that is not a float, or is repeated, has none.
    indices: list[int]
    rate: float
    #: What it had under each of `Translation.keys`: the objects, and their values at the time.
    objects: list[object] = dataclasses.field(default_factory=list)
    values: list[object] = dataclasses.field(default_factory=list)
    #: Whether the objects cannot change, as a tensor can.
    constant: bool = False


class Groups:
    """Keeps the records of an optimizer, its ``core``, in line with a list of groups."""

    def __init__(self, core: Optimizer, renames: Renames) -> None:
        self.core = core
        self.translation = Translation(core._checks, renames)
        self.seen: list[Seen] | None = None
        self._absent = (_ABSENT,) * len(self.translation.keys)

    def check(self, group: ParamGroup) -> None:
        """Refuse a group whose options cannot be obeyed."""
        rate_of(group)
        self.translation.arguments(group)

    def note(self, group: ParamGroup, indices: list[int]) -> Seen:
        """Describe a group with which the records at these indices agree."""
        objects = list(map(group.get, self.translation.keys, self._absent))
        values, constant = list(map(_number, objects)), all(map(_is_constant, objects))
        return Seen(list(group["params"]), indices, rate_of(group), objects, values, constant)

    def has_same_parameters(self, groups: list[ParamGroup]) -> bool:
        """Say whether the records are those of these groups."""
        if self.seen is None or len(groups) != len(self.seen):
            return False
        pairs = zip(groups, self.seen, strict=True)
        return all(same_objects(group["params"], seen.params) for group, seen in pairs)

    def follow_options(self, groups: list[ParamGroup]) -> None:
        """Carry any change of the options to the records, or refuse them all."""
        assert self.seen is not None
        keys, changed = self.translation.keys, {}
        for number, (group, old) in enumerate(zip(groups, self.seen, strict=True)):
            if old.constant and all(
                map(operator.is_, map(group.get, keys, self._absent), old.objects)
            ):
                continue
            new = self.note(group, old.indices)
            values = zip(keys, new.values, old.values, strict=True)
            edits = {key: now for key, now, before in values if now != before}
            if removed := [key for key, value in edits.items() if value is _ABSENT]:
                raise KeyError(f"group {number} has lost the key {removed[0]!r}")
            changed[number] = new, self.translation.arguments(edits)
        if not changed:
            return
        seen = [changed[at][0] if at in changed else old for at, old in enumerate(self.seen)]
        rates = [each.rate for each in seen]
        multipliers: Sequence[float | None] = [None] * len(seen)
        if rates != [old.rate for old in self.seen]:
            multipliers = self._set_rates(rates)
        for number, (each, multiplier) in enumerate(zip(seen, multipliers, strict=True)):
            _, arguments = changed.get(number, (None, {}))
            if each.indices:
                self.core._change_group(each.indices, multiplier, arguments)
        self.seen = seen

    def _set_rates(self, rates: list[float]) -> list[float]:
        """Give the core the first rate that is not 0, and return each one's multiplier of it."""
        base = next(filter(None, rates), 0.0)
        self.core.set_lr(base)
        return [rate / base if base else 1.0 for rate in rates]

    def rebuild(self, groups: list[ParamGroup], multipliers: list[float] | None = None) -> None:
        """Give the core new records, with no state, or refuse the groups."""
        core, records, seen = self.core, list[Record](), []
        old = {id(record.parameter): record for record in core._stepper.records}
        taken: dict[int, int] = {}
        for number, group in enumerate(groups):
            params = group["params"]
            names = group.get("param_names", ())
            names = names if len(names) == len(params) else [None] * len(params)
            # A group of a wrapped optimizer may have options that are not among its keys.
            model = next(
                (old[id(each)].group for each in params if id(each) in old), core._defaults
            )
            arguments = model | self.translation.arguments(group)
            arguments["rate_factors"] = (multipliers[number] if multipliers else 1.0,)
            first = len(records)
            for name, tensor in zip(names, params, strict=True):
                if not isinstance(tensor, torch.Tensor):
                    raise TypeError(f"params must hold tensors, not {reprlib.repr(tensor)}")
                if taken.get(id(tensor), number) != number:
                    raise ValueError("a parameter is in two groups; keep it in one")
                if id(tensor) not in taken and (tensor.is_floating_point() or tensor.is_complex()):
                    known = old.get(id(tensor))
                    name = name or (known.name if known else None)
                    key = name or str(len(records))
                    records.append(
                        Record(tensor, name, key, arguments, arguments, core._stepper.common)
                    )
                taken[id(tensor)] = number
            seen.append(self.note(group, list(range(first, len(records)))))
        core._start_over(records)
        if multipliers is None:
            rates = self._set_rates([each.rate for each in seen])
            for each, multiplier in zip(seen, rates, strict=True):
                if each.indices:
                    core._change_group(each.indices, multiplier, {})
        self.seen = seen
