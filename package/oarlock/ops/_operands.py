"""From arguments to operands: tensors of one type, and axes that exist."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import COMPUTE, Array, DType, float32, float64
from oarlock._runtime import devices
from oarlock.autograd._apply import Borrowed, apply, is_symbolic
from oarlock.autograd._primitive import Primitive, Recipe
from oarlock.autograd._sums import casts_natively
from oarlock.ir import UNKNOWN, Dims
from oarlock.tensor._convert import as_array, as_indices, as_values
from oarlock.tensor._tensor import Tensor
from oarlock.tensor._types import Integers

# The walk gives every gradient the type of its tensor, so this derivative has nothing to do.
CAST = Primitive(
    "cast",
    lambda x, dtype: (x.shape, dtype),
    Recipe(lambda kernels, x, dtype: kernels.cast(x, dtype), casts_natively),
    lambda emit, i, g, result, x, dtype: g,
    settings=("dtype",),
    forward=lambda xp, x, dtype: x.astype(dtype),
    takes="stored",
)


def _borrow(array: Array, data: object, beside: Tensor | None) -> Tensor:
    if beside is not None and not devices.is_array(data) and not is_symbolic(beside):
        array = devices.move(array, beside.place)  # numbers and lists have no place of their own
    return Borrowed.__new__(Borrowed)._become_leaf(array, "constant")


def operand(name: str, data: object, beside: Tensor | None = None) -> Tensor:
    """Return ``data`` as a Tensor; a list takes the place and float type of ``beside``."""
    if isinstance(data, Tensor):
        return data
    float_type = beside.dtype if beside is not None and beside.dtype in COMPUTE else float32
    return _borrow(as_array(name, data, float_type), data, beside)


def index_operand(name: str, data: object, beside: Tensor | None = None) -> Tensor:
    """Return ``data`` as a Tensor of integers."""
    if isinstance(data, Tensor):
        if data._data.dtype.kind in "iu":
            return data
        if is_symbolic(data):
            raise TypeError(f"{name} must hold integers, not {data.dtype}")
    return _borrow(as_indices(name, data), data, beside)


def as_type(x: Tensor, dtype: DType) -> Tensor:
    return x if x._data.dtype == dtype else apply(CAST, x, dtype=dtype)


def operand_as(name: str, data: object, dtype: DType, beside: Tensor | None = None) -> Tensor:
    """Return ``data`` as a Tensor of one type, to which Python's floats are rounded only once."""
    if not isinstance(data, Tensor):
        data = _borrow(as_values(name, data, dtype), data, beside)
    return as_type(data, dtype)


def floating(name: str, data: object) -> Tensor:
    """Return ``data`` as a Tensor of floats; integers become float32."""
    x = data if isinstance(data, Tensor) else operand(name, data)
    return x if x._data.dtype in COMPUTE else as_type(x, float32)


def common_type(*dtypes: DType) -> DType:
    """Return the type in which operands meet. Integers never widen a float."""
    floats = {dtype for dtype in dtypes if dtype in COMPUTE}
    if len(floats) > 1:
        return float64 if float64 in floats else float32
    return floats.pop() if floats else np.result_type(*dtypes)


def operands(named: Sequence[tuple[str, object]]) -> list[Tensor]:
    """Return arguments as Tensors; a list takes the place and widest float type of the others."""
    typed = [operand(name, data) if _has_type(data) else None for name, data in named]
    others = [x for x in typed if x is not None]
    beside = max(others, key=lambda x: (x.dtype in COMPUTE, x.dtype.itemsize), default=None)
    return [
        operand(name, data, beside) if x is None else x
        for (name, data), x in zip(named, typed, strict=True)
    ]


def _has_type(data: object) -> bool:
    return isinstance(data, Tensor) or devices.is_array(data)


def pair(x: object, y: object, names: tuple[str, str] = ("x", "y")) -> tuple[Tensor, Tensor]:
    """Return two arguments as Tensors of one type."""
    if not isinstance(x, Tensor):
        x, y = operands([(names[0], x), (names[1], y)])
    elif not isinstance(y, Tensor):
        y = operand(names[1], y, x)
    if x._data.dtype == y._data.dtype:
        return x, y
    dtype = common_type(x.dtype, y.dtype)
    return as_type(x, dtype), as_type(y, dtype)


def integers(name: str, values: Any, *, at_least: int | None = None) -> Dims:
    """Return an int, or any sequence of them, as a tuple."""
    if not isinstance(values, list | tuple | range):
        values = np.atleast_1d(values).tolist()
    return tuple([_checks.integer(name, value, at_least=at_least) for value in values])


def axis_of(name: str, axis: object, ndim: int) -> int:
    """Return an axis counted from the front."""
    number = axis if type(axis) is int else _checks.integer(name, axis)
    if not -ndim <= number < ndim:
        raise ValueError(f"{name} {number} is out of range for a tensor with {ndim} axes")
    return number % ndim


def axes_of(name: str, axes: Integers, ndim: int) -> Dims:
    """Return distinct axes counted from the front."""
    result = tuple(axis_of(name, axis, ndim) for axis in integers(name, axes))
    if len(set(result)) < len(result):
        raise ValueError(f"{name} must not repeat an axis, but is {reprlib.repr(axes)}")
    return result


def agree(first: Dims, second: Dims) -> bool:
    """Say whether two shapes are equal, or may be once a program is fed."""
    return first == second or (
        len(first) == len(second)
        and all(a == b or UNKNOWN in (a, b) for a, b in zip(first, second, strict=True))
    )


def broadcast(first: Dims, second: Dims) -> Dims:
    """Return the shape to which two shapes broadcast."""
    long, short = (first, second) if len(first) >= len(second) else (second, first)
    extra = len(long) - len(short)
    if long[extra:] == short:
        return long
    shape = list(long[:extra])
    for a, b in zip(long[extra:], short, strict=True):
        known = {a, b} - {1, UNKNOWN}
        if len(known) > 1:
            raise ValueError(f"shapes {list(first)} and {list(second)} do not broadcast together")
        shape.append(known.pop() if known else min(a, b))
    return tuple(shape)
