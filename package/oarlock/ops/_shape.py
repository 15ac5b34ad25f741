"""Operations that move elements without changing them: reshape, transpose, join, cast, transfer."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock._kernels.operations.views import View
from oarlock._runtime import devices
from oarlock._runtime.layout import inverse
from oarlock.autograd._apply import apply, is_symbolic
from oarlock.autograd._mode import no_grad
from oarlock.autograd._primitive import Emit, Kernels, Operand, Primitive, Recipe, like
from oarlock.autograd._sums import COPY
from oarlock.ir import UNKNOWN, Dims, DTypeLike, Shaped, Signature
from oarlock.ops._operands import (
    agree,
    as_type,
    axes_of,
    axis_of,
    common_type,
    integers,
    operand,
    operands,
)
from oarlock.tensor._convert import as_dtype
from oarlock.tensor._tensor import Tensor, method
from oarlock.tensor._types import Integers, TensorLike

# Each part's gradient looks at the parts before it, so a long list is joined in stages.
_MOST_PARTS = 64


@functools.lru_cache(1024)
def _reshaped_shape(old: Dims, shape: Dims) -> Dims:
    # A copied axis cancels out, so that the rest can be worked out even if it is unknown.
    copied = [i for i, length in enumerate(shape) if length == 0 and i < len(old)]
    rest = [length for i, length in enumerate(old) if i not in copied]
    given = math.prod(length for i, length in enumerate(shape) if length != -1 and i not in copied)
    size, missing = math.prod(rest), UNKNOWN
    if UNKNOWN not in rest:
        empty = any(old[i] == 0 for i in copied)  # then the other lengths are free
        if (not given or size % given) if -1 in shape else (size != given and not empty):
            raise ValueError(f"a tensor of shape {list(old)} cannot take shape {list(shape)}")
        missing = size // (given or 1)
    return tuple(old[i] if i in copied else missing if n == -1 else n for i, n in enumerate(shape))


def _infer_reshape(x: Shaped, shape: Dims) -> Signature:
    return _reshaped_shape(x.shape, shape), x.dtype


@functools.lru_cache(256)
def _joined_shape(axis: int, *shapes: Dims) -> Dims:
    joined = (*shapes[0][:axis], UNKNOWN, *shapes[0][axis + 1 :])
    for shape in shapes:
        if not agree(shape, joined):
            raise ValueError(
                f"the tensors of x must have the same shape but for axis {axis}; "
                f"got {[list(shape) for shape in shapes]}"
            )
    lengths = [shape[axis] for shape in shapes]
    length = UNKNOWN if UNKNOWN in lengths else sum(lengths)
    return (*joined[:axis], length, *joined[axis + 1 :])


def _infer_concat(*parts: Shaped, axis: int) -> Signature:
    return _joined_shape(axis, *[part.shape for part in parts]), parts[0].dtype


def _transpose_back(
    emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand, perm: Dims
) -> Operand:
    return emit(TRANSPOSE, g, perm=tuple(inverse(perm)))


def _concat_grad(xp: None, g: Array, *parts: Array, axis: int) -> Array | View:
    stop = sum([part.shape[axis] for part in parts])
    start = stop - parts[-1].shape[axis]
    if isinstance(g, View):
        return g.part(axis, start, stop)
    return g[(slice(None),) * axis + (slice(start, stop),)]


def _reshaped(xp: Kernels | None, x: Array, shape: Dims) -> Array | View:
    if xp is not None:
        return xp.reshape(x, shape)
    if x.flags.c_contiguous or type(x) is np.ndarray:
        return x.reshape(shape)
    with devices.using(devices.place_of(x)):  # CuPy would copy to the current device
        return x.reshape(shape)


def _viewing(
    name: str,
    infer: Callable[..., Signature],
    view: Callable[..., Array | View],
    derivative: Callable[..., Array | Tensor] | None = None,
    settings: tuple[str, ...] = (),
) -> Primitive:
    """Define an operation by one function, for arrays and for the views that stand for them."""
    native = Recipe(view, lambda *_, **__: True, alone="never")
    return Primitive(name, infer, native, derivative, settings=settings, forward=view, takes="raw")


RESHAPE_GRAD = _viewing("reshape_grad", like(1), lambda xp, g, x: _reshaped(xp, g, x.shape))
RESHAPE = _viewing(
    "reshape",
    _infer_reshape,
    lambda xp, x, shape: _reshaped(xp, x, _reshaped_shape(x.shape, shape)),
    lambda emit, i, g, result, x, shape: emit(RESHAPE_GRAD, g, x),
    ("shape",),
)
TRANSPOSE = _viewing(
    "transpose",
    lambda x, perm: (tuple(x.shape[i] for i in perm), x.dtype),
    lambda xp, x, perm: x.transpose(perm),
    _transpose_back,
    ("perm",),
)
DETACH = _viewing("detach", like(0), lambda xp, x: x)
CONCAT_GRAD = _viewing("concat_grad", like(-1), _concat_grad, settings=("axis",))
CONCAT = Primitive(
    "concat",
    _infer_concat,
    Recipe(
        lambda kernels, *parts, axis: kernels.concatenate(parts, axis),
        lambda *_, axis: True,
        on_gpu=False,
        alone="if large",
    ),
    lambda emit, i, g, result, *parts, axis: emit(CONCAT_GRAD, g, *parts[: i + 1], axis=axis),
    settings=("axis",),
    forward=lambda xp, *parts, axis: xp.concatenate(parts, axis),
    takes="stored",
    checks=True,
)
TRANSFER_GRAD = Primitive(
    "transfer_grad",
    like(0),
    forward=lambda xp, g, x: devices.move(g, devices.place_of(x)),
    takes="raw",
)
TRANSFER = Primitive(
    "transfer",
    like(0),
    derivative=lambda emit, i, g, result, x, place: emit(TRANSFER_GRAD, g, x),
    settings=("place",),
    forward=lambda xp, x, place: devices.move(x, place),
    takes="raw",
)


@method("reshape")
def reshape(x: TensorLike, shape: Integers, *, name: str | None = None) -> Tensor:
    """Reshape a tensor, as a view of its memory where possible.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    shape : sequence of int
        The new shape. One length may be -1, which is inferred from the rest; 0 keeps the length of
        that axis.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If the number of elements would change, or if -1 appears more than once.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.reshape(ol.ones([5, 2, 3]), [0, -1]).shape
    [5, 6]
    >>> ol.arange(4).reshape([2, 2]).tolist()
    [[0, 1], [2, 3]]
    """
    lengths = integers("shape", shape, at_least=-1)
    if lengths.count(-1) > 1:
        raise ValueError(f"shape may hold -1 only once, not {list(lengths)}")
    return apply(RESHAPE, operand("x", x), shape=lengths)


@method("transpose")
def transpose(x: TensorLike, perm: Integers, *, name: str | None = None) -> Tensor:
    """Transpose a tensor: permute its axes, as a view of its memory.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    perm : sequence of int
        The permutation: axis ``i`` of the result is axis ``perm[i]`` of the input.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If ``perm`` does not list each axis exactly once.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.transpose(ol.ones([5, 2, 3]), [2, 0, 1]).shape
    [3, 5, 2]
    >>> ol.to_tensor([[1, 2]]).transpose([1, 0]).tolist()
    [[1], [2]]
    """
    x = operand("x", x)
    axes = axes_of("perm", perm, x.ndim)
    if len(axes) != x.ndim:
        raise ValueError(f"perm must list each of the {x.ndim} axes, not {perm!r}")
    return apply(TRANSPOSE, x, perm=axes)


def _reversed_axes(self: Tensor) -> Tensor:
    """The transpose: a view of the tensor with its axes reversed."""
    return transpose(self, range(self.ndim)[::-1])


Tensor.T = property(_reversed_axes)  # type: ignore[assignment, method-assign]


def concat(x: Iterable[TensorLike], axis: int = 0, *, name: str | None = None) -> Tensor:
    """Concatenate tensors along an existing axis.

    Parameters
    ----------
    x : sequence of Tensor or array_like
        The parts, whose shapes may differ only along ``axis``. Different dtypes are promoted to a
        common one.
    axis : int, default 0
        The axis along which they are joined; a negative one counts from the end.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    TypeError
        If ``x`` is one tensor or array, and not a list of them.
    ValueError
        If ``x`` is empty, ``axis`` is out of range, or the shapes differ along another axis.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.concat([ol.zeros([1, 2]), ol.ones([1, 1])], axis=1).tolist()
    [[0.0, 0.0, 1.0]]
    """
    if isinstance(x, Tensor) or devices.is_array(x):
        raise TypeError("x must be a list of tensors, not one tensor")
    given = list(x)
    if not given:
        raise ValueError("x must hold at least one tensor, but is empty")
    parts = [part for part in given if isinstance(part, Tensor)]
    if len(parts) < len(given):
        parts = operands([("x", part) for part in given])
    axis = axis_of("axis", axis, parts[0]._data.ndim)
    if len(dtypes := {part._data.dtype for part in parts}) > 1:
        dtype = common_type(*dtypes)
        parts = [as_type(part, dtype) for part in parts]
    while len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [apply(CONCAT, *parts[i : i + _MOST_PARTS], axis=axis) for i in starts]
    return apply(CONCAT, *parts, axis=axis)


@method("cast", "astype")
def cast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """Cast a tensor to another data type (dtype).

    Gradients pass between float types. A float becomes an integer by truncation toward zero. A
    Tensor that has the dtype already is returned as it is, with no copy.

    Parameters
    ----------
    x : Tensor or array_like
        The input.
    dtype : str or dtype
        The data type: a float type, an integer type or bool.

    Raises
    ------
    TypeError
        If ``dtype`` is not a float type, an integer type or bool.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.cast(ol.to_tensor([1.0, 1.01]), "bfloat16").tolist()
    [1.0, 1.0078125]
    >>> ol.to_tensor([1.9, -1.9]).astype("int64").tolist()
    [1, -1]
    """
    dtype = as_dtype(dtype)
    return as_type(x, dtype) if isinstance(x, Tensor) else Tensor(x, dtype)


@method("clone")
def _clone(self: Tensor) -> Tensor:
    """Return a copy, through which gradients pass back.

    Examples
    --------
    >>> import oarlock as ol
    >>> w = ol.Parameter([1.0])
    >>> before = w.clone()
    >>> w.set_value([2.0])
    >>> before.tolist()
    [1.0]
    """
    return apply(COPY, self)


@method("detach")
def _detach(self: Tensor) -> Tensor:
    """Detach from the graph: return a tensor that shares this memory and has no gradient.

    Examples
    --------
    >>> import oarlock as ol
    >>> w = ol.Parameter([3.0])
    >>> (w * w.detach()).backward()
    >>> w.grad.tolist()
    [3.0]
    """
    with no_grad():
        return apply(DETACH, self)


@method("cpu")
def _cpu(self: Tensor) -> Tensor:
    """Copy the tensor to the CPU, unless it is there already; gradients pass back.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.ones([2], place="gpu").cpu().place
    'cpu'
    """
    return _transfer(self, "cpu")


@method("cuda")
def _cuda(self: Tensor, device_id: int | None = None) -> Tensor:
    """Copy the tensor to a CUDA GPU, unless it is there already; gradients pass back.

    Parameters
    ----------
    device_id : int, optional
        The number of the GPU. By default, the current one.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.ones([2]).cuda().place
    'gpu:0'
    """
    number = "" if device_id is None else f":{_checks.integer('device_id', device_id, at_least=0)}"
    return _transfer(self, devices.resolve(f"gpu{number}"))


def _transfer(x: Tensor, place: str) -> Tensor:
    return x if not is_symbolic(x) and x.place == place else apply(TRANSFER, x, place=place)
