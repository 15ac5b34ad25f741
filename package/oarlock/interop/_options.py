"""An optimizer's groups as torch's ``param_groups``, in both directions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from oarlock.optimizer import Optimizer
from oarlock.optimizer._declarations import non_negative
from oarlock.optimizer._groups import Member, named
from oarlock.optimizer._imports import TORCH_OPTIONS
from oarlock.regularizer import L2Decay

#: Options of torch's optimizers that are ours to set at construction, or mean nothing here.
TORCH_ONLY = frozenset(
    {"amsgrad", "capturable", "dampening", "decoupled_weight_decay", "differentiable"}
    | {"foreach", "fused", "maximize", "nesterov"}
)
#: No callback changes these, so all the members of a group have the same.
_UNIFORM = frozenset({"beta1", "beta2", "momentum", "epsilon"})


def unshown(settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a state dict's settings without those that torch's groups carry."""
    carried = {"learning_rate multiplier", "lamb_weight_decay"}.union(*TORCH_OPTIONS.values())
    return [{key: group[key] for key in group if key not in carried} for group in settings]


def shown(optimizer: Optimizer, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return torch's keys for a group's options."""
    rate = optimizer.get_lr() * options.get("rate_factors", (1.0,))[0]
    keys: dict[str, Any] = {"lr": rate}
    for key, names in TORCH_OPTIONS.items():
        if all(name in options for name in names):
            values = tuple(options[name] for name in names)
            keys[key] = values if len(values) > 1 else values[0]
    penalty = keys.pop("weight_decay")
    if penalty is None:
        penalty = options.get("lamb_weight_decay")
    if isinstance(penalty, L2Decay):
        keys["weight_decay"] = penalty._coeff
    elif penalty is None or type(penalty) is float:
        keys["weight_decay"] = penalty or 0.0
    return keys


def ours(optimizer: Optimizer, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return our checked options for torch's keys, other than ``lr``."""
    options = {}
    for key in keys.keys() & TORCH_OPTIONS.keys():
        names = TORCH_OPTIONS[key]
        values = keys[key] if len(names) > 1 else (keys[key],)
        if not isinstance(values, tuple | list) or len(values) != len(names):
            raise TypeError(f"{key} must be a pair of numbers, not {values!r}")
        for name, value in zip(names, values, strict=True):
            if name not in optimizer._checks:
                raise ValueError(f"{type(optimizer).__name__} has no option {key!r}")
            options[name] = optimizer._checks[name](name, value)
    return options


@dataclasses.dataclass
class Group:
    """The members of one group, and the keys that they now follow."""

    rows: list[int]
    members: list[Member]
    keys: dict[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        return self.members[0].group


def groups_of(optimizer: Optimizer, start: int) -> list[Group]:
    """Return the groups of the members from ``start`` on."""
    groups: dict[int, Group] = {}
    for row, member in enumerate(optimizer._stepper.members[start:], start):
        if id(member.group) not in groups:
            groups[id(member.group)] = Group([], [], shown(optimizer, member.group))
        groups[id(member.group)].rows.append(row)
        groups[id(member.group)].members.append(member)
    return list(groups.values())


Change = tuple[float, dict[str, Any]]


def changes(optimizer: Optimizer, groups: list[Group], wanted: list[Any]) -> list[Change]:
    """Return the rate and the changed options of each group, having checked them all."""
    found = []
    for group, keys in zip(groups, wanted, strict=True):
        new = {key: keys[key] for key, old in group.keys.items() if keys.get(key, old) != old}
        found.append((non_negative("lr", keys["lr"]), ours(optimizer, new)))
    return found


def apply(optimizer: Optimizer, groups: list[Group], found: list[Change], *, rates: bool) -> None:
    """Change an optimizer's options, keeping its plan where the table alone can take them."""
    stepper, declared = optimizer._stepper, optimizer._declared
    base = found[0][0] or max(rate for rate, _ in found)
    if rates:
        optimizer.set_lr(base)
    for group, (rate, options) in zip(groups, found, strict=True):
        old = group.options
        multiplier = rate / base if rates and base else old["rate_factors"][0]
        if not options and multiplier == old["rate_factors"][0]:
            continue
        switches = {slot.active for slot in declared.slots} & options.keys()
        light = options.keys() <= _UNIFORM.intersection(declared.settings) and all(
            bool(options[name]) == bool(old[name]) for name in switches
        )
        old.update(options, rate_factors=(multiplier,))
        if light:
            for member in group.members:
                own = member.options
                own.update(options, rate_factors=(multiplier, *own["rate_factors"][1:]))
            stepper.retune(group.rows, {declared.settings.index(k): v for k, v in options.items()})
        else:
            stepper.forget_plan()
            for member in group.members:
                member.options = old
                member.options = optimizer._options_for(member)


def add(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    """Add a group that may have torch's keys; the caller sets its ``lr``."""
    if not isinstance(group, Mapping) or "params" not in group:
        raise TypeError("param_group must be a dict with the key 'params'")
    if "lr" in group:
        non_negative("lr", group["lr"])
    options = {key: value for key, value in group.items() if key not in {"lr", *TORCH_OPTIONS}}
    parameters = list(named(group["params"]))
    if any(optimizer._stepper.position(parameter) is not None for _, parameter in parameters):
        raise ValueError("a parameter of param_group is in another group already")
    options["params"] = [(name, tensor) if name else tensor for name, tensor in parameters]
    optimizer._take([options | ours(optimizer, group)])
