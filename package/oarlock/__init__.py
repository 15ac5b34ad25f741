"""Fused optimizers, the ``matmul_with_flatten`` operator and samplers, compiled by Numba."""

from oarlock import _framework, _help, random, serialization
from oarlock import amp as amp
from oarlock import distributed as distributed
from oarlock import interop as interop
from oarlock import io as io
from oarlock import ir as ir
from oarlock import nn as nn
from oarlock import optimizer as optimizer
from oarlock import regularizer as regularizer
from oarlock import static as static
from oarlock import testing as testing
from oarlock._backend.pool import get_num_threads, set_num_threads
from oarlock._dtypes import bfloat16 as bfloat16
from oarlock._dtypes import float16 as float16
from oarlock._dtypes import float32 as float32
from oarlock._dtypes import float64 as float64
from oarlock._dtypes import int32 as int32
from oarlock._dtypes import int64 as int64
from oarlock._framework import *  # noqa: F403
from oarlock._help import *  # noqa: F403
from oarlock.random import *  # noqa: F403
from oarlock.serialization import *  # noqa: F403

__version__ = "0.1.0"

__all__ = ["get_num_threads", "set_num_threads"]
__all__ += _framework.__all__ + _help.__all__ + random.__all__ + serialization.__all__
