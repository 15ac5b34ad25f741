"""A call: one pass over some arrays, as the words that its kernel reads."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from oarlock._dtypes import Array, int64
from oarlock._kernels.passes import access
from oarlock._kernels.passes.description import Addresses, Task
from oarlock._runtime import memory
from oarlock._runtime.compiler import scalar
from oarlock._runtime.structs import dtype_of, struct, word_of

MOST_ARRAYS = 5
#: The slot of an array that a call does not have. Its address is 0.
ABSENT = -1


@struct
class Call(Task):
    """A kernel that needs more numbers has a subclass."""

    #: How many words it has in all.
    words: int
    #: On the CPU: the kernel's address, its elements or items, and how many a thread takes at once.
    function: int
    items: int
    grain: int
    #: A kernel sets this if it meets an operand that is not valid.
    refused: int
    #: Each is an offset until a run adds the address of the array in its slot.
    address0: int
    address1: int
    address2: int
    address3: int
    address4: int
    slot0: int
    slot1: int
    slot2: int
    slot3: int
    slot4: int


ADDRESSES, SLOTS = word_of(Call, "address0"), word_of(Call, "slot0")

Kind = TypeVar("Kind", bound=Call)


def accessor(kind: type[Kind]) -> Callable[[int, int], Kind]:
    """Return the function by which a kernel reaches the fields of a call at an address."""
    at: Callable[[int, int], Kind] = memory.records(dtype_of(kind))
    return at


call_at = accessor(Call)
addresses: Callable[[int], Addresses] = access.tuple_reader(
    int64, tuple(range(ADDRESSES, ADDRESSES + MOST_ARRAYS))
)


@scalar
def no_constants(call: int) -> int:
    """Serve a pass whose elements share nothing."""
    return 0


@scalar
def never_rejected(call: int) -> None:
    """Serve a map that stores every result."""


def words_of(record: ctypes.Structure) -> Array:
    """Return a copy of a struct's words."""
    return np.frombuffer(bytes(record), np.int64).copy()
