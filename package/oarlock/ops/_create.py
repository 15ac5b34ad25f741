"""New tensors: from data, filled with one value, or counting up."""

import numpy as np

from oarlock import _checks
from oarlock._dtypes import COMPUTE, Array, DType, float32, float64, int64
from oarlock._runtime import devices
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import Namespace, Primitive
from oarlock.ir import Dims, DTypeLike
from oarlock.ops._operands import integers
from oarlock.tensor._convert import as_array, as_dtype, check_fits, convert
from oarlock.tensor._tensor import Tensor, wrap
from oarlock.tensor._types import Integers, Number, TensorLike


def _full(xp: Namespace, shape: Dims, value: float, dtype: DType, place: str) -> Array:
    array: Array = devices.empty(shape, dtype, place)
    with devices.using(place):
        array[...] = dtype.type(value)
    return array


FULL = Primitive(
    "full",
    lambda shape, dtype, **_: (shape, dtype),
    forward=_full,
    settings=("shape", "value", "dtype", "place"),
)


def _number(name: str, value: object) -> float:
    """Return one real number, which may be infinite, as a Python bool, int or float."""
    array = as_array(name, value, float64)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, not an array of shape {list(array.shape)}")
    number: float = array.item()
    return number


def to_tensor(
    data: TensorLike,
    dtype: DTypeLike | None = None,
    place: str | None = None,
    stop_gradient: bool = True,
) -> Tensor:
    """Create a Tensor from a copy of a number, list, array or tensor.

    Parameters
    ----------
    data : array_like
        A number, a nested list, a Tensor, or an array from NumPy, CuPy or DLPack. It is copied.
    dtype : str or dtype, optional
        The data type: a float type, an integer type or bool. By default an array keeps its own,
        Python floats become float32 and Python integers int64.
    place : str, optional
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``. By default, where the data already is.
    stop_gradient : bool, default True
        True computes no gradient for this tensor. False makes a backward pass fill its ``grad``,
        and needs a float dtype.

    Raises
    ------
    TypeError
        If ``data`` does not hold real numbers, or if ``stop_gradient`` is False and the dtype is
        not a float type.
    ValueError
        If nested lists differ in length, or if a Python number does not fit an integer ``dtype``.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.to_tensor([[1, 2], [3, 4.5]])
    Tensor([[1. , 2. ],
            [3. , 4.5]], dtype=float32, place=cpu, stop_gradient=True)
    """
    return Tensor(data, dtype, place, stop_gradient)


def full(
    shape: Integers,
    fill_value: Number,
    dtype: DTypeLike | None = None,
    *,
    place: str = "cpu",
    name: str | None = None,
) -> Tensor:
    """Create a tensor filled with a constant.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    fill_value : number
        The value of every element.
    dtype : str or dtype, optional
        The data type: a float type, an integer type or bool. By default, bool for a bool and
        otherwise float32.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If a length is negative, or if ``fill_value`` does not fit an integer ``dtype``.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.full([2], 0.5).tolist()
    [0.5, 0.5]
    """
    value = _number("fill_value", fill_value)
    dtype = as_dtype((bool if type(value) is bool else float32) if dtype is None else dtype)
    check_fits("fill_value", dtype, value)
    lengths = integers("shape", shape, at_least=0)
    return apply(FULL, shape=lengths, value=value, dtype=dtype, place=devices.resolve(place))


def zeros(
    shape: Integers, dtype: DTypeLike | None = None, *, place: str = "cpu", name: str | None = None
) -> Tensor:
    """Return a tensor of zeros.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    dtype : str or dtype, optional
        The data type: a float type, an integer type or bool. By default, float32.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.zeros([1, 2]).tolist()
    [[0.0, 0.0]]
    """
    return full(shape, 0, dtype, place=place)


def ones(
    shape: Integers, dtype: DTypeLike | None = None, *, place: str = "cpu", name: str | None = None
) -> Tensor:
    """Return a tensor of ones.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    dtype : str or dtype, optional
        The data type: a float type, an integer type or bool. By default, float32.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.ones([3], "int64").tolist()
    [1, 1, 1]
    """
    return full(shape, 1, dtype, place=place)


def arange(
    start: Number = 0,
    end: Number | None = None,
    step: Number = 1,
    dtype: DTypeLike | None = None,
    *,
    place: str = "cpu",
    name: str | None = None,
) -> Tensor:
    """Return evenly spaced values from ``start`` up to, but not including, ``end``.

    Parameters
    ----------
    start : number, default 0
        The first value. Given alone, it is the end, and the first value is 0.
    end : number, optional
        The end of the range, which is left out. By default ``start`` is the end.
    step : number, default 1
        The spacing between values; a negative one counts down.
    dtype : str or dtype, optional
        The data type. By default, int64 if ``start``, ``end`` and ``step`` are integers, and
        otherwise float32.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If ``step`` is 0, or if a value does not fit an integer ``dtype``.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.arange(3).tolist(), ol.arange(1, 2, 0.25).tolist()
    ([0, 1, 2], [1.0, 1.25, 1.5, 1.75])
    """
    given = {"start": 0, "end": start} if end is None else {"start": start, "end": end}
    bounds = []
    for argument, value in (given | {"step": step}).items():
        _checks.real(argument, value)
        bounds.append(_number(argument, value))
    first, stop, spacing = bounds
    if not spacing:
        raise ValueError("step must not be 0")
    values = np.arange(first, stop, spacing)
    dtype = as_dtype((float32 if values.dtype in COMPUTE else int64) if dtype is None else dtype)
    check_fits("the value", dtype, *values[:1].tolist(), *values[-1:].tolist())
    return wrap(devices.move(convert(values, dtype), place))
