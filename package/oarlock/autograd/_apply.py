"""The one door through which every operation is run, or appended to a program."""

import itertools
from typing import Any
from weakref import ref

from oarlock import _writes
from oarlock._dtypes import Array
from oarlock._runtime import devices
from oarlock.autograd import _mode
from oarlock.autograd._primitive import Primitive
from oarlock.autograd._run import run
from oarlock.ir import Operation, Program, Type, Value
from oarlock.tensor._tensor import DEFAULT_SETTINGS, Tensor, wrap

_serials = itertools.count(1)
_new = object.__new__


class Borrowed(Tensor):
    """The caller's own array as an operand. It is copied if it must outlive the call."""

    __slots__ = ()

    def keep(self) -> None:
        self._data = devices.copy(self._data, "K")
        self.__class__ = Tensor  # type: ignore[assignment]


def _views(result: Array, array: Array) -> bool:
    if type(result) is not type(array) or (result.base is None and result is not array):
        return False
    return bool(devices.namespace(array).may_share_memory(result, array))


def is_symbolic(value: Value) -> bool:
    """Say whether a tensor belongs to a program, and so has no contents."""
    return type(value._data) is Type


def program_for(*values: Value) -> Program:
    """Return the program to which an operation on ``values`` is appended."""
    guarded = _mode.guarded.get()
    symbolic = [value._op for value in values if is_symbolic(value)]
    if guarded or not symbolic:
        program = (guarded or _mode.default_programs)[0]
    else:
        program = max(symbolic, key=lambda op: op._serial)._program
    if any(op not in program._ops for op in symbolic):
        raise ValueError(
            "a Tensor belongs to another Program; use it under the program_guard of that program"
        )
    return program


def enlist(program: Program, operand: Tensor) -> Tensor:
    """Return ``operand`` as a value of ``program``, adding a parameter or constant if it is new."""
    if operand._op in program._ops:
        return operand
    if type(operand) is Borrowed:
        operand.keep()
    if operand._op._primitive is not None:
        if not operand.stop_gradient:
            raise ValueError(
                "a Tensor that was computed in eager mode cannot pass gradients back from a "
                "Program; compute it inside the program, or detach() it"
            )
        operand = wrap(operand._data)
    program._append(operand._op)
    return operand


def apply(primitive: Primitive, *operands: Tensor, **attributes: object) -> Tensor:
    """Return the result of an operation, with the `Operation` that backward will go through."""
    symbolic = _mode.static or _mode.guarded.get() is not None
    stop = True
    arrays = []
    for operand in operands:
        arrays.append(operand._data)
        if type(operand._data) is Type:
            symbolic = True
        if not operand._stop_flags[operand._index]:
            stop = False
    if symbolic:
        program = program_for(*operands)
        shape, dtype = primitive.infer(*arrays, **attributes)
        data: Any = Type(tuple(shape), dtype)
        operands = tuple(enlist(program, operand) for operand in operands)
    else:
        data = run(primitive, *arrays, **attributes)
        if operands and type(operands[0]) is Borrowed and _views(data, arrays[0]):
            data = devices.copy(data, "K")  # the result outlives the call
    if not stop and (_mode.pauses.get() or data.dtype.kind in "biu"):
        stop = True

    # The constructors are bypassed: this runs for every operation, and their checks hold already.
    result, op = _new(Tensor), _new(Operation)
    result._data = data
    result._op = op
    result._index = 0
    result._grad = None
    result.name = None
    result._backward_done = False
    result._settings = DEFAULT_SETTINGS
    result._stop_flags = op._stop_flags = [stop]
    op._name = primitive.name
    op._primitive = primitive
    op._attributes = attributes
    op._types = ((data.shape, data.dtype),)
    op._results = (ref(result),)
    if symbolic:
        op._operands = operands
        op._serial = next(_serials)
        op._program = program
        program._append(op)
    elif stop:
        op._operands = ()
        op._serial = 0
        op._weak_operands = [(ref(operand), operand._op._types) for operand in operands]
    else:
        op._operands = operands
        op._serial = next(_serials)
        op._output = data
        op._time = _writes.latest.time
        for operand in operands:
            if type(operand) is Borrowed and primitive.reads:
                operand.keep()
    return result


def settings_of(op: Operation) -> dict[str, object]:
    """Return the attributes that the primitive of ``op`` takes, without the user's own."""
    attributes, settings = op._attributes, op._primitive.settings
    if len(attributes) == len(settings):
        return attributes
    return {key: attributes[key] for key in settings}
