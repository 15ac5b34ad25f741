"""What ``oarlock.torch`` and ``oarlock.paddle`` share in reading their framework's groups."""

import itertools
import math
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from oarlock._engine.record import Arguments
from oarlock.optimizer._machinery.checks import Check

#: One parameter group: its ``params`` and its options.
ParamGroup = dict[str, Any]
#: For a key of a group, the arguments of the Oarlock optimizer that it stands for.
Renames = Mapping[str, tuple[str, ...]]


def current_value(value: Any) -> object:
    """Return a value as it is now, which an edit in place of a tensor or a list does not change."""
    if hasattr(value, "shape"):
        if (size := math.prod(value.shape)) != 1:
            raise ValueError(f"an option that is a tensor must have one element, not {size}")
        return value.item()
    return tuple(map(current_value, value)) if isinstance(value, tuple | list) else value


def members(groups: Iterable[ParamGroup]) -> Iterator[Any]:
    """Go through the ``params`` of all groups."""
    return itertools.chain.from_iterable(group["params"] for group in groups)


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    """Say whether two lists hold the very same objects. Tensors compare by value under ``==``."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def checked_arguments(
    keys: Mapping[str, object], names: Renames, checks: Mapping[str, Check]
) -> Arguments:
    """Return the arguments that some keys stand for. Keys that ``names`` lacks are left out."""
    found: Arguments = {}
    for key, value in keys.items():
        if key not in names:
            continue
        meant = names[key]
        values = current_value(value if len(meant) > 1 else (value,))
        if not isinstance(values, tuple) or len(values) != len(meant):
            raise TypeError(f"{key} must be {len(meant)} numbers, not {reprlib.repr(value)}")
        for name, each in zip(meant, values, strict=True):
            found[name] = checks[name](name if len(meant) > 1 else key, each)
    return found
