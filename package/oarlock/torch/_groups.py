"""From torch's ``param_groups``, which are the truth, to the records of an Oarlock optimizer."""

import dataclasses
import operator
import reprlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from oarlock import _checks
from oarlock._engine.record import Arguments, Record
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import Check, non_negative
from oarlock.optimizer._machinery.fronts import ParamGroup as ParamGroup
from oarlock.optimizer._machinery.fronts import Renames as Renames
from oarlock.optimizer._machinery.fronts import checked_arguments, current_value
from oarlock.optimizer._machinery.fronts import members as members
from oarlock.optimizer._machinery.fronts import same_objects as same_objects
from oarlock.optimizer.lr import LRScheduler

BETAS: dict[str, tuple[str, ...]] = {"betas": ("beta1", "beta2")}

#: The keys that cannot be obeyed if they are set, unless they are arguments of the rule.
_REFUSED = {
    "differentiable": "the step is compiled code, which autograd cannot trace; use torch.optim",
    "capturable": "a step cannot be captured in a CUDA graph; set it to False",
    "dampening": "this optimizer has no dampening; use oarlock.torch.SGD",
    "nesterov": "this optimizer has no Nesterov momentum",
    "amsgrad": "this optimizer has no AMSGrad",
    "use_lowprecision_moment": "set moment_bits=16",
    "offload": "it cannot differ between groups; give it to the constructor",
}
_STEPPED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ABSENT = object()


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return not isinstance(value, list | torch.Tensor | np.ndarray)


def _is_idle(tensor: torch.Tensor) -> bool:
    """Say whether a parameter could not be stepped as it is now, and has no gradient to ask it."""
    has_memory = not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
    has_type = tensor.dtype in _STEPPED_TYPES or tensor.dtype.is_complex
    return tensor.grad is None and not (has_memory and has_type and tensor.layout == torch.strided)


def _named_members(groups: list[ParamGroup]) -> list[dict[torch.Tensor, str | None]]:
    """Return each group's tensors, once each, with their names."""
    found: list[dict[torch.Tensor, str | None]] = []
    taken: set[torch.Tensor] = set()
    for group in groups:
        params = group["params"]
        names = group.get("param_names", ())
        if len(names) != len(params):
            names = [None] * len(params)
        named: dict[torch.Tensor, str | None] = {}
        for tensor, name in zip(params, names, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"params must hold tensors, not {reprlib.repr(tensor)}")
            if tensor in taken:
                raise ValueError("a parameter is in two groups; keep it in one")
            named.setdefault(tensor, name)
        taken.update(named)
        found.append(named)
    return found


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
        found = checked_arguments(keys, self.names, self._checks)
        if "maximize" in keys and "maximize" not in self.names:
            found["_maximize"] = _checks.flag("maximize", keys["maximize"])
        return found


def rate_of(group: ParamGroup) -> float:
    """Return a group's checked learning rate."""
    return non_negative("lr", current_value(group["lr"]))


def _factored(rates: list[float]) -> tuple[float, list[float]]:
    """Return the first rate that is not 0, and each one's multiplier of it."""
    base = next(filter(None, rates), 0.0)
    return base, [rate / base if base else 1.0 for rate in rates]


@dataclasses.dataclass
class Seen:
    """A group as it was when the records were last made to agree with it."""

    params: list[torch.Tensor]
    #: The indices of its records. A parameter that is idle, or is repeated, has none.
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
        self.seen: list[Seen] = []
        #: The parameters that get no record until they have a gradient: integers, lazy ones.
        self.idle: list[torch.Tensor] = []
        #: Whether a change of the records was interrupted, so that they agree with nothing.
        self._torn = False
        self._absent = (_ABSENT,) * len(self.translation.keys)

    def check(self, group: ParamGroup) -> None:
        """Refuse a group whose options cannot be obeyed."""
        rate_of(group)
        self.translation.arguments(group)

    def note(self, group: ParamGroup, indices: list[int]) -> Seen:
        """Describe a group with which the records at these indices agree."""
        objects = list(map(group.get, self.translation.keys, self._absent))
        values = list(map(current_value, objects))
        constant = all(map(_is_constant, objects))
        return Seen(list(group["params"]), indices, rate_of(group), objects, values, constant)

    def distrust(self) -> None:
        """Have the records made anew before they are next used."""
        self._torn = True

    def has_same_parameters(self, groups: list[ParamGroup]) -> bool:
        """Say whether the records are those of these groups."""
        if self._torn or len(groups) != len(self.seen):
            return False
        if self.idle and any(tensor.grad is not None for tensor in self.idle):
            return False
        pairs = zip(groups, self.seen, strict=True)
        return all(same_objects(group["params"], seen.params) for group, seen in pairs)

    def follow_options(self, groups: list[ParamGroup]) -> None:
        """Carry any change of the options to the records, or refuse them all."""
        keys = self.translation.keys
        changed = {}
        for number, (group, old) in enumerate(zip(groups, self.seen, strict=True)):
            objects = map(group.get, keys, self._absent)
            if not (old.constant and all(map(operator.is_, objects, old.objects))):
                changed[number] = self.note(group, old.indices)
        if changed:
            self._change_to([changed.get(number, old) for number, old in enumerate(self.seen)])

    def _edits(self, number: int, new: Seen) -> Arguments:
        """Return the checked arguments in which a group differs from what it was."""
        old = self.seen[number]
        if new is old:
            return {}
        values = zip(self.translation.keys, new.values, old.values, strict=True)
        edits = {key: now for key, now, before in values if now != before}
        if removed := [key for key, value in edits.items() if value is _ABSENT]:
            raise KeyError(f"group {number} has lost the key {removed[0]!r}")
        return self.translation.arguments(edits)

    def _change_to(self, seen: list[Seen]) -> None:
        edits = [self._edits(number, new) for number, new in enumerate(seen)]
        rates = [each.rate for each in seen]
        has_new_rates = rates != [old.rate for old in self.seen]
        if has_new_rates and isinstance(self.core._rate, LRScheduler):
            raise RuntimeError("a scheduler gives the rate, so lr cannot be set; step it instead")
        self._torn = True  # cheaper than holding signals back, which a scheduled step would pay for
        multipliers: Sequence[float | None] = [None] * len(seen)
        if has_new_rates:
            rate, multipliers = _factored(rates)
            self.core.set_lr(rate)
        for each, multiplier, arguments in zip(seen, multipliers, edits, strict=True):
            if each.indices:
                self.core._change_group(each.indices, multiplier, arguments)
        self.seen = seen
        self._torn = False

    def rebuild(self, groups: list[ParamGroup], bases: list[Arguments]) -> None:
        """Give the core new records, with no state, or refuse the groups.

        ``bases`` has, for each group, the arguments on which its keys are laid. Their rate factors
        count only if one of Oarlock's schedulers gives the rate.
        """
        core = self.core
        is_scheduled = isinstance(core._rate, LRScheduler)
        rate, multipliers = _factored([rate_of(group) for group in groups])
        old_names = {id(record.parameter): record.name for record in core._stepper.records}
        records: list[Record] = []
        seen = []
        idle = []
        for number, named in enumerate(_named_members(groups)):
            arguments = bases[number] | self.translation.arguments(groups[number])
            if not is_scheduled:
                arguments["rate_factors"] = (multipliers[number],)
            first = len(records)
            for tensor, name in named.items():
                if _is_idle(tensor):
                    idle.append(tensor)
                    continue
                name = name or old_names.get(id(tensor))
                key = name or str(len(records))
                records.append(
                    Record(tensor, name, key, arguments, arguments, core._stepper.common)
                )
            seen.append(self.note(groups[number], list(range(first, len(records)))))
        core._start_over(records)
        if not is_scheduled:
            core.set_lr(rate)
        self.seen = seen
        self.idle = idle
        self._torn = False
