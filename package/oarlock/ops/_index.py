"""NumPy's indexing, with gradients."""

from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, int64
from oarlock._kernels.operations.views import View
from oarlock._runtime import devices
from oarlock.autograd import _mode
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import (
    REST,
    Emit,
    Kernels,
    Namespace,
    Operand,
    Primitive,
    Recipe,
    like,
    may_be_contiguous,
)
from oarlock.ir import UNKNOWN, Dims, Shaped, Signature
from oarlock.ops._operands import index_operand, operand
from oarlock.tensor._convert import as_values, contents, widen
from oarlock.tensor._sparse import SparseRows
from oarlock.tensor._tensor import Tensor, method
from oarlock.tensor._types import Index, TensorLike

#: An index without its arrays.
_Fixed: TypeAlias = tuple[int | slice | EllipsisType | str | None, ...]
#: In the ``index`` attribute, where the next operand goes.
_OPERAND = "operand"
_NO_BYTES = np.dtype([])


def _fill(index: _Fixed, arrays: Iterable[Array]) -> tuple[Any, ...]:
    remaining = iter(arrays)
    return tuple(next(remaining) if item == _OPERAND else item for item in index)


def _probe(x: Shaped, arrays: Iterable[Shaped], index: _Fixed, unknown: int, mask: bool) -> Dims:
    """Index an array that takes no memory, with ``unknown`` for each length that is not known."""

    def known(value: Shaped) -> list[int]:
        return [unknown if length == UNKNOWN else length for length in value.shape]

    zeros = [np.broadcast_to(mask if a.dtype == bool else 0, known(a)) for a in arrays]
    shape: Dims = np.shape(np.empty(known(x), _NO_BYTES)[_fill(index, zeros)])
    return shape


def _infer(x: Shaped, *arrays: Shaped, index: _Fixed) -> Signature:
    # A length is known if it comes out the same for two choices of whatever is not.
    parts = [(i.start, i.stop, i.step) if isinstance(i, slice) else (i,) for i in index]
    reach = 2 + sum(abs(number) for part in parts for number in part if type(number) is int)
    long = _probe(x, arrays, index, reach, True)
    short = _probe(x, arrays, tuple(0 if type(i) is int else i for i in index), 1, False)
    return tuple(a if a == b else UNKNOWN for a, b in zip(long, short, strict=True)), x.dtype


def _check_bounds(x: Array, arrays: Sequence[Array], index: _Fixed) -> None:
    """Let NumPy refuse an index that is out of range, which CuPy would wrap around."""
    if arrays and type(x) is not np.ndarray:
        np.empty(x.shape, _NO_BYTES)[_fill(index, [devices.move(a, "cpu") for a in arrays])]


def _gather(xp: Namespace, x: Array, *arrays: Array, index: _Fixed) -> Array:
    _check_bounds(x, arrays, index)
    taken: Array = x[_fill(index, arrays)]
    return taken


def _scatter(xp: Namespace, g: Array, x: Array, *arrays: Array, index: _Fixed) -> Array:
    g = widen(g)
    gradient = xp.zeros(x.shape, g.dtype)
    if all(array.dtype == bool for array in arrays):
        gradient[_fill(index, arrays)] = g
    elif xp is np:  # an element may have been taken twice
        np.add.at(gradient, _fill(index, arrays), g)
    else:
        positions = xp.arange(x.size).reshape(x.shape)[_fill(index, arrays)]
        gradient = SparseRows(positions.ravel(), g.ravel()).to_dense(x.size).reshape(x.shape)
    return gradient.astype(x.dtype, copy=False)


def _takes_rows(x: Shaped, *arrays: Shaped, index: _Fixed) -> bool:
    return index == (_OPERAND,) and arrays[0].dtype == int64 and x.ndim > 0 and 0 not in x.shape


def _record_scatter(kernels: Kernels, g: View, x: View, rows: View, index: _Fixed) -> View:
    return kernels.cast(kernels.add_rows(g, x, rows, wraps=True), x.dtype)


def _check_rows(x: Array, rows: Array, index: _Fixed) -> None:
    np.empty(x.shape, _NO_BYTES)[rows]


def _slice(xp: Kernels | None, x: Array | View, index: _Fixed) -> Array | View:
    if isinstance(x, View):
        return x.indexed(index)
    part = x[index]  # type: ignore[index]
    return devices.mark(part, devices.place_of(x)) if isinstance(part, np.generic) else part


def _derivative(
    emit: Emit[Operand], i: int, g: Operand, result: Operand, *operands: Operand, index: _Fixed
) -> Operand:
    return emit(INDEX_GRAD if len(operands) > 1 else SLICE_GRAD, g, *operands, index=index)


_SETTINGS = ("index",)
INDEX_GRAD = Primitive(
    "index_grad",
    like(1),
    Recipe(
        _record_scatter,
        lambda g, *operands, index: _takes_rows(*operands, index=index),
        on_gpu=False,
    ),
    settings=_SETTINGS,
    forward=_scatter,
    takes="stored",
)
INDEX = Primitive(
    "index",
    _infer,
    Recipe(
        lambda kernels, x, rows, index: kernels.take_rows(x, rows, wraps=True),
        lambda x, *arrays, index: _takes_rows(x, *arrays, index=index) and may_be_contiguous(x),
        on_gpu=False,
        validate=_check_rows,
    ),
    _derivative,
    {0: (REST,)},
    _SETTINGS,
    forward=_gather,
    takes="stored",
)
SLICE_GRAD = Primitive(
    "index_grad",
    like(1),
    Recipe(
        lambda kernels, g, x, index: kernels.scattered(g, x.shape, index),
        on_gpu=False,
        alone="if large",
    ),
    settings=_SETTINGS,
    forward=_scatter,
    takes="stored",
)
#: An index with no arrays, which gives a view.
SLICE = Primitive(
    "index",
    _infer,
    Recipe(_slice, lambda x, index: True, alone="never"),
    _derivative,
    settings=_SETTINGS,
    forward=_slice,
    takes="raw",
)


def _split(x: Tensor, key: Index) -> tuple[_Fixed, list[Tensor]]:
    """Return the fixed part of an index, and the arrays in it."""
    index: list[int | slice | EllipsisType | str | None] = []
    arrays: list[Tensor] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            index.append(slice(*[b if b is None else _checks.integer("index", b) for b in bounds]))
        elif item is None or item is Ellipsis:
            index.append(item)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            index.append(int(item))
        else:
            array = operand("index", item, x)
            arrays.append(array if array.dtype == bool else index_operand("index", array, x))
            index.append(_OPERAND)
    return tuple(index), arrays


@method("__getitem__")
def _getitem(x: Tensor, key: Index) -> Tensor:
    index, arrays = _split(x, key)
    return apply(INDEX if arrays else SLICE, x, *arrays, index=index)


@method("__setitem__")
def _setitem(x: Tensor, key: Index, value: TensorLike) -> None:
    contents(x)
    tracked = not x.stop_gradient or (isinstance(value, Tensor) and not value.stop_gradient)
    if tracked and not _mode.pauses.get():
        raise RuntimeError(
            "gradients cannot pass through an assignment; do it under no_grad(), "
            "or build the result with concat"
        )
    index, arrays = _split(x, key)
    on_place = [devices.move(contents(array), x.place) for array in arrays]
    _check_bounds(contents(x), on_place, index)
    x._write(_fill(index, on_place), as_values("value", value, x.dtype))
