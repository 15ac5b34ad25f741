"""The calls that some operations make, and the memory that they make them on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from oarlock._dtypes import Array, DType
from oarlock._kernels.operations.calls import Call
from oarlock._kernels.operations.views import Buffer, View, dense_strides
from oarlock._kernels.passes.description import Map, Rows
from oarlock._runtime.compiler import Native
from oarlock._runtime.layout import inverse
from oarlock.ir import Dims

#: What a step is, where that lets a product take over its work.
Role: TypeAlias = Literal["product", "add", "relu"] | None


class Form(NamedTuple):
    """All that recording needs to know of an array."""

    shape: Dims
    strides: Dims
    dtype: DType


@dataclasses.dataclass
class Step:
    """A call whose arrays have no addresses yet."""

    #: A product is compiled for the CPU alone.
    work: Map[Any] | Rows | Native
    call: Call
    #: The last is its result.
    arrays: list[View | None]
    #: Words that follow the call's fields.
    extra: Sequence[int] = ()
    role: Role = None


class Recorder:
    """Every view knows its recorder, so an operation needs nothing but its operands."""

    def __init__(self, *, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.steps: list[Step] = []
        self.operands: list[Buffer] = []
        self.constants: dict[Buffer, np.generic] = {}

    def operand(self, array: Array | np.generic | Form) -> View:
        """Return what stands for the next of the arrays that a run is given."""
        self.operands.append(Buffer(self, None))
        return View(self.operands[-1], 0, array.shape, array.strides, array.dtype)

    def constant(self, number: float, dtype: DType) -> View:
        """Return a view of one number."""
        buffer = Buffer(self, None)
        self.constants[buffer] = dtype.type(number)
        return View(buffer, 0, (), (), dtype)

    def empty(self, shape: Dims, dtype: DType, order: Dims | None = None) -> View:
        """Return a view of new memory, in which its axes lie in an order; by default, C's."""
        stored = shape if order is None else tuple(shape[axis] for axis in order)
        buffer = Buffer(self, math.prod(shape) * dtype.itemsize)
        view = View(buffer, 0, stored, dense_strides(stored, dtype.itemsize), dtype)
        return view if order is None else view.transpose(inverse(order))

    def add(self, step: Step) -> None:
        """Record a step, unless it has nothing to write."""
        written = step.arrays[-1]
        assert written is not None
        if written.size:
            self.steps.append(step)
