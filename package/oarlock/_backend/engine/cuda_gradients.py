"""Finding out, quickly, which of a step's gradients on a GPU need more than a new address."""

import operator
from typing import Any

from oarlock._backend.exchange import DeviceWindow

#: All of an array but its address, read in one native call.
signature_of = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
_OTHER = "not a dense array on a GPU"


class GradientWatch:
    """Remembers the signature with which each row's gradient was last used in place."""

    def __init__(self, array_type: type, count: int) -> None:
        self._types = array_type, DeviceWindow
        self._trusted: list[Any] = [None] * count
        #: The signatures of the last step, if all were trusted.
        self._last: list[Any] | None = None

    def read(self, gradients: list[Any]) -> tuple[list[int], list[int]]:
        """Return each gradient's address or 0, and the rows whose signature is not trusted."""
        types = self._types
        addresses = [each.data.ptr if type(each) in types else 0 for each in gradients]
        signatures = [
            signature_of(each) if type(each) in types else None if each is None else _OTHER
            for each in gradients
        ]
        if signatures == self._last:
            return addresses, []
        pairs = enumerate(zip(signatures, self._trusted, strict=True))
        stale = [index for index, (found, trusted) in pairs if found not in (None, trusted)]
        self._last = None if stale else signatures
        return addresses, stale

    def trust(self, index: int, gradient: Any) -> None:
        """Let later gradients like this one through; None lets none through."""
        self._trusted[index] = None if gradient is None else signature_of(gradient)
        self._last = None
