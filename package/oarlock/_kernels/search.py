"""Binary search in raw memory."""

import numpy as np

from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load


@scalar
def count_up_to(numbers: int, count: int, stride: int, value: int) -> int:
    """Return how many of some sorted int64, ``stride`` words apart, are at most ``value``."""
    first, last = 0, count
    while first < last:
        middle = (first + last) >> 1
        if load(numbers, middle * stride, np.int64) <= value:
            first = middle + 1
        else:
            last = middle
    return first
