"""What users may pass as a tensor, a number, a shape, axes or an index."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Protocol, SupportsIndex, TypeAlias

from oarlock._dtypes import Array


class SupportsArray(Protocol):
    """What NumPy can read: a Tensor, or one of its own arrays or scalars."""

    def __array__(self) -> Array: ...


class SupportsDLPack(Protocol):
    """A tensor of another framework. Each gives ``__dlpack__`` options of its own."""

    def __dlpack_device__(self) -> object: ...


#: A Python number, or a scalar, an array or a Tensor with one element.
Number: TypeAlias = float | SupportsArray
#: The "array_like" of the docstrings.
TensorLike: TypeAlias = Number | SupportsDLPack | Sequence["TensorLike"]
#: A shape or some axes; one integer stands for a sequence of one.
Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | SupportsArray
#: What goes between square brackets.
Index: TypeAlias = TensorLike | slice | EllipsisType | tuple["Index", ...] | None
