"""A product that is known to be symmetric, of which BLAS computes only the upper strips."""

from collections.abc import Callable

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices, recycling
from oarlock._runtime.compiler import kernel
from oarlock._runtime.memory import load, store

_STRIP = 128
_BLOCK = 8  # few enough rows to stay cached when they all fall on one set


@kernel
def _place(product: int, size: int, top: int, strip: int, height: int, like: Array) -> None:
    """Copy a strip into the product, and its mirror image below. NumPy is slow to transpose."""
    width, kind = size - top, like.dtype.type
    for row in range(height):
        for column in range(width):
            value = load(strip, row * width + column, kind)
            store(product, (top + row) * size + top + column, value)
    # Only the last strip is short, and it has no image.
    for first in range(0, height, _BLOCK):
        for column in range(height, width):
            for row in range(first, first + _BLOCK):
                value = load(strip, row * width + column, kind)
                store(product, (top + column) * size + top + row, value)


def stacked_matmul(a: Array, b: Array, multiply_strip: Callable[[Array, Array], Array]) -> Array:
    """Return ``a @ b``, for two stacks of matrices."""
    count, size, _ = a.shape
    products, like = recycling.empty((count, size, size), a.dtype), np.empty(0, f"u{a.itemsize}")
    for left, right, product in zip(a, b, products, strict=True):
        for top in range(0, size, _STRIP):
            strip = multiply_strip(left[top : top + _STRIP], right[:, top:])
            _place(devices.address(product), size, top, devices.address(strip), len(strip), like)
    return products
