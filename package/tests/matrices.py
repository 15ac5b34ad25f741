"""Operands and references for the tests of the matrix product, on any place."""

import ml_dtypes
import numpy as np

from oarlock._dtypes import COMPUTE, bfloat16, float16, float32, float64

HALVES = [float16, bfloat16]
FLOATS = [float64, float32, *HALVES]

#: Each gives a matrix's values in another memory layout; ``put`` moves fresh memory to its place.
LAYOUTS = {
    "rows": lambda x, put: put(x.copy()),
    "columns": lambda x, put: put(x.T.copy()).T,
    "reversed": lambda x, put: put(x[::-1, ::-1].copy())[::-1, ::-1],
    "upside_down": lambda x, put: put(x[::-1].copy())[::-1],
    "spaced": lambda x, put: put(x.repeat(2, 0).repeat(3, 1))[::2, ::3],
    "rows_among_nans": lambda x, put: put(framed(x))[1:-1, 1:-1],
    "columns_among_nans": lambda x, put: put(framed(x.T))[1:-1, 1:-1].T,
}


def framed(x):
    frame = np.full((x.shape[0] + 2, x.shape[1] + 2), np.nan, x.dtype)
    frame[1:-1, 1:-1] = x
    return frame


def integers(rows, inner, columns, dtype):
    """Return operands whose sums are exact in float32, so that one result alone is right."""
    rng = np.random.default_rng([rows, inner, columns])
    return [rng.integers(-9, 10, s).astype(dtype) for s in [(rows, inner), (inner, columns)]]


def normals(rows, inner, columns, dtype):
    rng = np.random.default_rng([rows, inner, columns])
    return [rng.standard_normal(s).astype(dtype) for s in [(rows, inner), (inner, columns)]]


def reference(a, b):
    with np.errstate(all="ignore"):
        return np.einsum("ik,kj->ij", a.astype(float64), b.astype(float64))


def assert_exact(product, a, b):
    """Assert that ``product`` is the true product, rounded once."""
    with np.errstate(all="ignore"):
        expected = reference(a, b).astype(a.dtype)
    assert product.dtype == a.dtype
    assert product.flags.c_contiguous
    np.testing.assert_array_equal(product.astype(float64), expected.astype(float64), strict=True)


def assert_close(product, a, b):
    """Assert an error of at most one rounding beyond that of a sum in the computing type."""
    expected, info = reference(a, b), ml_dtypes.finfo(a.dtype)
    summing = np.finfo(COMPUTE[a.dtype]).eps * len(b) ** 0.5 * reference(abs(a), abs(b))
    rounding = float(info.eps) / 2 * np.maximum(abs(expected), float(info.smallest_normal))
    assert (abs(product.astype(float64) - expected) <= summing + rounding).all()
