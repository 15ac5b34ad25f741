"""An optimizer's groups as torch's ``param_groups``, in both directions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from oarlock._engine.record import Record
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.groups import named
from oarlock.optimizer._machinery.imports import TORCH_OPTIONS
from oarlock.regularizer import L2Decay

#: Options of torch's optimizers that are ours to set at construction, or mean nothing here.
TORCH_ONLY = frozenset(
    {"amsgrad", "capturable", "dampening", "decoupled_weight_decay", "differentiable"}
    | {"foreach", "fused", "maximize", "nesterov"}
)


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
    """The records of one group, and the keys that they now follow."""

    rows: list[int]
    records: list[Record]
    keys: dict[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        return self.records[0].group


def groups_of(optimizer: Optimizer, start: int) -> list[Group]:
    """Return the groups of the records from ``start`` on."""
    groups: dict[int, Group] = {}
    for row, record in enumerate(optimizer._stepper.records[start:], start):
        if id(record.group) not in groups:
            groups[id(record.group)] = Group([], [], shown(optimizer, record.group))
        groups[id(record.group)].rows.append(row)
        groups[id(record.group)].records.append(record)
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
    """Change the arguments of an optimizer's groups."""
    base = found[0][0] or max(rate for rate, _ in found)
    if rates:
        optimizer.set_lr(base)
    for group, (rate, options) in zip(groups, found, strict=True):
        (old,) = group.options["rate_factors"]
        multiplier = rate / base if rates and base else old
        if options or multiplier != old:
            optimizer._change_group(group.rows, multiplier, options)


def add(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    """Add a group that may have torch's keys; the caller sets its ``lr``."""
    if not isinstance(group, Mapping) or "params" not in group:
        raise TypeError("param_group must be a dict with the key 'params'")
    if "lr" in group:
        non_negative("lr", group["lr"])
    options = {key: value for key, value in group.items() if key not in {"lr", *TORCH_OPTIONS}}
    parameters = list(named(group["params"]))
    options["params"] = [(name, tensor) if name else tensor for name, tensor in parameters]
    optimizer.add_param_group(options | ours(optimizer, group))
