"""Tensors, parameters and row-sparse gradients."""

from oarlock.tensor._parameter import ParamAttr as ParamAttr
from oarlock.tensor._parameter import Parameter as Parameter
from oarlock.tensor._sparse import SparseRows as SparseRows
from oarlock.tensor._tensor import Tensor as Tensor
