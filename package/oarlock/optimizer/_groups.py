"""Reading the ``parameters`` argument, in all its forms, into a flat list with options."""

import collections
import dataclasses
import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from oarlock._engine import State
from oarlock._runtime import devices
from oarlock.optimizer._declarations import Check, non_negative
from oarlock.optimizer._holders import identity_of, own_name


@dataclasses.dataclass
class Member:
    """A parameter as the user gave it, with the optimizer's options and state for it."""

    given: Any
    #: What callbacks are told.
    name: str | None
    #: What state dicts and errors call it.
    key: str
    options: dict[str, Any]
    #: The options of its group, before any callback: one object for the whole group.
    group: dict[str, Any]
    state: State = dataclasses.field(default_factory=State)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def listed(parameters: Any) -> list[Any]:
    """Return the items of the argument: parameters, pairs or groups."""
    if devices.is_array(parameters) or _is_pair(parameters):
        return [parameters]
    if isinstance(parameters, Mapping):
        return [parameters] if "params" in parameters else list(parameters.items())
    if isinstance(parameters, set | frozenset):
        raise TypeError("parameters must be in a fixed order, which a set lacks; pass a list")
    if not isinstance(parameters, Iterable) or hasattr(parameters, "parameters"):
        raise TypeError(
            "parameters must be a list of tensors or arrays, such as model.parameters(), "
            f"not {reprlib.repr(parameters)}"
        )
    return list(parameters)


def named(parameters: Any) -> Iterator[tuple[str | None, Any]]:
    """Yield the name, if one is given, and the object of each parameter outside any group."""
    for item in listed(parameters):
        name, parameter = item if _is_pair(item) else (None, item)
        if not devices.is_array(parameter) or isinstance(parameter, np.generic):
            raise TypeError(
                f"each parameter must be a tensor or an array, not {reprlib.repr(parameter)}"
            )
        yield name, parameter


def _group_options(group: Mapping[str, Any], checks: dict[str, Check], rate: float) -> Any:
    checks = {**checks, "learning_rate": non_negative, "name": lambda _, name: name}
    if "params" not in group:
        raise ValueError(f"a parameter group needs the key 'params', but has {list(group)}")
    for key in group.keys() - checks.keys() - {"params"}:
        close = "learning_rate" if key == "lr" else None
        close = close or next(iter(difflib.get_close_matches(str(key), checks)), None)
        cure = f"did you mean {close!r}?" if close else f"it may have {sorted(checks)}"
        if close == "learning_rate":
            cure = "use 'learning_rate', which is a multiplier of the optimizer's rate"
            if rate and isinstance(group[key], float | int):
                cure += f": for a rate of {group[key]}, pass {group[key] / rate:g}"
        raise ValueError(f"a parameter group has the unknown key {key!r}; {cure}")
    return {key: checks[key](key, value) for key, value in group.items() if key != "params"}


def read(
    parameters: Any,
    defaults: dict[str, Any],
    checks: dict[str, Check],
    rate: float,
    earlier: list[Member],
) -> list[Member]:
    """Return each distinct parameter, with the options of its group laid over the defaults."""
    items = listed(parameters)
    grouped = any(isinstance(item, Mapping) for item in items)
    members: dict[Any, Member] = {}
    chosen: list[str | None] = []
    for item in items if grouped else [{"params": items}]:
        group = item if isinstance(item, Mapping) else {"params": [item]}
        options = defaults | _group_options(group, checks, rate)
        options["rate_factors"] = (options.pop("learning_rate", 1.0),)
        for name, parameter in named(group["params"]):
            own, stable = own_name(parameter)
            key = name or own if name or stable else ""
            member = Member(parameter, name or own, key, options, options)
            first = members.setdefault(identity_of(parameter), member)
            if first is member:
                chosen.append(name)
            elif first.options != options:
                raise ValueError(
                    f"parameter {first.name or reprlib.repr(parameter)} is in two groups with "
                    "different options; keep it in one"
                )
    if not members:
        raise ValueError(
            "parameters is empty; if it was a generator, it may have been used up, so make it anew"
        )
    return _keyed(list(members.values()), chosen, earlier)


def _keyed(members: list[Member], chosen: list[str | None], earlier: list[Member]) -> list[Member]:
    """Key by position each member whose name is missing or shared, as a layer's may be."""
    for name, count in collections.Counter(chosen).items():
        if name and count > 1:
            raise ValueError(f"two parameters are named {name!r}; give each its own name")
    counts = collections.Counter(member.key for member in earlier + members)
    for position, member in enumerate(members, len(earlier)):
        if not member.key or counts[member.key] > 1:
            member.key = str(position)
            while member.key in counts:
                member.key += "_"
    return members


def resolve(tensors: Iterable[Any] | None, members: list[Member]) -> list[Any]:
    """Return the tensors of a ``no_grad_set``, in which a name stands for each that bears it."""
    found, lone = [], isinstance(tensors, str) or devices.is_array(tensors)
    for item in [tensors] if lone else tensors or ():
        named = [m.given for m in members if m.name == item] if isinstance(item, str) else [item]
        if not named:
            raise ValueError(f"no_grad_set names {item!r}, but no parameter has that name")
        found += named
    return found


def name_for(callback: str, member: Member) -> str:
    """Return the name to give a callback that chooses by name."""
    if not member.name:
        raise ValueError(
            f"{callback} chooses by name, but parameter {member.key} has none; pass "
            "model.named_parameters(), (name, array) pairs or a dict"
        )
    return member.name
