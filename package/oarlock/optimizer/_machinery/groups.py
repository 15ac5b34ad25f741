"""Reading the ``parameters`` argument, in all its forms, into a flat list with options."""

import collections
import difflib
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from oarlock._adapters import identity_of, own_name
from oarlock._engine.record import Arguments, Record
from oarlock._runtime import devices
from oarlock.optimizer._machinery.checks import Check, non_negative, paddles_moment_bits
from oarlock.optimizer._machinery.parameters import ParameterList


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def listed(parameters: object) -> list[Any]:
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


def named(parameters: object) -> Iterator[tuple[str | None, object]]:
    """Yield the name, if one is given, and the object of each parameter outside any group."""
    for item in listed(parameters):
        name, parameter = item if _is_pair(item) else (None, item)
        if not devices.is_array(parameter) or isinstance(parameter, np.generic):
            raise TypeError(
                f"each parameter must be a tensor or an array, not {reprlib.repr(parameter)}"
            )
        yield name, parameter


def _group_arguments(
    group: Mapping[str, object], checks: dict[str, Check], rate: float
) -> Arguments:
    checks = {**checks, "learning_rate": non_negative, "name": lambda _, name: name}
    if "params" not in group:
        raise ValueError(f"a parameter group needs the key 'params', but has {list(group)}")
    if "use_lowprecision_moment" in group:
        group = dict(group)
        flag = group.pop("use_lowprecision_moment")
        if flag or "moment_bits" not in group:
            group["moment_bits"] = paddles_moment_bits(flag, group.get("moment_bits"))
    for key in group.keys() - checks.keys() - {"params"}:
        close = "learning_rate" if key == "lr" else None
        close = close or next(iter(difflib.get_close_matches(str(key), checks)), None)
        cure = f"did you mean {close!r}?" if close else f"it may have {sorted(checks)}"
        if close == "learning_rate":
            cure = "use 'learning_rate', which is a multiplier of the optimizer's rate"
            if rate and isinstance(wanted := group[key], float | int):
                cure += f": for a rate of {wanted}, pass {wanted / rate:g}"
        raise ValueError(f"a parameter group has the unknown key {key!r}; {cure}")
    return {key: checks[key](key, value) for key, value in group.items() if key != "params"}


def read(
    parameters: object,
    defaults: Arguments,
    checks: dict[str, Check],
    rate: float,
    earlier: ParameterList,
) -> list[Record]:
    """Return each distinct parameter, with the arguments of its group laid over the defaults."""
    items = listed(parameters)
    grouped = any(isinstance(item, Mapping) for item in items)
    records: dict[Hashable, Record] = {}
    chosen: list[str | None] = []
    for item in items if grouped else [{"params": items}]:
        group = item if isinstance(item, Mapping) else {"params": [item]}
        arguments = defaults | _group_arguments(group, checks, rate)
        arguments["rate_factors"] = (arguments.pop("learning_rate", 1.0),)
        for name, parameter in named(group["params"]):
            own, stable = own_name(parameter)
            key = name or (own if stable else None) or ""
            record = Record(parameter, name or own, key, arguments, arguments, earlier.common)
            first = records.setdefault(identity_of(parameter), record)
            if first is record:
                chosen.append(name)
            elif first.group != arguments:
                raise ValueError(
                    f"parameter {first.name or reprlib.repr(parameter)} is in two groups with "
                    "different options; keep it in one"
                )
    if not records:
        raise ValueError(
            "parameters is empty; if it was a generator, it may have been used up, so make it anew"
        )
    return _keyed(list(records.values()), chosen, earlier.keys)


def _keyed(records: list[Record], chosen: list[str | None], taken: dict[str, int]) -> list[Record]:
    """Key by position each record whose name is missing or shared, as a layer's may be."""
    for name, count in collections.Counter(chosen).items():
        if name and count + (name in taken) > 1:
            raise ValueError(f"two parameters are named {name!r}; give each its own name")
    counts = collections.Counter(record.key for record in records)
    for position, record in enumerate(records, len(taken)):
        if not record.key or counts[record.key] > 1 or record.key in taken:
            record.key = str(position)
            while record.key in counts or record.key in taken:
                record.key += "_"
    return records


def resolve(tensors: Iterable[object] | None, records: list[Record]) -> list[Any]:
    """Return the tensors of a ``no_grad_set``, in which a name stands for each that bears it."""
    found, lone = [], isinstance(tensors, str) or devices.is_array(tensors)
    for item in [tensors] if lone else tensors or ():
        named = (
            [r.parameter for r in records if r.name == item] if isinstance(item, str) else [item]
        )
        if not named:
            raise ValueError(f"no_grad_set names {item!r}, but no parameter has that name")
        found += named
    return found


def name_for(callback: str, record: Record) -> str:
    """Return the name to give a callback that chooses by name."""
    if not record.name:
        raise ValueError(
            f"{callback} chooses by name, but parameter {record.key} has none; pass "
            "model.named_parameters(), (name, array) pairs or a dict"
        )
    return record.name
