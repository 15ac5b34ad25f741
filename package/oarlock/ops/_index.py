"""NumPy's indexing, with gradients."""

from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import float64
from oarlock._runtime import devices
from oarlock.autograd import _mode
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import REST, Emit, Primitive, like
from oarlock.ir import UNKNOWN, Signature
from oarlock.ops._operands import index_operand, operand
from oarlock.tensor._convert import as_array, contents, widen
from oarlock.tensor._sparse import SparseRows
from oarlock.tensor._tensor import Tensor, method

#: In the ``index`` attribute, where the next operand goes.
_OPERAND = "operand"
_NO_BYTES = np.dtype([])


def _fill(index: tuple[Any, ...], arrays: Any) -> tuple[Any, ...]:
    remaining = iter(arrays)
    return tuple(next(remaining) if item == _OPERAND else item for item in index)


def _probe(x: Any, arrays: Any, index: tuple[Any, ...], unknown: int, mask: bool) -> Any:
    """Index an array that takes no memory, with ``unknown`` for each length that is not known."""

    def known(value: Any) -> list[int]:
        return [unknown if length == UNKNOWN else length for length in value.shape]

    zeros = [np.broadcast_to(mask if a.dtype == bool else 0, known(a)) for a in arrays]
    return np.shape(np.empty(known(x), _NO_BYTES)[_fill(index, zeros)])


def _infer(x: Any, *arrays: Any, index: tuple[Any, ...]) -> Signature:
    # A length is known if it comes out the same for two choices of whatever is not.
    parts = [(i.start, i.stop, i.step) if isinstance(i, slice) else (i,) for i in index]
    reach = 2 + sum(abs(number) for part in parts for number in part if type(number) is int)
    long = _probe(x, arrays, index, reach, True)
    short = _probe(x, arrays, tuple(0 if type(i) is int else i for i in index), 1, False)
    return tuple(a if a == b else UNKNOWN for a, b in zip(long, short, strict=True)), x.dtype


def _check_bounds(x: Any, arrays: Any, index: tuple[Any, ...]) -> None:
    """Let NumPy refuse an index that is out of range, which CuPy would wrap around."""
    if arrays and type(x) is not np.ndarray:
        np.empty(x.shape, _NO_BYTES)[_fill(index, [devices.move(a, "cpu") for a in arrays])]


def _gather(xp: Any, x: Any, *arrays: Any, index: tuple[Any, ...]) -> Any:
    _check_bounds(x, arrays, index)
    return x[_fill(index, arrays)]


def _scatter(xp: Any, g: Any, x: Any, *arrays: Any, index: tuple[Any, ...]) -> Any:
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


def _derivative(emit: Emit, i: int, g: Any, result: Any, *operands: Any, index: Any) -> Any:
    return emit(INDEX_GRAD, g, *operands, index=index)


INDEX_GRAD = Primitive("index_grad", like(1), _scatter, settings=("index",), takes="stored")
INDEX = Primitive("index", _infer, _gather, _derivative, {0: (REST,)}, ("index",), "stored")


def _split(x: Tensor, key: Any) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Return the fixed part of an index, and the arrays in it."""
    index: list[Any] = []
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
def _getitem(x: Tensor, key: Any) -> Tensor:
    index, arrays = _split(x, key)
    return apply(INDEX, x, *arrays, index=index)


@method("__setitem__")
def _setitem(x: Tensor, key: Any, value: Any) -> None:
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
    x._write(_fill(index, on_place), as_array("value", value, float64))
