"""Parameters and gradients as nests of dicts, lists and tuples."""

import contextlib
import inspect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from oarlock._runtime import devices
from oarlock.optimizer._machinery.nests import shapes
from oarlock.optimizer._machinery.nests.matching import Match, shape_of
from oarlock.optimizer._machinery.nests.outline import Outline
from oarlock.optimizer._machinery.nests.shapes import SequenceShape, Shape
from oarlock.optimizer._machinery.parameters import NO_PARAMETERS, Arranged, ParameterList
from oarlock.tensor._scipy import is_scipy_sparse

#: Each is a parameter and its gradient, of the kinds that the optimizer was given.
Pairs = list[tuple[Any, Any]]


class KnownPairs(Pairs):
    """Pairs that the optimizer made itself, which no nest can be mistaken for."""


class Addition(NamedTuple):
    """What one call adds to a `Nest`."""

    #: The shape of each group.
    parts: list[Shape]
    #: Whether the groups came in a list.
    is_listed: bool
    #: The options that they set.
    options: set[Hashable]


def _is_couple(value: object) -> bool:
    return shapes.is_sequence(value) and len(value) == 2


def _has_only_couples(shape: Shape) -> bool:
    items = shape.items if isinstance(shape, SequenceShape) and shape.items else [None]
    return all(isinstance(item, SequenceShape) and len(item.items) == 2 for item in items)


def _fit(gradients: Iterable[tuple[int | None, Any]], parameters: ParameterList) -> bool:
    """Say whether each index is a parameter's, and each dense gradient has that one's shape."""
    return all(
        index is not None
        and (not devices.is_array(each) or tuple(each.shape) == shape_of(parameters.records[index]))
        for index, each in gradients
    )


def _is_dict_or_leaf(value: object) -> bool:
    return shapes.is_mapping(value) or devices.is_array(value) or is_scipy_sparse(value)


def _listed(pairs: Iterator[Any], label: str) -> Pairs:
    unstarted = inspect.isgenerator(pairs) and pairs.gi_frame is not None
    result = list(pairs)
    if not result and not unstarted:
        raise ValueError(
            f"{label} is an iterator that has been used up; make it anew for each step"
        )
    return result


class Nest:
    """How an optimizer's parameters were given, and so how their gradients may be.

    With several groups, gradients come in a list with one nest for each group, or in the one
    nest that the groups make when they are laid over each other or joined end to end.
    """

    def __init__(self) -> None:
        self.parts: list[Shape] = []
        #: How many items the parts have when they are joined end to end.
        self.length = 0
        self._is_listed = False
        self._options: set[Hashable] = set()
        #: Whether a nest of gradients could look like a list of pairs, as ``[(w, b)]`` does.
        self._has_couples = False
        self._outline: Outline | None = None

    @classmethod
    def flat(cls, count: int) -> "Nest":
        """Return the nest of one list of parameters."""
        nest = cls()
        if count:
            nest.extend(Addition([SequenceShape(list(range(count)))], False, set()))
        return nest

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_outline": None}  # it holds types, which may be local or private

    def extend(self, addition: Addition) -> None:
        """Add the groups of new parameters."""
        self.parts += addition.parts
        self.length += sum(len(shapes.items_of(part)) for part in addition.parts)
        self._is_listed |= addition.is_listed
        self._options |= addition.options
        self._has_couples |= any(map(_has_only_couples, addition.parts))
        self._outline = None

    def _wholes(self) -> list[Shape]:
        """Return each single nest that the groups make up."""
        wholes: list[Shape] = []
        with contextlib.suppress(shapes.Clash):
            wholes.append(shapes.overlaid(self.parts))
        if len(self.parts) > 1:
            wholes.append(
                SequenceShape([item for part in self.parts for item in shapes.items_of(part)])
            )
        return wholes

    def _shapes(self) -> list[Shape]:
        """Return each shape that a nest of gradients may have."""
        by_group = self._is_listed or len(self.parts) > 1
        return self._wholes() + ([SequenceShape(self.parts)] if by_group else [])

    def read(self, given: Any, parameters: ParameterList, label: str) -> Pairs | Arranged:
        """Return the pairs in an argument that errors call ``label``, or else its nest's leaves."""
        if type(given) is list and given and type(first := given[0]) is tuple and first:
            is_surely_pairs = id(first[0]) in parameters.by_id and not self._has_couples
            if is_surely_pairs:
                return given
        if hasattr(given, "__next__"):
            return _listed(given, label)
        if shapes.is_sequence(given):
            if self._holds_pairs(given, parameters, label):
                return list(given)  # type: ignore[arg-type]
        elif isinstance(given, Iterable) and not _is_dict_or_leaf(given):
            return list(given)
        outline = self._outline
        if outline and (gradients := outline.gradients_in(given)) is not None:
            return Arranged(outline.chosen, gradients)
        return self._matched(given, parameters, label)

    def _holds_pairs(self, given: Sequence[Any], parameters: ParameterList, label: str) -> bool:
        """Tell a list of pairs from a nest, and refuse one that could be either."""
        if not given or not self.parts or type(given) is KnownPairs:
            return True
        if len(given) == 2 and parameters.index_of(given[0]) is not None:
            raise TypeError(
                f"{label} starts with a parameter, like one pair; pass a list of (parameter, "
                "gradient) pairs, or a copy of a gradient that is the parameter itself"
            )
        if not (shapes.is_sequence(given[0]) and given[0] and devices.is_array(given[0][0])):
            return False
        if parameters.index_of(given[0][0]) is None:
            return _is_couple(given[0]) and not self._may_be_nest(given)
        wholes = self._wholes() if self._has_couples else []
        matches = [self._match(shape, given, parameters, label) for shape in wholes]
        readings = [match.gradients.items() for match in matches if match.error is None]
        if not any(_fit(reading, parameters) for reading in readings):
            return True
        pairs = [(parameters.index_of(each[0]), each[1]) for each in given if _is_couple(each)]
        if len(pairs) < len(given) or not _fit(pairs, parameters):
            return False
        raise ValueError(
            f"{label} could be (parameter, gradient) pairs or a nest of gradients; pass pairs as "
            "an iterator, such as zip(parameters, gradients), or a copy of a gradient that is the "
            "parameter itself"
        )

    def _may_be_nest(self, given: Sequence[object]) -> bool:
        """Say whether couples that start with no parameter are a nest, and not pairs of copies."""
        first = self.parts[0]
        if not (isinstance(first, SequenceShape) and first.items):
            return False
        is_first_group = len(first.items) == 2 and first.is_list == isinstance(given[0], list)
        return is_first_group or isinstance(first.items[0], SequenceShape)

    def _match(self, shape: Shape, given: object, parameters: ParameterList, label: str) -> Match:
        return Match(shape, given, parameters.records, self._options, label)

    def _matched(self, given: object, parameters: ParameterList, label: str) -> Arranged:
        """Read a nest leaf by leaf, and note its outline for the next time."""
        if not self.parts:
            raise ValueError(NO_PARAMETERS)
        if given is None:
            raise TypeError(f"{label} must be a nest or (parameter, gradient) pairs, not None")
        matches = [self._match(shape, given, parameters, label) for shape in self._shapes()]
        match = max(matches, key=lambda each: (each.error is None, each.progress))
        if match.error:
            raise match.error
        if any(each.error is None and each.keys != match.keys for each in matches):
            raise ValueError(
                f"{label} fits the parameter groups in two ways; pass a list that has a dict "
                "{'params': gradients} for each group"
            )
        if match.is_repeatable:
            outline = Outline(given, match.keys, len(parameters.records))
            self._outline = outline if outline.is_safe else None
        chosen = sorted(match.gradients)
        return Arranged(chosen, [match.gradients[index] for index in chosen])
