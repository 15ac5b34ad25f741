"""SciPy's sparse matrices and arrays as sparse rows. SciPy is never imported."""

import sys
from typing import Any, TypeAlias

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices
from oarlock.tensor._sparse import SparseRows

#: A matrix or array of ``scipy.sparse``, in any format.
ScipySparse: TypeAlias = Any
_BRANCHES = 16


def is_scipy_sparse(value: object) -> bool:
    """Say whether a value is a matrix or array of ``scipy.sparse``."""
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and bool(issparse(value))


def _filled(offsets: Array) -> Array:
    """Return the rows of a CSR matrix that hold entries, skipping ranges that have none."""
    height, span = len(offsets) - 1, _BRANCHES
    while span < height:
        span *= _BRANCHES
    starts = np.zeros(1, np.int64)
    while span > 1:
        span //= _BRANCHES
        edges = starts[:, None] + span * np.arange(_BRANCHES + 1)
        found = offsets.take(edges, mode="clip")
        starts = edges[:, :-1][found[:, 1:] > found[:, :-1]]
    return starts


def _compressed_rows(matrix: ScipySparse) -> tuple[Array, Array]:
    """Return the rows of a CSR or BSR matrix that hold entries, and their values."""
    block_height = matrix.blocksize[0] if matrix.format == "bsr" else 1
    blocks = _filled(matrix.indptr)
    rows = (blocks[:, None] * block_height + np.arange(block_height)).ravel()
    offsets = np.append(matrix.indptr[blocks], matrix.indptr[-1])
    shape = len(rows), matrix.shape[1]
    return rows, type(matrix)((matrix.data, matrix.indices, offsets), shape=shape).toarray()


def _coordinate_rows(matrix: ScipySparse) -> tuple[Array, Array]:
    """Return the rows of a COO array that hold entries, and their values."""
    first, *others = matrix.coords
    starts = np.flatnonzero(np.diff(first, prepend=-1))  # only each run of one row is sorted
    rows, places = np.unique(first[starts], return_inverse=True)
    places = places.repeat(np.diff(starts, append=len(first)))
    shape = len(rows), *matrix.shape[1:]
    return rows, type(matrix)((matrix.data, (places, *others)), shape=shape).toarray()


def rows_of(label: str, matrix: ScipySparse, shape: tuple[int, ...], place: str) -> SparseRows:
    """Return the rows that hold stored entries, of a gradient that must have some shape."""
    if matrix.shape != shape:
        raise ValueError(
            f"{label} has shape {list(matrix.shape)}, which does not fit {list(shape)}"
        )
    if not matrix.nnz:
        rows, values = np.zeros(0, np.int64), np.zeros((0, *shape[1:]), matrix.dtype)
    elif matrix.format in ("csr", "bsr") and matrix.ndim == 2:
        rows, values = _compressed_rows(matrix)
    else:
        rows, values = _coordinate_rows(matrix.tocoo())
    if values.dtype.kind in "biu":
        values = values.astype(np.float64)
    return SparseRows(rows, devices.move(values, place))
