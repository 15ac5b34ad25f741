"""What a sampler's order depends on beside its seed and epoch, for its state to record."""

import functools
import zlib

import numpy as np

from oarlock._dtypes import Array


def _canonical(values: Array | range) -> bytes | memoryview:
    """Return the same bytes for equal indices in any container, and for weights at any scale."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "f":
        scaled: Array = values / values.max()
        return scaled.astype("<f4").data  # the last bits may differ between machines
    if isinstance(values, np.ndarray) and len(values) > 2:
        steps = np.diff(values)
        if (steps != steps[0]).any():
            return values.astype("<i8", copy=False).data
    return repr([int(value) for value in values[:2]]).encode()  # evenly spaced, as in a range


class Source:
    """The options of an order, and the read-only indices or weights that it is made from."""

    def __init__(self, *options: "int | Source", values: Array | range = range(0)) -> None:
        self._options = (*options, len(values))
        self._values = values

    @functools.cached_property
    def checksum(self) -> int:
        """A number that differs for another order. It costs a pass over the values, once."""
        options = [each.checksum if isinstance(each, Source) else each for each in self._options]
        return zlib.crc32(_canonical(self._values), zlib.crc32(repr(options).encode()))
