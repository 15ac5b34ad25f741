"""The product of two matrices, in every float type and on every place."""

from typing import Any

import numpy as np

from oarlock._backend import devices
from oarlock._dtypes import float32


def matmul(a: Any, b: Any) -> Any:
    """Return ``a @ b`` as a new C-ordered array.

    Both are 2-D, with one float type and one place, and with any strides. A 16-bit product is
    accumulated in float32 and rounded once.
    """
    if a.itemsize > 2:
        return a @ b
    with np.errstate(all="ignore"):
        product = (a.astype(float32) @ b.astype(float32)).astype(a.dtype)
    return devices.mark(product, devices.place_of(a))
