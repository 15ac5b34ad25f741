"""The shape of a nest of dicts, lists and tuples, and the paths that name its leaves."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeGuard

from oarlock.tensor._scipy import is_scipy_sparse

#: The keys, fields and positions that lead from the top of a nest to one of its members.
Path = tuple[Hashable, ...]


@dataclasses.dataclass
class SequenceShape:
    """A list or a tuple."""

    items: list["Shape"]
    is_list: bool = True
    #: Those of a named tuple.
    fields: tuple[str, ...] = ()

    def steps(self) -> Sequence[Hashable]:
        """Return what a path calls each item."""
        return self.fields or range(len(self.items))


#: A nest with the index of each parameter in its place.
Shape: TypeAlias = "int | dict[Hashable, Shape] | SequenceShape | None"


def is_mapping(value: object) -> TypeGuard[Mapping[Hashable, object]]:
    """Say whether a value is a dict or the like. SciPy's DOK matrices only inherit from one."""
    return isinstance(value, Mapping) and not is_scipy_sparse(value)


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    """Say whether a value is a list or a tuple."""
    return isinstance(value, (list, tuple))


def is_named(value: object) -> TypeGuard[tuple[str, object]]:
    """Say whether a value is a ``(name, member)`` pair."""
    return is_sequence(value) and len(value) == 2 and isinstance(value[0], str)


def fields_of(sequence: object) -> tuple[str, ...]:
    """Return the fields of a named tuple, and none for another sequence."""
    return tuple(getattr(sequence, "_fields", ()))


def members_of(value: object) -> Iterable[tuple[Hashable, object]] | None:
    """Return each key or position of a container with its member, and None for a leaf."""
    if is_mapping(value):
        return value.items()
    return enumerate(value) if is_sequence(value) else None


def dotted(path: Path) -> str:
    """Return a path as a name, such as ``layers.0.weight``."""
    return ".".join(dotted(step) if isinstance(step, tuple) else str(step) for step in path)


def leaves(shape: Shape, path: Path = ()) -> Iterator[tuple[Path, int]]:
    """Yield the path and the index of each parameter."""
    if isinstance(shape, int):
        yield path, shape
    elif shape is not None:
        steps, members = (
            (shape.steps(), shape.items)
            if isinstance(shape, SequenceShape)
            else (shape, shape.values())
        )
        for step, member in zip(steps, members, strict=True):
            yield from leaves(member, (*path, step))


def renumbered(shape: Shape, indices: list[int]) -> Shape:
    """Return a shape that has ``indices[i]`` in place of each ``i``."""
    if isinstance(shape, dict):
        return {key: renumbered(member, indices) for key, member in shape.items()}
    if isinstance(shape, SequenceShape):
        return dataclasses.replace(shape, items=[renumbered(item, indices) for item in shape.items])
    return None if shape is None else indices[shape]


class Clash(Exception):
    """Two shapes have different members in one place."""


def overlaid(parts: Sequence[Shape]) -> Shape:
    """Return the nest of which these are parts, as when a model is split into groups."""
    present = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else None
    dicts = [part for part in present if isinstance(part, dict)]
    if len(dicts) == len(present):
        members: dict[Hashable, list[Shape]] = {}
        for part in dicts:
            for key, member in part.items():
                members.setdefault(key, []).append(member)
        return {key: overlaid(each) for key, each in members.items()}
    sequences = [part for part in present if isinstance(part, SequenceShape)]
    if len(sequences) == len(present) and all(
        sequence.steps() == sequences[0].steps() for sequence in sequences
    ):
        columns = zip(*(sequence.items for sequence in sequences), strict=True)
        return dataclasses.replace(sequences[0], items=list(map(overlaid, columns)))
    if any(part != present[0] for part in present):
        raise Clash
    return present[0]


def items_of(shape: Shape) -> list[Shape]:
    """Return what a shape adds to a list to which it is joined."""
    return shape.items if isinstance(shape, SequenceShape) and not shape.fields else [shape]
