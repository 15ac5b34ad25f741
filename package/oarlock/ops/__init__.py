"""The operations on tensors. Importing them also gives Tensor its operators and methods."""

from oarlock.ops import _index as _index
from oarlock.ops._create import arange, full, ones, to_tensor, zeros
from oarlock.ops._elementwise import abs, exp, log, sqrt, tanh
from oarlock.ops._matmul import matmul, matmul_with_flatten
from oarlock.ops._random import rand, randint, randn, randperm, uniform
from oarlock.ops._reduce import mean, sum
from oarlock.ops._shape import cast, concat, reshape, transpose

__all__ = [
    "abs",
    "arange",
    "cast",
    "concat",
    "exp",
    "full",
    "log",
    "matmul",
    "matmul_with_flatten",
    "mean",
    "ones",
    "rand",
    "randint",
    "randn",
    "randperm",
    "reshape",
    "sqrt",
    "sum",
    "tanh",
    "to_tensor",
    "transpose",
    "uniform",
    "zeros",
]
