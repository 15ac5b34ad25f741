"""What defines an operation, and how it runs on arrays of any place and width."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np

from oarlock._dtypes import COMPUTE, Array, float32
from oarlock._runtime import devices
from oarlock.ir import Signature
from oarlock.tensor._convert import widen
from oarlock.tensor._sparse import Gradient
from oarlock.tensor._tensor import Tensor

#: In `Primitive.reads`: the operation's own result, and all the operands after the first.
RESULT, REST = -1, -2

#: ``(xp, *arrays, **attributes) -> array``
Formula: TypeAlias = Callable[..., Array]
#: What a derivative works on: arrays in eager mode, and tensors in a program.
Operand = TypeVar("Operand", Array, Tensor)


class Namespace(Protocol):
    """NumPy or CuPy, as the source of functions that return arrays."""

    def __getattr__(self, name: str) -> Callable[..., Array]: ...


class Emit(Protocol[Operand]):
    """Computes an operation now, or appends it to a program."""

    def __call__(
        self, primitive: "Primitive", *operands: Operand, **attributes: object
    ) -> Operand: ...


@dataclass(eq=False, slots=True)
class Primitive:
    """One kind of operation."""

    name: str
    #: ``(*operands, **attributes) -> (shape, dtype)``, from the operands' shapes and dtypes alone.
    infer: Callable[..., Signature]
    #: ``(xp, *arrays, **attributes) -> array``, where ``xp`` is NumPy or CuPy.
    forward: Callable[..., Any]
    #: ``(emit, i, gradient, result, *operands, **attributes)`` -> the gradient of operand ``i``.
    derivative: Callable[..., Array | Tensor] | None = None
    #: For each operand, the operands whose contents its gradient depends on.
    reads: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    #: The names of the attributes that ``forward`` takes.
    settings: tuple[str, ...] = ()
    #: "widened": 16-bit operands are given as float32, and the result is rounded once.
    #: "unrounded": the same, but the result stays in float32 for the walk to sum and round.
    #: "stored": operands are given as they are. "raw": the same, and no place is checked.
    takes: Literal["widened", "unrounded", "stored", "raw"] = "widened"
    #: Whether ``infer`` can refuse operands, so that eager mode must call it too.
    checks: bool = False
    #: Whether ``derivative`` leaves the broadcast axes for the walk to sum.
    broadcasts: bool = False


def like(position: int) -> Callable[..., Signature]:
    """Return the shape rule of a result that has the type of one operand."""
    return lambda *operands, **_: (operands[position].shape, operands[position].dtype)


def wide_like(position: int) -> Callable[..., Signature]:
    """Return the shape rule of an "unrounded" result that has the shape of one operand."""
    return lambda *operands, **_: (operands[position].shape, COMPUTE[operands[0].dtype])


def run(primitive: Primitive, *arrays: Gradient, **attributes: object) -> Any:
    """Compute a primitive. The caller silences NumPy's floating-point warnings."""
    for array in arrays:
        if type(array) is not np.ndarray or (array.itemsize == 2 and primitive.takes != "stored"):
            return _run_anywhere(primitive, arrays, attributes)
    result = primitive.forward(np, *arrays, **attributes)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _run_anywhere(
    primitive: Primitive, arrays: tuple[Any, ...], attributes: dict[str, object]
) -> Any:
    if primitive.takes == "raw":
        return primitive.forward(None, *arrays, **attributes)
    placed = [array for array in arrays if not isinstance(array, np.generic)] or arrays
    place = devices.place_of(placed[0])
    for array in placed[1:]:
        if devices.place_of(array) != place:
            raise ValueError(
                f"{primitive.name} got one operand on {place} and another on "
                f"{devices.place_of(array)}; move one with .cpu() or .cuda()"
            )
    narrow = None
    with devices.using(place):
        if primitive.takes == "widened":
            narrow = next((a.dtype for a in arrays if a.itemsize == 2 and a.dtype in COMPUTE), None)
        if primitive.takes != "stored":
            arrays = tuple(map(widen, arrays))
        result = primitive.forward(devices.namespace(placed[0]), *arrays, **attributes)
        if not hasattr(result, "dtype"):  # SparseRows
            return result
        if narrow is not None and result.dtype == float32:
            result = result.astype(narrow)
        return devices.mark(result, place)
