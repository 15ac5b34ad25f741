"""Iterators with a state of their own, which torchdata's loader saves beside the sampler's.

The sampler's state is not enough for it. That loader reads past the last index to fill a batch,
and a trainer may call ``set_epoch`` after the workers have begun a pass.
"""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from oarlock import _checks
from oarlock.io import _trainers

if TYPE_CHECKING:
    from oarlock.io._base import EpochPass, Seekable


class Cursor:
    """Where one iterator stands. It gives no more once fewer than ``least`` indices are left."""

    #: The iterator's pass, once that has begun.
    run: "EpochPass | None" = None
    #: Whether it was loaded from an iterator that had ended, and so gives nothing.
    is_exhausted = False

    def __init__(self, sampler: "Seekable", least: int = 1) -> None:
        self._sampler = sampler
        self._least = least

    def state(self) -> dict[str, object]:
        """Return the place in the pass, or else the place at which the next one starts."""
        sampler = self._sampler
        run = self.run
        if run is not None and not run.ended:
            return {"place": sampler._describe(run.epoch, run.position, run), "ended": False}
        sampler._follow_global_seed()
        start = sampler._next if run is None else max(sampler._next, (run.epoch + 1, 0))
        ended = self.is_exhausted or run is not None
        return {"place": sampler._describe(*start, None), "ended": ended}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go to a saved place, before the pass begins."""
        _checks.state(state, ("place", "ended"), "an iterator's state_dict()")
        sampler = self._sampler
        sampler._load(state["place"])
        epoch, position = sampler._next
        if _trainers.starting_epoch() is None:
            self.is_exhausted = state["ended"]
        elif position and sampler._size() - position < self._least:
            sampler._next = (epoch + 1, 0)  # Lightning would count an empty pass as an epoch


class _Stateful:
    cursor: Cursor

    def state_dict(self) -> dict[str, object]:
        return self.cursor.state()

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        self.cursor.load(state_dict)


# These inherit a `__next__` written in C, so the state costs nothing for each item.
class IndexIterator(_Stateful, itertools.chain):  # type: ignore[type-arg]
    """The indices of one pass."""


class BatchIterator(_Stateful, map):  # type: ignore[type-arg]
    """The batches of one pass."""
