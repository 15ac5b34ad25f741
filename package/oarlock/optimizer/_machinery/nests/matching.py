"""Finding each parameter's gradient in a nest, or the place where the nest does not fit."""

import numbers
from collections.abc import Hashable, Mapping, Set
from typing import Any

from oarlock._engine.record import Record
from oarlock._runtime import devices
from oarlock.optimizer._machinery.nests import shapes
from oarlock.optimizer._machinery.nests.shapes import Path, SequenceShape, Shape, dotted
from oarlock.tensor import SparseRows
from oarlock.tensor._scipy import is_scipy_sparse


def _place(path: Path) -> str:
    return f"at {dotted(path)!r}" if path else "at the top"


def _inner_path(value: object, path: Path) -> Path | None:
    """Return the path of the first leaf in a value, or None if it has none."""
    if (members := shapes.members_of(value)) is None:
        return None if value is None else path
    inner = (_inner_path(member, (*path, step)) for step, member in members)
    return next((each for each in inner if each is not None), None)


def _shape_of_numbers(value: object) -> tuple[int, ...] | None:
    """Return the shape of a number or of lists of numbers, and None for anything else."""
    if not shapes.is_sequence(value):
        return () if isinstance(value, numbers.Number) else None
    inner = set(map(_shape_of_numbers, value)) or {()}
    shape = inner.pop()
    return None if inner or shape is None else (len(value), *shape)


def shape_of(record: Record) -> tuple[int, ...]:
    """Return the shape that a parameter's gradient must have."""
    parameter: Any = record.parameter
    return tuple(parameter.shape if hasattr(parameter, "shape") else record.array.shape)


class Match:
    """One reading of a nest of gradients. If it does not fit, `error` says why."""

    def __init__(
        self, shape: Shape, given: object, records: list[Record], options: Set[Hashable], label: str
    ) -> None:
        #: By the index of each parameter that has one: its gradient, and the keys that lead there.
        self.gradients: dict[int, object] = {}
        self.keys: dict[int, Path] = {}
        #: Whether any nest with the same containers, keys and types would be read in the same way.
        self.is_repeatable = True
        #: How many members were looked at, which says how nearly it fits.
        self.progress = 0
        self.error: TypeError | ValueError | None = None
        self._records = records
        self._options = options
        self._label = label
        try:
            self._member(shape, given, (), ())
        except (TypeError, ValueError) as error:
            self.error = error.with_traceback(None)

    def _member(self, shape: Shape, given: object, path: Path, keys: Path) -> None:
        if given is None:
            return
        is_named_params = isinstance(shape, dict) and "params" in shape
        if shapes.is_mapping(given) and "params" in given and not is_named_params:
            for key in given:
                if key != "params" and key not in self._options:
                    self._refuse_extra(given[key], (*path, key))
            self._member(shape, given["params"], path, (*keys, "params"))
        elif shape is None:
            self._refuse_extra(given, path)
        elif isinstance(shape, int):
            self._leaf(shape, given, path, keys)
        elif isinstance(shape, SequenceShape):
            self._sequence(shape, given, path, keys)
        else:
            self._dict(shape, given, path, keys)

    def _refuse_extra(self, given: object, path: Path) -> None:
        if (inner := _inner_path(given, path)) is not None:
            raise ValueError(f"{self._label} has a leaf {_place(inner)}, where no parameter is")

    def _refuse_missing(self, shape: Shape, path: Path) -> None:
        for inner, _ in shapes.leaves(shape, path):
            raise ValueError(
                f"{self._label} has no gradient {_place(inner)}; pass None there to leave that "
                "parameter alone"
            )

    def _wrong_kind(self, given: object, path: Path, wanted: str) -> TypeError:
        cure = "" if path else "; pass a nest of their shape, or (parameter, gradient) pairs"
        return TypeError(
            f"{self._label} has the type {type(given).__name__} {_place(path)}, where the "
            f"parameters have {wanted}{cure}"
        )

    def _leaf(self, index: int, given: object, path: Path, keys: Path) -> None:
        if shapes.is_mapping(given):
            self._refuse_extra(given, path)
            raise self._wrong_kind(given, path, "one array")
        if shapes.is_sequence(given):
            self.is_repeatable = False
        if not (devices.is_array(given) or type(given) is SparseRows or is_scipy_sparse(given)):
            self._check_numbers(index, given, path)
        if index in self.gradients:
            raise ValueError(
                f"parameter {self._records[index].key} has a second gradient {_place(path)}; pass "
                "their sum in one place, and None in the other"
            )
        self.gradients[index] = given
        self.keys[index] = keys
        self.progress += 1

    def _check_numbers(self, index: int, given: object, path: Path) -> None:
        """Tell a gradient that is written as lists from a deeper nest."""
        found, wanted = _shape_of_numbers(given), shape_of(self._records[index])
        if found is None and shapes.is_sequence(given):
            raise self._wrong_kind(given, path, "one array")
        if found not in (None, wanted):
            raise ValueError(
                f"{self._label} has shape {list(found or ())} {_place(path)}, which does not fit "
                f"{list(wanted)}"
            )

    def _sequence(self, shape: SequenceShape, given: object, path: Path, keys: Path) -> None:
        if not shapes.is_sequence(given):
            raise self._wrong_kind(given, path, "a list or tuple")
        fields, steps = shapes.fields_of(given), shape.steps()
        if fields and shape.fields and fields != shape.fields:
            raise ValueError(
                f"{self._label} has the fields {list(fields)} {_place(path)}, where the "
                f"parameters have {list(shape.fields)}"
            )
        self.progress += 1 + (len(given) == len(steps))
        for position in range(len(given), len(steps)):
            self._refuse_missing(shape.items[position], (*path, steps[position]))
        for position in range(len(steps), len(given)):
            self._refuse_extra(given[position], (*path, position))
        if len(given) != len(steps):
            raise ValueError(
                f"{self._label} has {len(given)} items {_place(path)}, where the parameters have "
                f"{len(steps)}"
            )
        for position, item in enumerate(given):
            self._member(shape.items[position], item, (*path, steps[position]), (*keys, position))

    def _dict(self, shape: Mapping[Hashable, Shape], given: object, path: Path, keys: Path) -> None:
        if shapes.is_sequence(given) and given and all(map(shapes.is_named, given)):
            named: Any = given
            self.is_repeatable = False
            if len(dict(named)) == len(given):
                given = dict(named)
        if not shapes.is_mapping(given):
            raise self._wrong_kind(given, path, "a dict")
        self.progress += 1
        for key, member in shape.items():
            if key not in given:
                self._refuse_missing(member, (*path, key))
        for key, item in given.items():
            self._member(shape.get(key), item, (*path, key), (*keys, key))
