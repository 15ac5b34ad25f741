"""Telling whether a dict of dicts still holds the same objects, without touching those objects.

Python would change the reference count of each, which is a cache miss after a backward pass.
"""

import itertools

import numpy as np
from numba import types

from oarlock._runtime import devices
from oarlock._runtime.compiler import kernel
from oarlock._runtime.memory import load, stack, store
from oarlock._runtime.structs import WORD

_next = types.ExternalFunction("PyDict_Next", types.int32(*[types.int64] * 4))


@kernel(nogil=False, _nrt=False)
def _matches(outer: int, ids: int, count: int) -> bool:
    """Compare ids in the order of `Snapshot`. An inner dict is read only once it is recognized."""
    words = stack(32)
    outer_cursor, inner_cursor, key, value = words, words + WORD, words + 2 * WORD, words + 3 * WORD
    store(outer_cursor, 0, np.int64(0))
    at = 0
    while _next(outer, outer_cursor, key, value):
        inner = load(value, 0, np.int64)
        if at + 2 > count or load(key, 0, np.int64) != load(ids, at, np.int64):
            return False
        if inner != load(ids, at + 1, np.int64):
            return False
        at += 2
        store(inner_cursor, 0, np.int64(0))
        while _next(inner, inner_cursor, key, value):
            if at == count or load(value, 0, np.int64) != load(ids, at, np.int64):
                return False
            at += 1
    return at == count


class Snapshot:
    """The keys of a dict, the dicts that are its values, and their values. It keeps them alive."""

    def __init__(self, outer: dict[object, dict[str, object]]) -> None:
        self.outer = outer
        items = ((key, inner, *dict.values(inner)) for key, inner in dict.items(outer))
        self._objects = list(itertools.chain.from_iterable(items))
        self._ids = np.array(list(map(id, self._objects)), np.int64)
        self._arguments = id(outer), devices.address(self._ids), len(self._ids)

    def is_current(self) -> bool:
        """Say whether the dict is as it was."""
        return _matches(*self._arguments)
