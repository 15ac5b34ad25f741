"""Which 16-bit weights more than one optimizer updates.

An optimizer takes a change of a weight for an overwrite, and drops what its master copy had
gathered. Two optimizers of one weight would do so to each other, and lose every small update.
"""

import threading
import weakref
from typing import Any

import numpy as np

from oarlock._runtime import layout

_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()
_lock = threading.Lock()


class Claim:
    """The memory of one optimizer's 16-bit weights."""

    def __init__(self) -> None:
        #: The positions of the weights that another optimizer has too.
        self.shared: frozenset[int] = frozenset()
        self._positions = np.zeros(0, np.int64)
        self._spans = self._extents = np.zeros((0, 2), np.int64)
        self._low = self._high = 0
        self._rivals: weakref.WeakKeyDictionary[Claim, frozenset[int]] = weakref.WeakKeyDictionary()

    def __del__(self) -> None:
        self._withdraw()

    def _withdraw(self) -> None:
        for other in list(self._rivals):
            other._rivals.pop(self, None)
            other._gather()
        self._rivals.clear()
        self._gather()

    def _gather(self) -> None:
        self.shared = frozenset[int]().union(*self._rivals.values())

    def update(self, arrays: list[Any]) -> None:
        """Note where the weights now lie, and tell any other optimizer that has some of them."""
        narrow = {i: array for i, array in enumerate(arrays) if array.itemsize == 2 and array.size}
        if not narrow and not self._high:
            return
        with _lock:
            self._withdraw()
            self._positions = np.array(list(narrow), np.int64)
            self._spans = np.array([*map(layout.extent, narrow.values())], np.int64).reshape(-1, 2)
            self._extents = layout.extents(list(narrow.values()))
            self._low = int(self._spans.min()) if narrow else 0
            self._high = int(self._spans.max(initial=0))
            for other in _claims:
                if other._low < self._high and self._low < other._high and other is not self:
                    self._share_with(other)
                    other._share_with(self)
            _claims.add(self)

    def _share_with(self, other: "Claim") -> None:
        overlapping = layout.touching(other._extents, self._spans[:, 0], self._spans[:, 1])
        self._rivals[other] = frozenset(self._positions[overlapping].tolist())
        self._gather()
