"""Which 16-bit weights more than one optimizer updates.

An optimizer takes a change of a weight for an overwrite, and drops what its master copy had
gathered. Two optimizers of one weight would do so to each other, and lose every small update.
"""

import math
import threading
import weakref
from collections.abc import Hashable, Mapping

from oarlock._dtypes import Array
from oarlock._runtime import layout, overlap

_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()
_lock = threading.Lock()


class Claim:
    """The memory of one optimizer's 16-bit weights."""

    def __init__(self) -> None:
        #: The indices of the weights that another optimizer has too.
        self.shared: frozenset[Hashable] = frozenset()
        self._extents = overlap.Extents()
        #: All the weights that it has ever had lie between these addresses.
        self._low: float = math.inf
        self._high = 0
        #: By the ``id`` of each other claim that it meets: that claim, and the indices that do.
        self._rivals: dict[int, tuple[weakref.ref[Claim], list[Hashable]]] = {}

    def __del__(self) -> None:
        self._withdraw()

    def _withdraw(self) -> None:
        rivals, self._rivals = self._rivals, {}
        for reference, _ in rivals.values():
            if other := reference():
                other._rivals.pop(id(self), None)
                other._gather()
        self._gather()

    def _gather(self) -> None:
        rivals = list(self._rivals.values())
        self.shared = frozenset(index for _, indices in rivals for index in indices)

    def update(self, arrays: Mapping[int, Array]) -> None:
        """Note where some weights now lie, and tell any other optimizer that has some of them."""
        with _lock:
            for index, array in arrays.items():
                narrow = array.itemsize == 2 and array.size
                self._extents.set(index, array if narrow else None)
                if narrow:
                    low, high = layout.extent(array)
                    self._low = min(self._low, low)
                    self._high = max(self._high, high)
            if not self._high:
                return
            self._withdraw()
            for other in _claims:
                if other._low < self._high and self._low < other._high and other is not self:
                    self._share_with(other)
                    other._share_with(self)
            _claims.add(self)

    def _share_with(self, other: "Claim") -> None:
        self._rivals[id(other)] = weakref.ref(other), self._extents.meeting(other._extents)
        self._gather()
