"""Matrix products and their gradients. A transpose is a view, never a copy."""

import math
from collections.abc import Callable
from typing import Any

from oarlock import _checks
from oarlock._dtypes import COMPUTE, FLOAT_NAMES, Array
from oarlock._kernels import gemm
from oarlock._kernels.operations.views import View
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import Emit, Formula, Namespace, Operand, Primitive, Recipe, like
from oarlock.autograd._run import kernels, run
from oarlock.autograd._sums import SUM_LIKE
from oarlock.ir import UNKNOWN, Dims, Shaped, Signature, size_of
from oarlock.ops._elementwise import ADD
from oarlock.ops._operands import agree, broadcast, pair
from oarlock.ops._shape import TRANSPOSE
from oarlock.tensor._tensor import Tensor, method
from oarlock.tensor._types import TensorLike

_READS = {0: (1,), 1: (0,)}


def _has_kernel(x: Shaped, *_: Shaped, **__: object) -> bool:
    """Say whether the CPU has a kernel for a product that can match BLAS's."""
    return x.dtype.itemsize > 2 and bool(kernels().HAS_FMA)


def _product(
    name: str,
    infer: Callable[..., Signature],
    compute: Formula,
    derivative: Callable[..., Array | Tensor] | None = None,
    settings: tuple[str, ...] = (),
) -> Primitive:
    """Define an operation by one function, for arrays and for the views that stand for them."""
    native, is_public = Recipe(compute, _has_kernel, on_gpu=False), derivative is not None
    reads = _READS if is_public else {}
    return Primitive(
        name,
        infer,
        native,
        derivative,
        reads,
        settings,
        forward=compute,
        takes="stored",
        checks=is_public,
    )


def _multiply(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.product(a, b) if isinstance(a, View) else gemm.matmul(a, b)


def _shaped(xp: Namespace, array: Array, shape: Dims) -> Array:
    return array if array.shape == shape else xp.reshape(array, shape)


def _flat(xp: Namespace, array: Array, split: int) -> Array:
    shape = array.shape
    if split == 1 and len(shape) == 2:
        return array
    return xp.reshape(array, (math.prod(shape[:split]), math.prod(shape[split:])))


def _infer(x: Shaped, y: Shaped, x_num_col_dims: int, y_num_col_dims: int) -> Signature:
    rows, x_inner = x.shape[:x_num_col_dims], x.shape[x_num_col_dims:]
    y_inner, columns = y.shape[:y_num_col_dims], y.shape[y_num_col_dims:]
    if x_inner != y_inner:
        m, k, other_k, n = map(size_of, (rows, x_inner, y_inner, columns))
        if k != other_k and UNKNOWN not in (k, other_k):
            raise ValueError(
                f"x of shape {list(x.shape)} flattens to [{m}, {k}] and y of shape {list(y.shape)} "
                f"to [{other_k}, {n}], but {k} != {other_k}; check the shapes, x_num_col_dims "
                f"({x_num_col_dims}) and y_num_col_dims ({y_num_col_dims})"
            )
    return rows + columns, x.dtype


def _forward(xp: Namespace, x: Array, y: Array, x_num_col_dims: int, y_num_col_dims: int) -> Array:
    product = _multiply(xp, _flat(xp, x, x_num_col_dims), _flat(xp, y, y_num_col_dims))
    return _shaped(xp, product, x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:])


def _product_like(xp: Namespace, operand: Array, left: Array, right: Array) -> Array:
    """Return ``left @ right`` in the shape of ``operand``, and transposed in memory if it is."""
    strides = operand.strides
    if len(strides) == 2 and strides[0] < strides[1] and operand.shape[0] == len(left):
        return _multiply(xp, right.T, left.T).T
    return _shaped(xp, _multiply(xp, left, right), operand.shape)


def _grad_x(
    xp: Namespace, g: Array, x: Array, y: Array, x_num_col_dims: int, y_num_col_dims: int
) -> Array:
    return _product_like(xp, x, _flat(xp, g, x_num_col_dims), _flat(xp, y, y_num_col_dims).T)


def _grad_y(
    xp: Namespace, g: Array, x: Array, y: Array, x_num_col_dims: int, y_num_col_dims: int
) -> Array:
    return _product_like(xp, y, _flat(xp, x, x_num_col_dims).T, _flat(xp, g, x_num_col_dims))


def _derivative(
    emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand, y: Operand, **splits: int
) -> Operand:
    return emit(_GRADIENTS[i], g, x, y, **splits)


_SPLITS = ("x_num_col_dims", "y_num_col_dims")
_GRADIENTS = (
    _product("matmul_with_flatten_grad_x", like(1), _grad_x, settings=_SPLITS),
    _product("matmul_with_flatten_grad_y", like(2), _grad_y, settings=_SPLITS),
)
MATMUL_WITH_FLATTEN = _product("matmul_with_flatten", _infer, _forward, _derivative, _SPLITS)


def _infer_matmul(x: Shaped, y: Shaped) -> Signature:
    k, other_k = x.shape[-1], y.shape[max(y.ndim - 2, 0)]
    if k != other_k and UNKNOWN not in (k, other_k):
        raise ValueError(
            f"cannot multiply x of shape {list(x.shape)} by y of shape {list(y.shape)}: "
            f"the inner lengths are {k} and {other_k}"
        )
    if y.ndim <= 2:
        return x.shape[:-1] + y.shape[1:], x.dtype
    return (*broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]), x.dtype


def _swap(emit: Emit[Operand], x: Operand) -> Operand:
    return emit(TRANSPOSE, x, perm=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _batched_derivative(
    emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand, y: Operand
) -> Operand:
    return emit(BATCHED_GRAD, *((_swap(emit, x), g) if i else (g, _swap(emit, y))))


# When y is one matrix or vector, all the rows of x go through a single product.
def _by_rows(xp: Namespace, x: Array, y: Array, bias: Array | None = None) -> Array:
    product = _forward(xp, x, y, x.ndim - 1, 1)
    return product if bias is None else _biased(xp, product, bias)


def _biased(xp: Any, product: Array, bias: Array) -> Array:
    assert ADD.native is not None
    is_recorded = isinstance(product, View)
    result: Array = ADD.native.record(xp, product, bias) if is_recorded else run(ADD, product, bias)
    return result


def _by_rows_derivative(
    emit: Emit[Operand],
    i: int,
    g: Operand,
    result: Operand,
    x: Operand,
    y: Operand,
    bias: Operand | None = None,
) -> Operand:
    if i == 2 and bias is not None:
        return emit(SUM_LIKE, g, bias)
    return emit(_BY_ROWS_GRADIENTS[i], g, x, y)


def _infer_linear(x: Shaped, weight: Shaped, bias: Shaped | None = None) -> Signature:
    shape, (inputs, outputs) = x.shape, weight.shape
    if not shape or (shape[-1] != inputs and UNKNOWN not in (shape[-1], inputs)):
        raise ValueError(
            f"the last axis of input must have length {inputs} (in_features), "
            f"but its shape is {list(shape)}"
        )
    result = (*shape[:-1], outputs)
    if bias is not None and not agree(broadcast(result, bias.shape), result):
        raise ValueError(f"bias must have shape [{outputs}], not {list(bias.shape)}")
    return result, x.dtype


_BY_ROWS_GRADIENTS = (
    _product("matmul_grad_x", like(1), lambda xp, g, x, y: _grad_x(xp, g, x, y, x.ndim - 1, 1)),
    _product("matmul_grad_y", like(2), lambda xp, g, x, y: _grad_y(xp, g, x, y, x.ndim - 1, 1)),
)
MATMUL = _product("matmul", _infer_matmul, _by_rows, _by_rows_derivative)
#: The same product with a bias, if there is one.
LINEAR = _product("linear", _infer_linear, _by_rows, _by_rows_derivative)
BATCHED = Primitive(
    "batched_matmul",
    _infer_matmul,
    None,
    _batched_derivative,
    _READS,
    forward=lambda xp, x, y: xp.matmul(x, y),
    checks=True,
    broadcasts=True,
)
BATCHED_GRAD = Primitive(
    "batched_matmul_grad",
    lambda x, y: (_infer_matmul(x, y)[0], COMPUTE[x.dtype]),
    forward=BATCHED.forward,
    takes="unrounded",
)


def _factors(x: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor]:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x._data.dtype is y._data.dtype):
        x, y = pair(x, y)
    if x._data.dtype not in COMPUTE:
        raise TypeError(f"x and y must be {FLOAT_NAMES}, not {x.dtype}; convert them with cast")
    return x, y


def _split(name: str, split: object, factor: Tensor) -> int:
    number = split if type(split) is int else _checks.integer(f"{name}_num_col_dims", split)
    if not 0 < number < factor._data.ndim:
        raise ValueError(
            f"{name}_num_col_dims must leave at least one axis on each side, but it is {number} "
            f"and {name} has shape {factor.shape}"
        )
    return number


def matmul_with_flatten(
    x: TensorLike,
    y: TensorLike,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    *,
    name: str | None = None,
) -> Tensor:
    r"""Matrix multiplication of two tensors, each first flattened into a matrix.

    The dtype of a factor may be float64, float32, float16 or bfloat16. Two different float types
    give float64 if either is float64, and otherwise float32; an integer factor takes the float type
    of the other. 16-bit inputs accumulate in float32 and are rounded once.

    With :math:`X` and :math:`Y` the flattened inputs, the product is :math:`XY`. Given its gradient
    :math:`G`, that of ``x`` is :math:`GY^\top` and that of ``y`` is :math:`X^\top G`; none is
    computed for an input whose ``stop_gradient`` is True. To check them numerically with
    :func:`~oarlock.testing.check_grad`, see :doc:`/guides/gradient_check`.

    Parameters
    ----------
    x : Tensor or array_like
        The left factor, with at least two axes.
    y : Tensor or array_like
        The right factor, with at least two axes.
    x_num_col_dims : int, default 1
        How many leading axes of ``x`` become the rows of its matrix; the rest become the columns.
    y_num_col_dims : int, default 1
        How many leading axes of ``y`` become the rows of its matrix; the rest become the columns.
    name : str, optional
        A label, which has no effect.

    Returns
    -------
    Tensor
        The product, of shape ``x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:]``.

    Raises
    ------
    TypeError
        If the factors' common dtype is not a float type.
    ValueError
        If the columns of ``x`` and the rows of ``y`` differ in number, or if ``x_num_col_dims`` or
        ``y_num_col_dims`` leaves no axis on one side.

    Examples
    --------
    >>> import oarlock as ol
    >>> images = ol.arange(8, dtype="float32").reshape([2, 2, 2])
    >>> w = ol.Parameter(ol.ones([4, 1]))
    >>> out = ol.matmul_with_flatten(images, w)  # each 2x2 image is a row of 4
    >>> out.tolist()
    [[6.0], [22.0]]
    >>> out.sum().backward()
    >>> w.grad.tolist()
    [[4.0], [6.0], [8.0], [10.0]]
    >>> ol.matmul_with_flatten(ol.ones([3, 4, 2, 9]), ol.ones([3, 6, 1, 2, 3]), 2, 2).shape
    [3, 4, 1, 2, 3]
    """
    x, y = _factors(x, y)
    a, b = _split("x", x_num_col_dims, x), _split("y", y_num_col_dims, y)
    return apply(MATMUL_WITH_FLATTEN, x, y, x_num_col_dims=a, y_num_col_dims=b)


@method("matmul", "__matmul__")
def matmul(
    x: TensorLike,
    y: TensorLike,
    transpose_x: bool = False,
    transpose_y: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """Matrix multiplication of vectors, matrices or batches of matrices: the ``@`` operator.

    As in NumPy, the last two axes are the matrix and the batch axes before them broadcast.

    The dtype of a factor may be float64, float32, float16 or bfloat16. Two different float types
    give float64 if either is float64, and otherwise float32; an integer factor takes the float type
    of the other. 16-bit inputs accumulate in float32 and are rounded once.

    Parameters
    ----------
    x : Tensor or array_like
        The left factor, with at least one axis.
    y : Tensor or array_like
        The right factor, with at least one axis.
    transpose_x : bool, default False
        True swaps the last two axes of the left factor first. A vector is left as it is.
    transpose_y : bool, default False
        True swaps the last two axes of the right factor first. A vector is left as it is.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    TypeError
        If the factors' common dtype is not a float type.
    ValueError
        If a factor is a scalar, the inner lengths differ, or the batch axes do not broadcast.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.matmul([[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]], transpose_y=True).tolist()
    [[11.0, 17.0]]
    >>> ol.ones([5, 2, 3]).matmul(ol.ones([3, 4])).shape
    [5, 2, 4]
    """
    x, y = _factors(x, y)
    if not (x._data.ndim and y._data.ndim):
        raise ValueError(
            f"x and y must each have an axis, but their shapes are {x.shape} and {y.shape}; "
            "use * to scale"
        )
    if transpose_x is not False and _checks.flag("transpose_x", transpose_x) and x.ndim > 1:
        x = _swap(apply, x)
    if transpose_y is not False and _checks.flag("transpose_y", transpose_y) and y.ndim > 1:
        y = _swap(apply, y)
    if y._data.ndim <= 2:
        return apply(MATMUL, x, y)
    return apply(BATCHED, x, y) if x.ndim > 1 else apply(MATMUL, _swap(apply, y), x)


@method("__rmatmul__")
def _reflected_matmul(y: Tensor, x: TensorLike) -> Tensor:
    return matmul(x, y)
