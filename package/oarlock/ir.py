"""The intermediate representation (IR): the graph that autograd walks and static mode runs."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, DType

__all__ = ["Operation", "Program", "Value"]

#: The length of an axis that is not known until a program is fed.
UNKNOWN = -1

Dims: TypeAlias = tuple[int, ...]
Signature: TypeAlias = tuple[Dims, DType]
DTypeLike: TypeAlias = str | type | DType


def size_of(shape: Dims) -> int:
    """Return the number of elements, which is unknown if any length is."""
    return UNKNOWN if UNKNOWN in shape else math.prod(shape)


class Type(NamedTuple):
    """The shape and dtype of a value that has no contents yet."""

    shape: Dims
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)


#: What a shape rule reads: an array, or what stands for one in a program.
Shaped: TypeAlias = Array | Type


class Shape(list[int]):
    """A list of lengths, as Paddle gives, that also equals the tuple that NumPy gives."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Value:
    """A value of the intermediate representation (IR): one result of an operation.

    Every :class:`~oarlock.Tensor` is a value.

    Examples
    --------
    >>> import oarlock as ol
    >>> y = ol.exp(ol.ones([2, 3]))
    >>> isinstance(y, ol.ir.Value), y.shape, y.ndim, y.dtype, y.stop_gradient
    (True, [2, 3], 2, dtype('float32'), True)
    """

    __slots__ = ("__weakref__", "_data", "_index", "_op", "_stop_flags")

    _data: Any  # anything with a shape and a dtype: a Type here, an array in an eager Tensor
    _op: "Operation"
    _index: int
    _stop_flags: list[bool]

    @property
    def shape(self) -> list[int]:
        """The shape: a list of the length of each axis, -1 where a program does not know it yet."""
        return Shape(self._data.shape)

    @property
    def dtype(self) -> DType:
        """The data type of the elements, as a NumPy dtype."""
        dtype: DType = self._data.dtype
        return dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions (axes), also called the rank."""
        return len(self._data.shape)

    @property
    def stop_gradient(self) -> bool:
        """Whether backpropagation stops here; the opposite of PyTorch's ``requires_grad``.

        It is True by default for a new tensor and False for a parameter. The result of an operation
        has False if it is a float and a gradient can flow to one of its inputs. Setting it to False
        on integers or bools raises ``TypeError``.

        The flag is stored in the intermediate representation (:mod:`oarlock.ir`): the
        :class:`~oarlock.ir.Operation` that defines the value has a ``stop_gradient`` attribute, a
        list with one bool for each result. This property reads and writes its own entry of that
        list, so the two always agree.

        Examples
        --------
        >>> import oarlock as ol
        >>> y = ol.Parameter([1.0, 2.0]) * 2
        >>> y.stop_gradient = True
        >>> y.get_defining_op().attribute("stop_gradient")
        [True]
        """
        return self._stop_flags[self._index]

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        self._stop_flags[self._index] = _stop_flag(stop, self.dtype)

    def get_defining_op(self) -> "Operation":
        """Return the operation that produced this value.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> print(w.sum().get_defining_op())
        (%1) = "sum" (%0) {axis:[0],keepdim:false,stop_gradient:[false]} : (2xf32) -> f32
        """
        return self._op

    def __repr__(self) -> str:
        return f"Value(shape={self.shape}, dtype={self.dtype}, stop_gradient={self.stop_gradient})"


def _stop_flag(stop: object, dtype: DType) -> bool:
    flag = _checks.flag("stop_gradient", stop)
    if not flag and dtype.kind in "biu":
        raise TypeError(f"stop_gradient cannot be False for {dtype} values; cast them to a float")
    return flag


class Operation:
    """An operation of the IR: a node of the computation graph, with operands and attributes.

    An operation that has results has the attribute ``stop_gradient``, with one bool for each.
    In eager mode a stopped operation does not keep its operands alive, and a backward pass makes
    the operations that it frees forget theirs.

    Parameters
    ----------
    name : str
        The name of the operator, such as ``"add"``.
    operands : sequence of Value, default ()
        The values that it reads.
    result_types : sequence of (shape, dtype), default ()
        The type of each result.
    attributes : dict, optional
        Its attributes, by name. By default it has only ``stop_gradient``, which is False for a
        float result if it is False for any operand.

    Examples
    --------
    >>> import oarlock as ol
    >>> w = ol.Parameter([[1.0], [2.0]])
    >>> y = ol.matmul_with_flatten(ol.ones([3, 2]), w)
    >>> op = y.get_defining_op()
    >>> isinstance(op, ol.ir.Operation), op.attribute("stop_gradient")
    (True, [False])
    >>> y.stop_gradient = True
    >>> op.attribute("stop_gradient")
    [True]
    """

    __slots__ = (
        "_attributes",
        "_name",
        "_operands",
        "_output",
        "_primitive",
        "_program",
        "_results",
        "_serial",
        "_stop_flags",
        "_time",
        "_types",
        "_weak_operands",
    )

    # Results are held weakly, so that an eager graph has no cycles and is freed at once.
    _results: tuple[Callable[[], Value | None], ...]
    # A stopped eager operation's operands: weak references, with their types.
    _weak_operands: list[tuple[Callable[[], Value | None], tuple[Signature, ...]]]
    _serial: int  # rises in the order of creation; 0 where backward has nothing to go through
    _output: Array | None  # the array of the result, while a backward pass may need it
    _time: int  # the write clock when an eager operation ran
    _program: "Program"  # where a symbolic operation was first appended

    def __init__(
        self,
        name: str,
        operands: Sequence[Value] = (),
        result_types: Sequence[tuple[Sequence[int], DTypeLike]] = (),
        attributes: Mapping[str, object] | None = None,
    ) -> None:
        self._name = name
        self._primitive: Any = None  # an autograd Primitive, which is defined above this layer
        self._serial = 0
        self._operands: tuple[Any, ...] = tuple(operands)  # Tensors, wherever autograd reads them
        self._types = tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in result_types)
        self._results = (lambda: None,) * len(self._types)
        stop = all(operand.stop_gradient for operand in self._operands)
        self._stop_flags = [stop or dtype.kind in "biu" for _, dtype in self._types]
        self._attributes: dict[str, Any] = {}
        for key, value in (attributes or {}).items():
            self.set_attribute(key, value)

    def name(self) -> str:
        """Return the name of the operation.

        Examples
        --------
        >>> import oarlock as ol
        >>> (ol.ones([2]) + 1).get_defining_op().name()
        'add'
        """
        return self._name

    def operands(self) -> list[Value]:
        """Return the operands: the input values of the operation.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> ol.exp(w).get_defining_op().operands()[0] is w
        True
        """
        if not hasattr(self, "_weak_operands"):
            return list(self._operands)
        return [
            value if (value := alive()) is not None else Operation("freed", (), types).results()[0]
            for alive, types in self._weak_operands
        ]

    def results(self) -> list[Value]:
        """Return the results: the output values of the operation.

        Examples
        --------
        >>> import oarlock as ol
        >>> y = ol.exp(ol.ones([2]))
        >>> y.get_defining_op().results()[0] is y
        True
        """
        values = [self._result(index) for index in range(len(self._types))]
        self._results = tuple(map(weakref.ref, values))
        return values

    def _result(self, index: int) -> Value:
        """Return a result, or a stand-in without contents for one that has been freed."""
        value = self._results[index]()
        if value is None:
            value = Value()
            value._data = Type(*self._types[index])
            value._op = self
            value._index = index
            value._stop_flags = self._stop_flags
        return value

    def attrs(self) -> dict[str, Any]:
        """Return a copy of all the attributes, by name.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.ones([2, 3]).sum(axis=1).get_defining_op().attrs()
        {'axis': (1,), 'keepdim': False, 'stop_gradient': [True]}
        """
        flags = {"stop_gradient": list(self._stop_flags)} if self._stop_flags else {}
        return dict(sorted((self._attributes | flags).items()))

    def has_attribute(self, key: str) -> bool:
        """Say whether the operation has an attribute.

        Parameters
        ----------
        key : str
            The name of the attribute.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.ones([2]).get_defining_op().has_attribute("stop_gradient")
        True
        >>> ol.ir.Operation("no_results").has_attribute("stop_gradient")
        False
        """
        return key in self.attrs()

    def attribute(self, key: str) -> Any:
        """Return the value of an attribute.

        Parameters
        ----------
        key : str
            The name of the attribute.

        Raises
        ------
        ValueError
            If the operation has no such attribute.

        Examples
        --------
        >>> import oarlock as ol
        >>> y = ol.matmul_with_flatten(ol.ones([2, 3, 4]), ol.ones([4, 5]), x_num_col_dims=2)
        >>> y.get_defining_op().attribute("x_num_col_dims")
        2
        """
        attributes = self.attrs()
        if key not in attributes:
            raise ValueError(
                f'operation "{self._name}" has no attribute {key!r}; '
                f"it has {', '.join(attributes) or 'none'}"
            )
        return attributes[key]

    def set_attribute(self, key: str, value: object) -> None:
        """Set ``stop_gradient``, or attach an attribute of your own.

        Parameters
        ----------
        key : str
            The name of the attribute.
        value : object
            Its new value.

        Raises
        ------
        ValueError
            If the operation's result depends on this attribute, or if ``stop_gradient`` does not
            have one bool for each result.

        Examples
        --------
        >>> import oarlock as ol
        >>> y = ol.Parameter([1.0, 2.0]) * 2
        >>> y.get_defining_op().set_attribute("stop_gradient", [True])
        >>> y.stop_gradient
        True
        """
        if not isinstance(key, str):
            raise TypeError(f"key must be a str, not {key!r}")
        if key == "stop_gradient":
            count = len(self._types)
            if not count or not isinstance(value, Iterable) or len(value := list(value)) != count:
                raise ValueError(
                    f'stop_gradient takes a list with one bool for each result, and "{self._name}" '
                    f"has {count}; got {value!r}"
                )
            pairs = zip(value, self._types, strict=True)
            self._stop_flags[:] = [_stop_flag(stop, dtype) for stop, (_, dtype) in pairs]
        elif self._primitive is not None and key in self._primitive.settings:
            raise ValueError(
                f'the result of "{self._name}" was derived from {key!r}, so it cannot change; '
                "call the operation again with the new value"
            )
        else:
            self._attributes = self._attributes | {key: value}

    def _format(self, numbers: dict[tuple[int, int], int]) -> str:
        def label(op: Operation, index: int) -> str:
            return f"%{numbers.setdefault((id(op), index), len(numbers))}"

        values = self.operands()
        operands = ", ".join(label(value._op, value._index) for value in values)
        results = ", ".join(label(self, index) for index in range(len(self._types)))
        attributes = ",".join(f"{key}:{_format(value)}" for key, value in self.attrs().items())
        inputs = ", ".join(_format_type(value.shape, value.dtype) for value in values)
        outputs = ", ".join(_format_type(*signature) for signature in self._types) or "()"
        return (
            f'({results}) = "{self._name}" ({operands}) {{{attributes}}} : ({inputs}) -> {outputs}'
        )

    def __repr__(self) -> str:
        return self._format({})


def _format(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format, value))}]"
    return f'"{value}"' if isinstance(value, str) else str(value)


def _format_type(shape: Sequence[int], dtype: DType) -> str:
    element = dtype.name.replace("float", "f").replace("int", "i")
    return "x".join(["?" if length == UNKNOWN else str(length) for length in shape] + [element])


class Block:
    """The operations of a program, in the order in which they were appended."""

    def __init__(self, program: "Program") -> None:
        self._program = program

    @property
    def ops(self) -> list[Operation]:
        return list(self._program._ops)


class Program:
    """A static computation graph: the operations that an :class:`~oarlock.static.Executor` runs.

    Build it under :func:`~oarlock.static.program_guard`, and print it to see its IR.

    Examples
    --------
    >>> import oarlock as ol
    >>> program = ol.static.Program()
    >>> with ol.static.program_guard(program):
    ...     y = ol.tanh(ol.static.data("x", [None, 3]))
    >>> print(program)
    {
        (%0) = "data" () {name:"x",stop_gradient:[true]} : () -> ?x3xf32
        (%1) = "tanh" (%0) {stop_gradient:[true]} : (?x3xf32) -> ?x3xf32
    }
    """

    def __init__(self) -> None:
        self._ops: dict[Operation, list[Value]] = {}  # each with its results, to keep them alive
        self._training: set[Operation] = set()  # the gradient and update operations
        self._dtypes: dict[Operation, DType] = {}  # of each parameter, when it was appended
        self._plans: dict[Hashable, Any] = {}  # what executors have prepared

    def _append(self, op: Operation) -> None:
        self._ops[op] = op.results()
        if op._name == "parameter":
            [(_, dtype)] = op._types
            self._dtypes[op] = dtype
        self._plans.clear()

    def global_block(self) -> Block:
        """Return the program's one block, whose ``ops`` lists the operations.

        Examples
        --------
        >>> import oarlock as ol
        >>> program = ol.static.Program()
        >>> with ol.static.program_guard(program):
        ...     y = ol.static.data("x", [None, 3]).sum()
        >>> [op.name() for op in program.global_block().ops]
        ['data', 'sum']
        """
        return Block(self)

    def all_parameters(self) -> list[Any]:
        """Return the parameters that the program reads.

        Examples
        --------
        >>> import oarlock as ol
        >>> program = ol.static.Program()
        >>> with ol.static.program_guard(program):
        ...     y = ol.static.nn.fc(ol.static.data("x", [None, 3]), 2)
        >>> [(p.name, p.shape) for p in program.all_parameters()]
        [('fc_0.weight', [3, 2]), ('fc_0.bias', [2])]
        """
        return [results[0] for op, results in self._ops.items() if op._name == "parameter"]

    def clone(self, for_test: bool = False) -> "Program":
        """Clone the program; the clone shares its parameters and the operations so far.

        What is appended later to either one does not appear in the other.

        Parameters
        ----------
        for_test : bool, default False
            True leaves out the gradient and update operations, for evaluation; False keeps them.

        Examples
        --------
        >>> import oarlock as ol
        >>> program = ol.static.Program()
        >>> with ol.static.program_guard(program):
        ...     loss = ol.Parameter([1.0, 2.0]).sum()
        ...     pairs = ol.static.append_backward(loss)
        >>> [op.name() for op in program.global_block().ops]
        ['parameter', 'sum', 'ones_like', 'sum_grad']
        >>> [op.name() for op in program.clone(for_test=True).global_block().ops]
        ['parameter', 'sum']
        """
        dropped = set(self._training) if _checks.flag("for_test", for_test) else set()
        clone = Program()
        for op, results in self._ops.items():
            if op in dropped or any(operand._op in dropped for operand in op._operands):
                dropped.add(op)
            else:
                clone._ops[op] = results
        clone._training = self._training - dropped
        clone._dtypes = dict(self._dtypes)
        return clone

    def __repr__(self) -> str:
        numbers: dict[tuple[int, int], int] = {}
        return "\n".join(["{", *(f"    {op._format(numbers)}" for op in self._ops), "}"])
