from oarlock import ir as ir
from oarlock.tensor import ParamAttr, Parameter, SparseRows, Tensor

__all__ = ["ParamAttr", "Parameter", "SparseRows", "Tensor"]
