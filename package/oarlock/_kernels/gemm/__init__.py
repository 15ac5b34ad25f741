"""The product of two matrices, in every float type and on every place."""

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices, lazy

_SYMMETRIC = 256  # from this size on, it pays to give BLAS only half of a symmetric product


def _for_blas(matrix: Array) -> Array:
    """Return a copy if BLAS cannot read the matrix, for then NumPy may use a scalar loop."""
    (rows, columns), (row_step, column_step) = matrix.shape, matrix.strides
    size = matrix.itemsize
    by_rows = column_step == size and row_step >= columns * size
    by_columns = row_step == size and column_step >= rows * size
    return matrix if by_rows or by_columns else matrix.copy()


def matmul(a: Array, b: Array) -> Array:
    """Return ``a @ b`` as a new C-ordered array.

    Both are 2-D, with one float type and one place, and with any strides. A 16-bit product is
    accumulated in float32 and rounded once. The caller silences NumPy's floating-point warnings.
    """
    # The kernels trust these, and read raw addresses.
    if a.shape[1] != len(b) or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")
    product: Array
    if type(a) is not np.ndarray and devices.place_of(a) != "cpu":
        product = lazy.module("_kernels.gemm.gpu").matmul(a, b)
    elif a.itemsize == 2:
        product = lazy.module("_kernels.gemm.cpu").stacked_matmul(a[None], b[None])[0]
    elif len(b) == 1:  # NumPy would take an outer product to a slow scalar loop
        product = np.multiply(a, b, order="C")
    elif a.flags.forc and b.flags.forc:
        product = a.dot(b)  # quicker to call than matmul, but it would copy a strided matrix
    else:
        product = _for_blas(a) @ _for_blas(b)
    return product


def stacked_matmul(a: Array, b: Array, *, symmetric: bool = False) -> Array:
    """Return the product of each pair of matrices in two stacks, none of them empty.

    The caller may know that the products are symmetric.
    """
    products: Array
    if type(a) is not np.ndarray:
        products = lazy.module("_kernels.gemm.gpu").stacked_matmul(a, b)
    elif a.itemsize == 2:
        products = lazy.module("_kernels.gemm.cpu").stacked_matmul(a, b, symmetric=symmetric)
    elif symmetric and a.shape[1] >= _SYMMETRIC:
        products = lazy.module("_kernels.gemm.symmetric").stacked_matmul(a, b, matmul)
    else:
        products = a @ b
    return products
