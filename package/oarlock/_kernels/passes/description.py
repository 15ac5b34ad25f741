"""What a pass is, and what it is told about the arrays that it runs over."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from oarlock._dtypes import DType
from oarlock._runtime.structs import struct

#: One number from each stream: a float32 or float64 whatever its width, or else an int32.
Values = tuple[float, ...]
Addresses = tuple[int, ...]
Constants = TypeVar("Constants")

#: Where one element is, in each of the ways of `INDEXING`.
Indices = tuple[int, int, int, int, int, int]
#: What an array may have one value for. A row runs along the last axis, a column along the one
#: before it, and a matrix along both. "listed" is an element of the listed slices alone. A
#: block is a run of elements whose 8-bit codes share a scale.
INDEXING = ("element", "listed", "row", "column", "matrix", "block")
ELEMENT, LISTED, ROW, COLUMN, MATRIX, PER_BLOCK = range(len(INDEXING))

#: The ways to combine many numbers into one.
COMBINATIONS = ("sum", "mean", "norm", "max")
SUM, MEAN, NORM, MAX = range(len(COMBINATIONS))

#: A thread's number, how many work together, and on a GPU an array that they share.
Team = tuple[int, int, Any]
#: (team, how to combine, a thread's partial result) -> the result of the whole team
Across = Callable[[Team, int, float], float]
#: (task, row, team)
RowBody = Callable[[int, int, Team], None]


@struct
class Task(ctypes.Structure):
    """One set of arrays for a pass to run over. Its owner may add fields."""

    #: How many elements there are to visit.
    length: int
    #: The sizes of the last two axes.
    height: int
    width: int
    #: The address of the sorted indices along the first axis, if only some slices are visited.
    listed: int
    #: The elements in each such slice.
    slice_length: int
    #: If it has 8-bit codes, a new block starts after so many elements: a slice, or them all.
    span: int
    #: While this is set, passes that write leave the task alone.
    held: int
    #: Its chunks, among those of all the tasks that run together. Each has its partial results.
    first_chunk: int
    end_chunk: int


@struct
class TaskList(ctypes.Structure):
    """The tasks that run together. Its owner may add fields."""

    #: The address of their addresses, and how many there are.
    tasks: int
    count: int
    #: Once this is set, the kernels that are queued on a GPU do nothing.
    skipped: int
    #: The address of room for the float64 results of each chunk.
    partials: int


class Stream(NamedTuple):
    """One array, as a pass reads or writes it."""

    #: Which of the task's addresses is the array's.
    position: int
    #: How it is stored. With None nothing is: it reads as zero, and a write is dropped.
    dtype: DType | None
    indexing: int = ELEMENT
    #: If it holds 8-bit codes, which of the task's addresses is that of their scales.
    scales: int | None = None


@dataclasses.dataclass(frozen=True)
class _Elementwise(Generic[Constants]):
    reads: tuple[Stream, ...]
    #: The type of the arithmetic.
    real: DType
    #: From the address of a task, those of its arrays.
    addresses: Callable[[int], Addresses]
    #: From the address of a task, whatever is the same for all its elements.
    constants: Callable[[int], Constants]

    @property
    def is_listed(self) -> bool:
        """Whether its tasks list the slices to visit."""
        return any(stream.indexing == LISTED for stream in self.reads)

    @property
    def is_broadcast(self) -> bool:
        """Whether some stream has one value for each row, column or matrix."""
        return any(stream.indexing in (ROW, COLUMN, MATRIX) for stream in self.reads)

    @property
    def is_blocked(self) -> bool:
        """Whether some stream has one value for each block. Such streams come last."""
        return any(stream.indexing == PER_BLOCK for stream in self.reads)

    @property
    def is_tiled(self) -> bool:
        """Whether its indices do more than go up by one from element to element."""
        return any(stream.indexing != ELEMENT for stream in self.reads)

    @property
    def per_element(self) -> tuple[Stream, ...]:
        """The streams that it reads, but for those with one value for each block."""
        return tuple(stream for stream in self.reads if stream.indexing != PER_BLOCK)


@dataclasses.dataclass(frozen=True)
class Map(_Elementwise[Constants]):
    """A pass that stores a result for each element."""

    writes: tuple[Stream, ...]
    #: (values, constants, index) -> (whether the element is rejected, the values to store)
    element: Callable[[Values, Constants, int], tuple[bool, Values]]
    #: Called with the address of a task that has a rejected element.
    on_rejected: Callable[[int], None]
    #: If it writes 8-bit codes: from its constants, what their rounding noise is drawn from.
    key: Callable[[Constants], np.uint32] | None = None

    @property
    def writes_codes(self) -> bool:
        """Whether it must go a whole block at a time."""
        return any(stream.scales is not None for stream in self.writes)


@dataclasses.dataclass(frozen=True)
class Reduce(_Elementwise[Constants]):
    """A pass that combines ``count`` numbers from each element into as many partials a chunk."""

    element: Callable[[Values, Constants, int], Values]
    by: int
    count: int


@dataclasses.dataclass(frozen=True)
class Each:
    """A pass over numbered items, each of which one thread handles alone."""

    #: (task, first array, second array, item)
    body: Callable[[int, int, int, int], None]
    addresses: Callable[[int], Addresses]
    #: How many items a task has. It runs in Python too.
    items: Callable[[Task], int]


@dataclasses.dataclass(frozen=True)
class Rows:
    """A pass over a task's ``height`` rows, each of which a team of threads handles together.

    On the CPU a team is one thread, whose loops vectorise.
    """

    body_for: Callable[[Across], RowBody]

    def items(self, task: Task) -> int:
        """Return how many rows a task has."""
        return task.height


Pass = Map[Constants] | Reduce[Constants] | Each | Rows
