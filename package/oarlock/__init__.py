"""Fused optimizers, the ``matmul_with_flatten`` operator and samplers, compiled by Numba."""

from oarlock._backend.pool import get_num_threads, set_num_threads
from oarlock._dtypes import bfloat16 as bfloat16
from oarlock._dtypes import float16 as float16
from oarlock._dtypes import float32 as float32
from oarlock._dtypes import float64 as float64
from oarlock._dtypes import int32 as int32
from oarlock._dtypes import int64 as int64

__version__ = "0.1.0"

__all__ = [
    "get_num_threads",
    "set_num_threads",
]
