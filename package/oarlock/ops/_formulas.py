"""Operations whose value and derivatives are formulas of single numbers.

Each formula becomes a kernel for every float type, on the CPU and the GPU. It may call `maths`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from oarlock._kernels.maths import Real
from oarlock._kernels.operations.views import View
from oarlock.autograd._primitive import (
    RESULT,
    Emit,
    Kernels,
    Operand,
    Primitive,
    Recipe,
    like,
    wide_like,
)
from oarlock.ir import Shaped, Signature
from oarlock.ops._operands import broadcast

if TYPE_CHECKING:
    from oarlock._kernels.operations.recorder import Role

Scalar: TypeAlias = Callable[..., Real]


def mapped(
    name: str, infer: Callable[..., Signature], formula: Scalar, role: "Role" = None
) -> Primitive:
    """Define an operation with no derivative. For integers, the formula is given whole arrays."""

    def record(kernels: Kernels, *operands: View) -> View:
        _, dtype = infer(*operands)
        return kernels.elementwise(formula, operands, dtype, role)

    return Primitive(name, infer, Recipe(record), forward=lambda xp, *arrays: formula(*arrays))


def unary(
    name: str, value: Scalar, gradient: Scalar, reads: int = 0, role: "Role" = None
) -> Primitive:
    """Define f(x) by ``value(x)`` and ``gradient(g, v)``, where v is x or the `RESULT`."""
    backward = mapped(f"{name}_grad", like(0), gradient)

    def derivative(emit: Emit[Operand], i: int, g: Operand, result: Operand, x: Operand) -> Operand:
        return emit(backward, g, result if reads == RESULT else x)

    primitive = mapped(name, like(0), value, role)
    primitive.derivative = derivative
    primitive.reads = {0: (reads,)}
    return primitive


def _infer_binary(x: Shaped, y: Shaped) -> Signature:
    # The types differ only where a Python number is held in float32 beside a 16-bit tensor.
    return broadcast(x.shape, y.shape), y.dtype if y.dtype.itemsize == 2 else x.dtype


def binary(
    name: str, value: Scalar, *gradients: tuple[Scalar, tuple[int, ...]] | None, role: "Role" = None
) -> Primitive:
    """Define f(x, y). Each gradient is a formula of g and the operands it lists, or None for g."""
    given = {i: gradient for i, gradient in enumerate(gradients) if gradient}
    rules = {
        i: (mapped(f"{name}_grad_{'xy'[i]}", wide_like(0), formula), reads)
        for i, (formula, reads) in given.items()
    }

    def derivative(
        emit: Emit[Operand], i: int, g: Operand, result: Operand, *operands: Operand
    ) -> Operand:
        if i not in rules:
            return g
        backward, reads = rules[i]
        return emit(backward, g, *[operands[read] for read in reads])

    primitive = mapped(name, _infer_binary, value, role)
    primitive.derivative = derivative
    primitive.reads = {i: reads for i, (_, reads) in given.items() if reads}
    primitive.checks = primitive.broadcasts = True
    return primitive
