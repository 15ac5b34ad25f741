"""Reading the ``parameters`` argument, in all its forms, into a flat list with options."""

import collections
import difflib
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, cast

import numpy as np

from oarlock._adapters import identity_of, own_name
from oarlock._engine.record import Arguments, Record
from oarlock._runtime import devices
from oarlock.optimizer._machinery.checks import Check, non_negative, paddles_moment_bits
from oarlock.optimizer._machinery.nests import Addition, Nest, shapes
from oarlock.optimizer._machinery.nests.shapes import Path, SequenceShape, Shape, dotted
from oarlock.optimizer._machinery.parameters import ParameterList
from oarlock.tensor._scipy import is_scipy_sparse

#: A dict with the key ``params``.
Group = Mapping[Any, object]
_COMMON_OPTIONS = {"learning_rate", "lr", "weight_decay"}


class _Leaf(NamedTuple):
    """One mention of a parameter."""

    parameter: object
    #: The key ``params`` is no part of it.
    path: Path
    #: The groups that it is in, from the outermost.
    groups: tuple[Group, ...]


def _is_group(value: object) -> TypeGuard[Group]:
    return shapes.is_mapping(value) and "params" in value


def _opened(parameters: object) -> object:
    """Return the argument, or a group's ``params``, with a list in place of any other iterable."""
    if shapes.is_named(parameters):
        return [parameters]
    if (
        devices.is_array(parameters)
        or shapes.is_mapping(parameters)
        or shapes.is_sequence(parameters)
    ):
        return parameters
    if is_scipy_sparse(parameters):
        return [parameters]  # to be refused as a parameter, and not as its rows
    if isinstance(parameters, set | frozenset):
        raise TypeError("parameters must be in a fixed order, which a set lacks; pass a list")
    if not isinstance(parameters, Iterable) or hasattr(parameters, "parameters"):
        raise TypeError(
            "parameters must be a list of tensors or arrays, such as model.parameters(), or a nest "
            f"of dicts, lists and tuples, not {reprlib.repr(parameters)}"
        )
    return list(parameters)


def listed(parameters: object) -> list[Any]:
    """Return the items of the argument: parameters, pairs, groups or nests."""
    opened = _opened(parameters)
    if shapes.is_sequence(opened):
        return list(opened)
    return list(opened.items()) if shapes.is_mapping(opened) and not _is_group(opened) else [opened]


def _walk(value: object, path: Path, groups: tuple[Group, ...], found: list[_Leaf]) -> Shape:
    """Add the leaves of a nest to ``found``, and return its shape with their positions there."""
    if _is_group(value):
        return _walk(_opened(value["params"]), path, (*groups, value), found)
    if shapes.is_mapping(value):
        if any(isinstance(value[key], int | float) for key in value.keys() & _COMMON_OPTIONS):
            raise ValueError(f"a parameter group needs the key 'params', but has {list(value)}")
        return {key: _walk(item, (*path, key), groups, found) for key, item in value.items()}
    if shapes.is_sequence(value):
        fields = shapes.fields_of(value)
        steps, members = [], []
        for step, item in zip(fields or range(len(value)), value, strict=True):
            step, member = item if shapes.is_named(item) else (step, item)
            steps.append(step)
            members.append(_walk(member, (*path, step), groups, found))
        if value and all(map(shapes.is_named, value)) and len(set(steps)) == len(steps):
            return dict(zip(steps, members, strict=True))
        return SequenceShape(members, isinstance(value, list), fields)
    if value is None:
        return None
    if is_scipy_sparse(value):
        raise TypeError("a parameter must be dense, though its gradient need not; pass toarray()")
    if not devices.is_array(value) or isinstance(value, np.generic):
        place = f" at {dotted(path)!r}" if path else ""
        is_number = isinstance(value, float | complex | np.generic)
        cure = (
            "; a number cannot be updated in place, so pass np.array(number)" if is_number else ""
        )
        raise TypeError(
            f"each parameter must be a tensor or an array, not {reprlib.repr(value)}{place}{cure}"
        )
    found.append(_Leaf(value, path, groups))
    return len(found) - 1


def named(parameters: object) -> Iterator[tuple[str | None, object]]:
    """Yield the name, if one is given, and the object of each parameter. No group has options."""
    found: list[_Leaf] = []
    shape = _walk(_opened(parameters), (), (), found)
    if any(len(group) > 1 for leaf in found for group in leaf.groups):
        raise TypeError("parameters must be tensors or arrays here, not groups with options")
    return zip(_names(shape, found), (leaf.parameter for leaf in found), strict=True)


def _is_flat(shape: Shape) -> bool:
    members = shape.values() if isinstance(shape, dict) else getattr(shape, "items", ())
    return all(isinstance(member, int) for member in members)


def _names(shape: Shape, found: Sequence[_Leaf]) -> list[str | None]:
    """Return each leaf's path as a name. A position in a flat list is no name."""
    by_position = isinstance(shape, SequenceShape) and _is_flat(shape)
    return [
        None if by_position and isinstance(leaf.path[0], int) else dotted(leaf.path) or None
        for leaf in found
    ]


def _group_arguments(group: Group, checks: dict[str, Check], rate: float) -> Arguments:
    checks = {**checks, "learning_rate": non_negative, "name": lambda _, name: name}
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
        elif shapes.is_mapping(group[key]) or devices.is_array(group[key]):
            cure = (
                "a dict with the key 'params' is a group, so pass only its 'params', or else "
                "list(the_dict.items()) to train all of it"
            )
        raise ValueError(f"a parameter group has the unknown key {key!r}; {cure}")
    return {key: checks[key](key, value) for key, value in group.items() if key != "params"}


class Reading:
    """The records of some new parameters, and what they add to the nest. It changes nothing."""

    def __init__(
        self,
        parameters: object,
        defaults: Arguments,
        checks: dict[str, Check],
        rate: float,
        earlier: ParameterList,
        nest: Nest,
    ) -> None:
        self._checks = checks
        self._rate = rate
        self._earlier = earlier
        #: The arguments of each group, by the ``id`` of it and of those around it.
        self._arguments: dict[tuple[int, ...], Arguments] = {
            (): defaults | {"rate_factors": (1.0,)}
        }
        #: Those groups, which must outlive their ids.
        self._groups: list[Group] = []
        self._indices: dict[Hashable, int] = {}
        #: The name that was given to each record, if that is also to be its key.
        self._chosen: list[str | None] = []
        self._taken: set[str | None] = set()
        self._number = len(nest.parts)
        self._length = nest.length
        self.records: list[Record] = []

        opened = _opened(parameters)
        is_listed = shapes.is_sequence(opened) and any(map(_is_group, opened))
        self.addition = Addition([], is_listed, set())
        for part in listed(opened) if is_listed else [opened]:
            self._add_group(part if _is_group(part) else {"params": part})
        if not self.records:
            raise ValueError(
                "parameters is empty; if it was a generator, it may have been used up, so make it "
                "anew"
            )
        _keyed(self.records, self._chosen, earlier.keys)

    def _add_group(self, group: Group) -> None:
        self._arguments_of((group,))  # its options are checked even if it is empty
        found: list[_Leaf] = []
        shape = _walk(group, (), (), found)
        names = self._distinct_names(shape, found)
        # A flat named tuple is keyed as any other flat sequence is.
        by_position = isinstance(shape, SequenceShape) and bool(shape.fields) and _is_flat(shape)
        indices = [
            self._index_for(leaf, name, None if by_position else name)
            for leaf, name in zip(found, names, strict=True)
        ]
        self.addition.parts.append(shapes.renumbered(shape, indices))
        self._taken.update(names)
        self._number += 1
        self._length += len(shapes.items_of(shape))

    def _distinct_names(self, shape: Shape, found: list[_Leaf]) -> list[str | None]:
        """Return the names in a group. Paths that an earlier group has go on from its numbers."""
        names = _names(shape, found)
        keys = self._earlier.keys
        if _is_flat(shape) or not any(name in self._taken or name in keys for name in names):
            return names
        paths = [leaf.path for leaf in found]
        if isinstance(shape, SequenceShape) and all(isinstance(path[0], int) for path in paths):
            return [dotted((self._length + cast(int, first), *rest)) for first, *rest in paths]
        return [dotted((self._number, *path)) for path in paths]

    def _arguments_of(self, groups: tuple[Group, ...]) -> Arguments:
        """Return the options of the innermost group, laid over those around it."""
        key = tuple(map(id, groups))
        if key not in self._arguments:
            outer = self._arguments_of(groups[:-1])
            group = groups[-1]
            arguments = outer | _group_arguments(group, self._checks, self._rate)
            (factor,) = outer["rate_factors"]
            arguments["rate_factors"] = (factor * arguments.pop("learning_rate", 1.0),)
            is_plain_wrapper = len(groups) > 1 and len(group) == 1
            self._arguments[key] = outer if is_plain_wrapper else arguments
            self._groups.append(group)
            self.addition.options.update(group)
        return self._arguments[key]

    def _index_for(self, leaf: _Leaf, name: str | None, chosen: str | None) -> int:
        """Return a parameter's index in the optimizer, making its record if it is new."""
        parameter = leaf.parameter
        arguments = self._arguments_of(leaf.groups)
        position = self._indices.setdefault(identity_of(parameter), len(self.records))
        if position == len(self.records):
            own, stable = own_name(parameter)
            key = chosen or (own if stable else None) or ""
            common = self._earlier.common
            self.records.append(Record(parameter, name or own, key, arguments, arguments, common))
            self._chosen.append(chosen)
        elif (first := self.records[position]).group != arguments:
            raise ValueError(
                f"parameter {first.name or reprlib.repr(parameter)} is in two groups with "
                "different options; keep it in one"
            )
        return len(self._earlier.records) + position


def _keyed(records: list[Record], chosen: list[str | None], taken: dict[str, int]) -> None:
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


def resolve(tensors: Iterable[object] | None, records: list[Record]) -> list[Any]:
    """Return the tensors of a ``no_grad_set``, in which a name stands for each that bears it."""
    found = []
    lone = isinstance(tensors, str) or devices.is_array(tensors)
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
