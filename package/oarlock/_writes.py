"""When each block of memory was last written in place, so that backward can refuse stale inputs.

Time is a counter that every in-place write advances. A stamp belongs to the array that owns the
memory, so a write through one view, Tensor or bare array is seen through all the others.
"""

import itertools
import weakref
from collections.abc import Iterable

from oarlock._dtypes import Array


class Stamp:
    """The time of the latest write to one block of memory."""

    __slots__ = ("time",)

    def __init__(self) -> None:
        self.time = 0


_clock = itertools.count(1)
_stamps: dict[int, Stamp] = {}

#: The latest write to any memory. Read ``latest.time`` when saving an array for later.
latest = Stamp()


def owner_of(array: Array) -> Array:
    """Return the array of which this one, and every other view of its memory, is a view."""
    while (base := array.base) is not None and hasattr(base, "strides") and hasattr(base, "base"):
        array = base
    return array


def stamp_of(array: Array) -> Stamp:
    """Return the stamp of the memory that ``array`` views."""
    owner = owner_of(array)
    key = id(owner)
    if key not in _stamps:
        weakref.finalize(owner, _stamps.pop, key, None)
    return _stamps.setdefault(key, Stamp())


def record(stamps: Iterable[Stamp]) -> None:
    """Note that the memory behind each stamp is being written."""
    latest.time = time = next(_clock)
    for stamp in stamps:
        stamp.time = time


def written_since(array: Array, time: int) -> bool:
    """Say whether the memory of ``array`` was written after ``latest.time`` read ``time``."""
    if latest.time == time:
        return False
    stamp = _stamps.get(id(owner_of(array)))
    return stamp is not None and stamp.time > time
