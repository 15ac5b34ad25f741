"""What defines an operation."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from oarlock._dtypes import COMPUTE, Array
from oarlock._kernels.operations.views import View
from oarlock.ir import Shaped, Signature, Type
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


class Kernels(Protocol):
    """``_kernels.operations.library``, as the source of functions that record calls."""

    def __getattr__(self, name: str) -> Callable[..., View]: ...


class Emit(Protocol[Operand]):
    """Computes an operation now, or appends it to a program."""

    def __call__(
        self, primitive: "Primitive", *operands: Operand, **attributes: object
    ) -> Operand: ...


def _is_float(first: Shaped, *others: Shaped, **attributes: object) -> bool:
    return first.dtype in COMPUTE


def may_be_contiguous(x: Shaped | View) -> bool:
    """Say whether an operand is in C order with no gaps, or has no layout yet."""
    if isinstance(x, View):
        return x.is_contiguous
    return isinstance(x, Type) or x.flags.c_contiguous


@dataclass(frozen=True, slots=True)
class Recipe:
    """How kernels compute an operation."""

    #: ``(kernels, *views, **attributes) -> view``
    record: Callable[..., Any]
    #: ``(*operands, **attributes)`` -> whether they can. An operand may be a `View`.
    applies: Callable[..., bool] = _is_float
    _: KW_ONLY
    on_gpu: bool = True
    #: When it is worth a routine of its own, if ``forward`` gives the same bits. A view never is.
    alone: Literal["always", "if large", "never"] = "always"
    #: ``(*arrays, **attributes)``, which raises the error for operands that a kernel refuses.
    validate: Callable[..., None] | None = None


@dataclass(eq=False, slots=True)
class Primitive:
    """One kind of operation."""

    name: str
    #: ``(*operands, **attributes) -> (shape, dtype)``, from the operands' shapes and dtypes alone.
    infer: Callable[..., Signature]
    native: Recipe | None = None
    #: ``(emit, i, gradient, result, *operands, **attributes)`` -> the gradient of operand ``i``.
    derivative: Callable[..., Array | Tensor] | None = None
    #: For each operand, the operands whose contents its gradient depends on.
    reads: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    #: The names of the attributes that its result depends on.
    settings: tuple[str, ...] = ()
    _: KW_ONLY
    #: For what kernels do not compute: ``(xp, *arrays, **attributes) -> array``, where ``xp`` is
    #: NumPy or CuPy.
    forward: Callable[..., Any] | None = None
    #: How ``forward`` is given its operands.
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
    """Return the shape rule of a result that is not rounded to 16 bits, in one operand's shape."""
    return lambda *operands, **_: (operands[position].shape, COMPUTE[operands[0].dtype])
