"""Taking apart a nest that is built like the last one, in a few calls for each level."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from oarlock._adapters.base import Chosen
from oarlock.optimizer._machinery.nests import shapes
from oarlock.optimizer._machinery.nests.shapes import Path


class _Level(NamedTuple):
    """The members at one depth. Positions count all the members, level after level."""

    #: For each member, the position of its container and its key there.
    parents: list[int]
    keys: list[Hashable]
    types: list[type]


class Outline:
    """The containers, keys and types of a nest, and where each parameter's gradient lies in it."""

    def __init__(self, nest: object, keys: Mapping[int, Path], count: int) -> None:
        self._type = type(nest)
        self._levels: list[_Level] = []
        self._containers: list[int] = []
        self._lengths: list[int] = []
        #: Asking a defaultdict for a key that it lacks would add one.
        self.is_safe = True
        positions: dict[Path, int] = {(): 0}
        members: dict[Path, Any] = {(): nest}
        while members:
            members = self._add_level(members, positions)
        indices = sorted(keys)
        self.chosen: Chosen = None if len(indices) == count else indices
        self._gradients = [positions[keys[index]] for index in indices]

    def _add_level(self, members: dict[Path, Any], positions: dict[Path, int]) -> dict[Path, Any]:
        """Note what some members contain, and return it."""
        level = _Level([], [], [])
        inner = {}
        for path, member in members.items():
            if (items := shapes.members_of(member)) is None:
                continue
            self.is_safe &= not hasattr(member, "__missing__")
            self._containers.append(positions[path])
            self._lengths.append(len(member))
            for key, item in items:
                inner[*path, key] = item
                positions[*path, key] = len(positions)
                level.parents.append(positions[path])
                level.keys.append(key)
                level.types.append(type(item))
        if inner:
            self._levels.append(level)
        return inner

    def gradients_in(self, nest: object) -> list[object] | None:
        """Return the gradients of the chosen parameters, or None if a nest is built otherwise."""
        if type(nest) is not self._type:
            return None
        members: list[Any] = [nest]
        for parents, keys, types in self._levels:
            try:
                items = [members[parent][key] for parent, key in zip(parents, keys, strict=True)]
            except LookupError:
                return None
            if list(map(type, items)) != types:
                return None
            members += items
        if [len(members[position]) for position in self._containers] != self._lengths:
            return None
        return [members[position] for position in self._gradients]
