"""Finding out, quickly, which of a step's gradients on a GPU need more than a new address."""

import operator
from typing import Any

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine.cpu_scan import touches
from oarlock._engine.element import row_at
from oarlock._runtime.compiler import kernel
from oarlock._runtime.exchange import DeviceWindow
from oarlock._runtime.memory import load, store

#: All of an array but its address, read in one native call.
signature_of = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
_OTHER = "not a dense array on a GPU"
#: In place of an address: this gradient must be looked at in Python.
STALE = -1
#: What `point_rows` found, as bits.
SOME_STALE, OTHER_ROWS = 1, 2


class GradientWatch:
    """Remembers the signature with which each row's gradient was last used in place."""

    def __init__(self, array_type: type, count: int) -> None:
        self._types = array_type, DeviceWindow
        self._trusted: list[Any] = [None] * count
        #: The signatures of the last step, if all were trusted.
        self._signatures: list[Any] | None = None
        #: Its gradients too, if they were windows. Those own nothing, and keep their signatures.
        self._windows: list[Any] | None = None
        self._present = np.zeros(count, np.int64)
        self._window_addresses = self._present

    def addresses(self, gradients: list[Any]) -> Array:
        """Return the address of each gradient, 0 for None, and `STALE` if it is not trusted."""
        if self._windows and all(map(operator.is_, gradients, self._windows)):
            return self._window_addresses * self._present
        types = self._types
        found = np.array([each.data.ptr if type(each) in types else 0 for each in gradients], "i8")
        signatures = [
            signature_of(each) if type(each) in types else None if each is None else _OTHER
            for each in gradients
        ]
        self._windows = None
        if signatures != self._signatures:
            pairs = enumerate(zip(signatures, self._trusted, strict=True))
            stale = [index for index, (new, trusted) in pairs if new not in (None, trusted)]
            found[stale] = STALE
            self._signatures = None if stale else signatures
        first = next((each for each in gradients if each is not None), None)
        only_windows = type(first) is DeviceWindow and types[0] not in map(type, gradients)
        if only_windows and self._signatures:
            self._windows, self._present = gradients.copy(), np.sign(found)
            self._window_addresses = first.addresses  # type: ignore[union-attr]
        return found

    def trust(self, index: int, gradient: Any) -> None:
        """Let later gradients like this one through; None lets none through."""
        self._trusted[index] = None if gradient is None else signature_of(gradient)
        self._signatures = self._windows = None


@kernel(_nrt=False)  # type: ignore[untyped-decorator]
def point_rows(table: int, count: int, addresses: int, extents: int, extent_count: int) -> int:
    """Give each row its address, or mark that `STALE` if it is misaligned or in a parameter."""
    found = 0
    for index in range(count):
        row, address = row_at(table, index), load(addresses, index, np.int64)
        if address > 0 and address != row.grad:
            end = address + row.length * row.grad_bytes
            if address % row.grad_bytes or touches(extents, extent_count, address, end):
                address = STALE
                store(addresses, index, np.int64(STALE))
        if address == STALE:
            found |= SOME_STALE
            address = 0
        if (address == 0) != (row.grad == 0):
            found |= OTHER_ROWS
        row.grad = address
    return found
