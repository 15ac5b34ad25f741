"""Records in raw memory whose fields Python and compiled code both reach by name."""

import ctypes
import inspect
from typing import TypeVar

import numpy as np

from oarlock._dtypes import DType

#: The bytes in every field, and in every address.
WORD = 8

Struct = TypeVar("Struct", bound=ctypes.Structure)
_C_TYPES: "dict[type, type[ctypes.c_int64 | ctypes.c_double]]" = {
    int: ctypes.c_int64,
    float: ctypes.c_double,
}


def struct(cls: type[Struct]) -> type[Struct]:
    """Make a field of each ``int`` or ``float`` annotation, after those of the base class."""
    cls._fields_ = [(name, _C_TYPES[kind]) for name, kind in inspect.get_annotations(cls).items()]
    return cls


def dtype_of(cls: type[ctypes.Structure]) -> DType:
    """Return the NumPy type of a `struct`, by which Numba knows it."""
    fields = [field for base in reversed(cls.__mro__) for field in vars(base).get("_fields_", ())]
    return np.dtype(fields, align=True)


def word_of(cls: type[ctypes.Structure], field: str) -> int:
    """Return where a field of a `struct` is, in words from its start."""
    return int(getattr(cls, field).offset) // WORD
