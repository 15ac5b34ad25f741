"""All that an operation may record, under one name. Importing it loads Numba."""

from oarlock._kernels.gemm.vectors import HAS_FMA
from oarlock._kernels.operations.copies import concatenate, copy, reshape, scattered
from oarlock._kernels.operations.entropy import entropy, entropy_gradient
from oarlock._kernels.operations.lookups import add_rows, take_rows
from oarlock._kernels.operations.maps import cast, elementwise
from oarlock._kernels.operations.products import product
from oarlock._kernels.operations.routines import record
from oarlock._kernels.operations.softmax import (
    log_softmax,
    log_softmax_gradient,
    softmax,
    softmax_gradient,
)
from oarlock._kernels.operations.sums import divided, total

__all__ = [
    "HAS_FMA",
    "add_rows",
    "cast",
    "concatenate",
    "copy",
    "divided",
    "elementwise",
    "entropy",
    "entropy_gradient",
    "log_softmax",
    "log_softmax_gradient",
    "product",
    "record",
    "reshape",
    "scattered",
    "softmax",
    "softmax_gradient",
    "take_rows",
    "total",
]
