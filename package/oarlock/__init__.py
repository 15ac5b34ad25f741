"""Fused optimizers, the ``matmul_with_flatten`` operator and samplers, compiled by Numba."""

import typing as _typing

from oarlock import ir as ir
from oarlock import nn as nn
from oarlock import regularizer as regularizer
from oarlock import static as static
from oarlock._dtypes import bfloat16 as bfloat16
from oarlock._dtypes import float16 as float16
from oarlock._dtypes import float32 as float32
from oarlock._dtypes import float64 as float64
from oarlock._dtypes import int32 as int32
from oarlock._dtypes import int64 as int64
from oarlock._help import help
from oarlock._runtime import lazy as _lazy
from oarlock._runtime.pool import get_num_threads, set_num_threads
from oarlock.autograd import no_grad
from oarlock.nn._create import create_parameter
from oarlock.ops import (
    abs,
    arange,
    cast,
    concat,
    exp,
    full,
    log,
    matmul,
    matmul_with_flatten,
    mean,
    ones,
    rand,
    randint,
    randn,
    randperm,
    reshape,
    sqrt,
    sum,
    tanh,
    to_tensor,
    transpose,
    uniform,
    zeros,
)
from oarlock.random import Generator, seed
from oarlock.serialization import load, save
from oarlock.static._programs import disable_static, enable_static
from oarlock.tensor import ParamAttr, Parameter, SparseRows, Tensor

#: Each of these is imported at its first use.
_ON_DEMAND = ("amp", "distributed", "interop", "io", "optimizer", "testing")

if _typing.TYPE_CHECKING:
    from oarlock import amp as amp
    from oarlock import distributed as distributed
    from oarlock import interop as interop
    from oarlock import io as io
    from oarlock import optimizer as optimizer
    from oarlock import testing as testing
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        return _lazy.module(name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_DEMAND})


__version__ = "0.1.0"

__all__ = [
    "Generator",
    "ParamAttr",
    "Parameter",
    "SparseRows",
    "Tensor",
    "abs",
    "arange",
    "cast",
    "concat",
    "create_parameter",
    "disable_static",
    "enable_static",
    "exp",
    "full",
    "get_num_threads",
    "help",
    "load",
    "log",
    "matmul",
    "matmul_with_flatten",
    "mean",
    "no_grad",
    "ones",
    "rand",
    "randint",
    "randn",
    "randperm",
    "reshape",
    "save",
    "seed",
    "set_num_threads",
    "sqrt",
    "sum",
    "tanh",
    "to_tensor",
    "transpose",
    "uniform",
    "zeros",
]
