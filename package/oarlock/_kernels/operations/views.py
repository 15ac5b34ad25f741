"""What stands for an array while an operation is recorded: its form, and where it will lie."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from oarlock._dtypes import DType
from oarlock.ir import Dims

if TYPE_CHECKING:
    from oarlock._kernels.operations.recorder import Recorder


@dataclasses.dataclass(eq=False, frozen=True)
class Buffer:
    """A block of memory. That of an operand has no size here, since it comes with each run."""

    recorder: "Recorder"
    size: int | None


def dense_strides(shape: Dims, itemsize: int) -> Dims:
    """Return the strides of a C-ordered array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True)
class View:
    """Its members mean what NumPy's do. The offset from its buffer's start is in bytes."""

    buffer: Buffer
    offset: int
    shape: Dims
    strides: Dims
    dtype: DType

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def recorder(self) -> "Recorder":
        return self.buffer.recorder

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether it is in C order, with no gaps."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        return not self.size or all(length == 1 or step == dense for length, step, dense in axes)

    @property
    def memory_order(self) -> Dims:
        """Its axes from the longest stride to the shortest; C order if it is broadcast."""
        axes = range(self.ndim)
        if self.is_contiguous or any(self.shape[at] > 1 and not self.strides[at] for at in axes):
            return tuple(axes)
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    @property
    def T(self) -> "View":
        return self.transpose(range(self.ndim)[::-1])

    def laid_out(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        """Return a view from the same element on."""
        return View(self.buffer, self.offset, tuple(shape), tuple(strides), self.dtype)

    def transpose(self, order: Sequence[int]) -> "View":
        return self.laid_out([self.shape[at] for at in order], [self.strides[at] for at in order])

    def broadcast_to(self, shape: Dims) -> "View":
        own = [step * (length != 1) for length, step in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, [0] * (len(shape) - self.ndim) + own)

    def part(self, axis: int, start: int, stop: int) -> "View":
        """Return a slice along one axis."""
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, offset, shape, self.strides, self.dtype)

    def indexed(self, index: Any) -> "View":
        """Return what NumPy's basic indexing would, given a tuple."""
        probe = as_strided(np.empty(1, np.uint8), self.shape, self.strides)  # which is never read
        part = probe[index if ... in index else (*index, ...)]
        offset = self.offset + part.ctypes.data - probe.ctypes.data
        return View(self.buffer, offset, part.shape, part.strides, self.dtype)


def merged(views: Sequence[View]) -> list[View]:
    """Return views of one shape with as few axes as they can share, and none of length 1."""
    shape: list[int] = []
    steps: list[list[int]] = []
    for axis, length in enumerate(views[0].shape):
        if length == 1:
            continue
        own = [view.strides[axis] for view in views]
        if shape and steps[-1] == [step * length for step in own]:
            shape[-1] *= length
            steps[-1] = own
        else:
            shape.append(length)
            steps.append(own)
    return [view.laid_out(shape, [own[at] for own in steps]) for at, view in enumerate(views)]
