"""Rules whose direction is transformed as a whole tensor, as Muon's is.

A transform is Python code that allocates, so it can fail. Every direction is therefore transformed
before any parameter is written, and the results are held until then.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array
from oarlock._engine.description import Entry
from oarlock._engine.state import allocate, order_of
from oarlock._runtime import devices, layout

#: Runs one pass over some rows.
Sweep = Callable[[list[int]], object]


def batch_key(entry: Entry) -> Hashable:
    """Return what the parameters that are transformed in one call must share."""
    array = entry.array
    return entry.transform and (entry.transform, array.shape, array.dtype, order_of(entry))


def direction_bytes(entry: Entry) -> int:
    """Return the size of a parameter's direction."""
    return int(entry.array.size * COMPUTE[entry.array.dtype].itemsize)


class Transforms:
    """The transforms of one step, whose batches of rows take turns in one block of memory."""

    def __init__(
        self, entries: list[Entry], table: Array, batches: list[list[int]], place: str
    ) -> None:
        self._entries = entries
        self._batches = batches
        self._place = place
        #: For each batch so far, its part of the memory and what to put there.
        self._results: list[tuple[Any, Any]] = []
        sizes = [direction_bytes(entries[rows[0]]) for rows in batches]
        largest = max(map(operator.mul, map(len, batches), sizes), default=0)
        if place == "cpu":
            self._scratch = allocate([largest], np.dtype(np.uint8), [0], place)
        else:
            self._scratch = devices.empty(largest, np.dtype(np.uint8), place)
        start, addresses = devices.address(self._scratch), table["direction"]
        for rows, size in zip(batches, sizes, strict=True):
            for position, row in enumerate(rows):
                addresses[row] = start + position * size

    def _directions(self, rows: list[int]) -> Any:
        """Return a batch's part of the memory, as a stack of arrays in the parameters' shape."""
        entry = self._entries[rows[0]]
        order, real = order_of(entry), COMPUTE[entry.array.dtype]
        stack = self._scratch[: len(rows) * direction_bytes(entry)].view(real)
        stack = stack.reshape(len(rows), *(entry.array.shape[axis] for axis in order))
        return stack.transpose(0, *(axis + 1 for axis in layout.inverse(order)))

    def compute(self, write_directions: Sweep) -> None:
        """Transform each batch. No parameter or state is written."""
        for rows in self._batches:
            entry = self._entries[rows[0]]
            assert entry.transform is not None
            write_directions(rows)
            directions = self._directions(rows)
            stack = devices.move(directions, devices.place_of(entry.array))
            result = entry.transform(stack if stack.flags.c_contiguous else stack.copy())
            self._results.append((directions, devices.move(result, self._place)))

    def apply(self, update: Sweep) -> None:
        """Update each batch from its result."""
        for rows, (directions, result) in zip(self._batches, self._results, strict=True):
            directions[...] = result
            update(rows)
