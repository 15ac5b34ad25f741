"""The Tensor class. Its arithmetic is attached by ``oarlock.ops``, which builds on it."""

import functools
import inspect
import operator
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from oarlock import _checks, _writes
from oarlock._dtypes import COMPUTE, Array, DType, float64
from oarlock._runtime import devices
from oarlock.ir import UNKNOWN, DTypeLike, Operation, Type, Value, size_of
from oarlock.regularizer import Regularizer
from oarlock.tensor._convert import (
    as_array,
    as_dtype,
    as_values,
    contents,
    convert,
    own_copy,
    widen,
)
from oarlock.tensor._scipy import is_scipy_sparse, rows_of
from oarlock.tensor._sparse import Gradient, SparseRows
from oarlock.tensor._types import Index, Integers, TensorLike


class Settings(NamedTuple):
    """What optimizers read from a parameter, beside its values and gradient."""

    need_clip: bool = True
    regularizer: Regularizer | None = None
    learning_rate: float = 1.0


GradSource: TypeAlias = Literal["plain", "scaled", "given"]
Operator: TypeAlias = Callable[["Tensor", TensorLike], "Tensor"]
Function = TypeVar("Function", bound=Callable[..., object])

DEFAULT_SETTINGS = Settings()

_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
}


class Tensor(Value):
    """A multidimensional array with automatic differentiation (autograd).

    It supports ``+ - * / ** @``, comparisons and NumPy's indexing. On the CPU,
    ``numpy.asarray(tensor)`` shares its memory. NumPy's functions take it as a plain array, and
    pass no gradient back.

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
    >>> x = ol.Tensor([1.0, 2.0], stop_gradient=False)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.], dtype=float32, place=cpu, stop_gradient=True)
    >>> x.size, x.place, ol.ones([2, 3]).T.shape
    (2, 'cpu', [3, 2])
    """

    __slots__ = ("_backward_done", "_grad", "_grad_source", "_settings", "name")

    name: str | None
    _grad: Gradient | None
    #: While there is a gradient: whether a backward pass from a loss that was not scaled has added
    #: to it, or only those through a scaler have, or it came from the caller.
    _grad_source: GradSource
    _backward_done: bool
    _settings: Settings

    if TYPE_CHECKING:  # what `method` attaches
        __add__: ClassVar[Operator]
        __radd__: ClassVar[Operator]
        __sub__: ClassVar[Operator]
        __rsub__: ClassVar[Operator]
        __mul__: ClassVar[Operator]
        __rmul__: ClassVar[Operator]
        __truediv__: ClassVar[Operator]
        __rtruediv__: ClassVar[Operator]
        __pow__: ClassVar[Operator]
        __rpow__: ClassVar[Operator]
        __matmul__: ClassVar[Operator]
        __rmatmul__: ClassVar[Operator]
        __lt__: ClassVar[Operator]
        __le__: ClassVar[Operator]
        __gt__: ClassVar[Operator]
        __ge__: ClassVar[Operator]

        def __eq__(self, other: object) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: object) -> "Tensor": ...  # type: ignore[override]
        def __neg__(self) -> "Tensor": ...
        def __abs__(self) -> "Tensor": ...
        def __getitem__(self, key: Index) -> "Tensor": ...
        def __setitem__(self, key: Index, value: TensorLike) -> None: ...
        @property
        def T(self) -> "Tensor": ...
        def abs(self, *, name: str | None = None) -> "Tensor": ...
        def exp(self, *, name: str | None = None) -> "Tensor": ...
        def log(self, *, name: str | None = None) -> "Tensor": ...
        def sqrt(self, *, name: str | None = None) -> "Tensor": ...
        def tanh(self, *, name: str | None = None) -> "Tensor": ...
        def sum(
            self,
            axis: Integers | None = None,
            dtype: DTypeLike | None = None,
            keepdim: bool = False,
            *,
            name: str | None = None,
        ) -> "Tensor": ...
        def mean(
            self, axis: Integers | None = None, keepdim: bool = False, *, name: str | None = None
        ) -> "Tensor": ...
        def argmax(self, axis: int | None = None, keepdim: bool = False) -> "Tensor": ...
        def matmul(
            self,
            y: TensorLike,
            transpose_x: bool = False,
            transpose_y: bool = False,
            *,
            name: str | None = None,
        ) -> "Tensor": ...
        def reshape(self, shape: Integers, *, name: str | None = None) -> "Tensor": ...
        def transpose(self, perm: Integers, *, name: str | None = None) -> "Tensor": ...
        def cast(self, dtype: DTypeLike) -> "Tensor": ...
        def astype(self, dtype: DTypeLike) -> "Tensor": ...
        def clone(self) -> "Tensor": ...
        def detach(self) -> "Tensor": ...
        def cpu(self) -> "Tensor": ...
        def cuda(self, device_id: int | None = None) -> "Tensor": ...
        def backward(
            self, grad_tensor: TensorLike | None = None, retain_graph: bool = False
        ) -> None: ...

    def __init__(
        self,
        data: TensorLike,
        dtype: DTypeLike | None = None,
        place: str | None = None,
        stop_gradient: bool = True,
    ) -> None:
        dtype = None if dtype is None else as_dtype(dtype)
        array = as_array("data", data) if dtype is None else as_values("data", data, dtype)
        array = own_copy(array, array.dtype if dtype is None else dtype)
        self._become_leaf(array if place is None else devices.move(array, place), "constant")
        self.stop_gradient = stop_gradient

    def _become_leaf(self, data: Array | Type, kind: str) -> Self:
        """Hold ``data``, with no copy, as the stopped result of an operation with no operands."""
        self._op = op = Operation.__new__(Operation)
        self._data = data
        self._index = 0
        self._grad = None
        self.name = None
        self._backward_done = False
        self._settings = DEFAULT_SETTINGS
        self._stop_flags = op._stop_flags = [True]
        op._name = kind
        op._primitive = None
        op._operands = ()
        op._attributes = {}
        op._types = ((data.shape, data.dtype),)
        op._results = (weakref.ref(self),)
        op._serial = 0
        return self

    @property
    def size(self) -> int:
        """The number of elements, or -1 where a program does not know it yet."""
        return size_of(self._data.shape)

    @property
    def place(self) -> str:
        """The device that holds the values: ``"cpu"`` or ``"gpu:N"``."""
        return devices.place_of(contents(self))

    @property
    def grad(self) -> "Tensor | SparseRows | None":
        """The gradient that backward passes have accumulated, or None.

        It is a Tensor, or :class:`~oarlock.SparseRows` for a sparse gradient. You may assign one,
        or a ``scipy.sparse`` matrix: a float array is not copied, and a wrong shape or device
        raises ``ValueError``.
        """
        gradient = self._grad
        return gradient if gradient is None or type(gradient) is SparseRows else wrap(gradient)

    @grad.setter
    def grad(self, gradient: TensorLike | SparseRows | None) -> None:
        data = self._data
        if gradient is None or (
            type(gradient) is type(data) is np.ndarray
            and gradient.shape == data.shape
            and gradient.dtype is data.dtype
        ):
            self._grad, self._grad_source = gradient, "given"
            return
        if is_scipy_sparse(gradient):
            gradient = rows_of("grad", gradient, data.shape, self.place)
        if isinstance(gradient, SparseRows):
            values = as_array("grad", gradient.values)
            fits = data.ndim > 0 and values.shape[1:] == data.shape[1:]
        else:
            values = as_array("grad", gradient, float64)
            if not (devices.is_array(gradient) and values.dtype in COMPUTE):
                values = devices.move(convert(values, COMPUTE.get(data.dtype, float64)), self.place)
            gradient, fits = values, values.shape == data.shape
        if not fits:
            raise ValueError(
                f"grad has shape {list(values.shape)}, which does not fit a tensor of shape "
                f"{self.shape}; reshape it"
            )
        if devices.place_of(values) != self.place:
            raise ValueError(
                f"grad is on {devices.place_of(values)} but the tensor is on {self.place}; "
                "move it with .cpu() or .cuda()"
            )
        self._grad, self._grad_source = gradient, "given"

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Clear the accumulated gradient.

        Parameters
        ----------
        set_to_zero : bool, default False
            False sets the gradient to None; True fills an existing gradient with zeros.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> w.sum().backward()
        >>> w.clear_gradient(set_to_zero=True)  # a second name
        >>> w.grad.tolist()
        [0.0, 0.0]
        >>> w.clear_grad()
        >>> print(w.grad)
        None
        """
        set_to_zero = set_to_zero is not False and _checks.flag("set_to_zero", set_to_zero)
        gradient = self._grad
        self._grad_source = "given"
        if set_to_zero and isinstance(gradient, SparseRows):  # dense zeros would list every row
            no_values = devices.empty((0, *self._data.shape[1:]), self.dtype, self.place)
            self._grad = SparseRows(np.zeros(0, np.int64), no_values)
        elif set_to_zero and gradient is not None:
            self._grad = devices.zeros(self._data.shape, self.dtype, self.place)
        else:
            self._grad = None

    clear_gradient = clear_grad

    def numpy(self) -> Array:
        """Convert to a NumPy array, which is always a copy on the CPU.

        Raises
        ------
        RuntimeError
            If the tensor belongs to a static program, and so has no values.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.to_tensor([1.0, 2.0]).numpy()
        array([1., 2.], dtype=float32)
        """
        return self.__array__(copy=True)

    def tolist(self) -> Any:
        """Return the values as nested lists of Python numbers.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.arange(4).reshape([2, 2]).tolist()
        [[0, 1], [2, 3]]
        """
        return self.__array__().tolist()

    def item(self) -> Any:
        """Return the only element as a Python scalar: a float, an int or a bool.

        Raises
        ------
        ValueError
            If the tensor does not have exactly one element.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.to_tensor([1.5, 2.0]).sum().item()
        3.5
        """
        if contents(self).size != 1:
            raise ValueError(
                f"a tensor of shape {self.shape} is not one number; reduce it or use tolist()"
            )
        return self.__array__().item()

    def set_value(self, value: TensorLike) -> None:
        """Overwrite the values in place.

        Parameters
        ----------
        value : array_like
            The new values, which are converted to the tensor's dtype and device.

        Raises
        ------
        ValueError
            If ``value`` does not have the tensor's shape; it is not broadcast.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([0.0, 0.0])
        >>> w.set_value([1, 2])
        >>> w.tolist()
        [1.0, 2.0]
        """
        self._write(..., self._fit("value", value))

    def _fit(self, name: str, value: object) -> Array:
        """Return ``value`` as an array that can replace this tensor's values."""
        array = as_values(name, value, self.dtype)
        if array.shape != contents(self).shape:
            raise ValueError(f"{name} must have shape {self.shape}, not {list(array.shape)}")
        return array

    def _write(self, index: Any, array: Array) -> None:
        with devices.using(self.place):
            self._data[index] = devices.move(convert(array, self.dtype), self.place)
        _writes.record([_writes.stamp_of(self._data)])

    def _relocate(self, place: str, dtype: DType) -> None:
        """Keep this leaf, and its gradient, in another place or type from now on."""

        def moved(array: Array) -> Array:
            result: Array = devices.move(convert(array, dtype), place)
            return result

        data = moved(self._data)
        gradient = self._grad
        if data is self._data:
            return
        if isinstance(gradient, SparseRows):
            self._grad = SparseRows(gradient.rows, moved(gradient.values))
        elif gradient is not None:
            self._grad = moved(gradient)
        self._data = data
        self._op._types = ((data.shape, dtype),)
        _writes.record([_writes.stamp_of(data)])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        array = contents(self)
        if type(array) is not np.ndarray:
            if copy is False:
                raise ValueError(f"a tensor on {self.place} cannot share memory with NumPy")
            array, copy = devices.move(array, "cpu"), None
        return np.array(array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *inputs: object, **options: object) -> Any:
        # So that array * tensor is a Tensor, while array -= tensor still writes into the array.
        is_operator = ufunc in _REFLECTED and how == "__call__" and not options
        if is_operator and not isinstance(inputs[0], Tensor):
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        return self.__array_function__(getattr(ufunc, how), (), inputs, options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        options: Mapping[str, object],
    ) -> object:
        return function(*_as_numpy(args), **{key: _as_numpy(options[key]) for key in options})

    def __dlpack__(self, **options: Any) -> Any:
        return contents(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return contents(self).__dlpack_device__()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.__array__())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.ndim or self._data.shape[0] == UNKNOWN:
            raise TypeError(f"a tensor of shape {self.shape} has no length")
        return int(self._data.shape[0])

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy or a pickle is a new leaf: it takes the values and settings, but not the graph.
        state = (self.stop_gradient, self.name, tuple(self._settings))
        return _restore, (type(self), contents(self), *state)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        if type(self._data) is Type:
            values, place = f"shape={self.shape}", ""
        else:
            values = np.array2string(widen(self.__array__()), separator=", ", prefix=prefix)
            place = f"place={self.place}, "
        return f"{prefix}{values}, dtype={self.dtype}, {place}stop_gradient={self.stop_gradient})"


def _as_numpy(item: object) -> Any:
    """Replace the tensors among NumPy's arguments by read-only arrays, so no write goes unseen."""
    if isinstance(item, Tensor):
        view = item.__array__().view()
        view.flags.writeable = False
        return view
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(_as_numpy, item))
    return item


def wrap(array: Array) -> Tensor:
    """Return a stopped Tensor that shares the memory of ``array``."""
    return Tensor.__new__(Tensor)._become_leaf(array, "constant")


def _restore(
    kind: type[Tensor], array: Array, stop: bool, name: str | None, settings: tuple[Any, ...]
) -> Tensor:
    tensor = kind.__new__(kind)._become_leaf(array, "constant" if kind is Tensor else "parameter")
    tensor.stop_gradient = stop
    tensor.name = name
    tensor._settings = Settings(*settings)
    return tensor


def _as_method(function: Callable[..., object], name: str) -> object:
    """Return a copy of ``function`` whose signature and docstring treat its first argument as self.

    The copy runs the same code, where a wrapper would add a call to every operation.
    """
    signature = inspect.signature(function)
    first, *rest = signature.parameters.values()
    if first.name == "self" or not function.__doc__:
        return function
    copy: Any = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    functools.update_wrapper(copy, function)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__qualname__ = f"Tensor.{name}"
    copy.__signature__ = signature.replace(parameters=[first.replace(name="self"), *rest])
    first_entry = re.compile(rf"^{first.name} : .*\n(?: .*\n)+", re.MULTILINE)
    copy.__doc__ = first_entry.sub("", inspect.cleandoc(function.__doc__))
    return copy


def method(*names: str) -> Callable[[Function], Function]:
    """Make a function, whose first argument is a tensor, a method of Tensor under ``names``."""

    def attach(function: Function) -> Function:
        for name in names:
            setattr(Tensor, name, _as_method(function, name))
        return function

    return attach
