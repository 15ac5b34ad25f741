"""Access to memory by raw int64 address, from kernels on the CPU, the GPU and the simulator.

Nothing is checked here and an address owns nothing: callers validate arrays and keep them alive.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import DTypeLike

from oarlock._dtypes import Array, DType
from oarlock._runtime.assumptions import require
from oarlock._runtime.compiler import on_gpu, primitive

require(ctypes.sizeof(ctypes.c_void_p) == 8, "an address has 64 bits", "Python")

_MOST_APART = 24
_I64 = ir.IntType(64)


def window(address: int, index: int, dtype: DTypeLike, count: int = 1) -> Array:
    """Return host memory as an array: the simulator's access, as strict on alignment as a GPU."""
    size = np.dtype(dtype).itemsize
    start = int(address) + int(index) * size
    if not address or index < 0 or start % min(size * count, np.dtype(dtype).alignment * count, 16):
        raise MemoryError(f"bad access to {count} {np.dtype(dtype)} at {address:#x}[{index}]")
    return np.frombuffer(memoryview((ctypes.c_char * (size * count)).from_address(start)), dtype)


def pointer(context: Any, builder: Any, address: Any, index: Any, element: Any) -> Any:
    """Emit a pointer to an element of the array at ``address``."""
    space = 1 if on_gpu(context) else 0  # CUDA's global memory
    base = builder.inttoptr(address, ir.PointerType(element, space))
    return builder.gep(base, [index], inbounds=True)


def alignment(context: Any, size: int) -> int:
    """Return the alignment to promise for an access: NumPy's arrays may have none."""
    return min(size, 16) if on_gpu(context) else 1


def mark_apart(context: Any, builder: Any, access: Any, array: int) -> None:
    """Promise that a load or store is of a numbered array, which no other overlaps.

    LLVM then vectorises a loop without comparing the addresses first, which short loops feel.
    """
    if on_gpu(context) or array >= _MOST_APART:
        return
    node = builder.module.add_metadata
    domain = node([ir.MetaDataString(builder.module, "arrays")])
    names = (ir.MetaDataString(builder.module, f"array{number}") for number in range(_MOST_APART))
    scopes = [node([name, domain]) for name in names]
    access.set_metadata("alias.scope", node([scopes.pop(array)]))
    access.set_metadata("noalias", node(scopes))


@primitive(lambda address, index, kind: window(address, index, kind)[0])
def load(typing: Any, address: Any, index: Any, kind: Any) -> Any:
    """Return an element of the array at ``address``; ``kind`` is a type such as ``np.float32``."""
    result = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = pointer(context, builder, args[0], args[1], context.get_value_type(result))
        return builder.load(source, align=alignment(context, result.bitwidth // 8))

    return result(types.int64, types.int64, kind), emit


@primitive(lambda address, index, value: window(address, index, type(value)).fill(value))
def store(typing: Any, address: Any, index: Any, value: Any) -> Any:
    """Write an element of the array at ``address``, whose type is that of ``value``."""
    value = types.unliteral(value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = pointer(context, builder, args[0], args[1], args[2].type)
        builder.store(args[2], target, align=alignment(context, value.bitwidth // 8))

    return types.void(types.int64, types.int64, value), emit


def records(dtype: DType) -> Any:
    """Return ``at(address, index)``, which gives a writable record of an array of ``dtype``."""
    kind = numba.from_dtype(dtype)

    @primitive(lambda address, index: window(address, index, dtype).view(np.recarray)[0])
    def at(typing: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.add(args[0], builder.mul(args[1], _I64(dtype.itemsize)))
            return builder.inttoptr(start, context.get_value_type(kind))

        return kind(types.int64, types.int64), emit

    return at


# What follows is for the CPU alone.


@primitive()
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Run the C function at an address, such as `compiler.native` makes, on a tuple of ints."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(arguments))
        values = cgutils.unpack_tuple(builder, args[1])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@primitive()
def stack(typing: Any, size: Any) -> Any:
    """Return the address of a constant number of bytes that last until the function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            block = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
        block.align = 64
        return builder.ptrtoint(block, _I64)

    return types.int64(size), emit


@primitive()
def prefetch(typing: Any, address: Any) -> Any:
    """Start fetching a cache line that is about to be written. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line, word = builder.inttoptr(args[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [line.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [line, word(1), word(3), word(1)])

    return types.void(types.int64), emit


def _atomic(operation: str) -> Any:
    @primitive()
    def atomic(typing: Any, address: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            word = pointer(context, builder, args[0], args[1], _I64)
            return builder.atomic_rmw(operation, word, args[2], "seq_cst")

        return types.int64(types.int64, types.int64, types.int64), emit

    return atomic


#: Change an int64 that threads share, given (address, index, value), and return its old value.
atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")


@primitive()
def atomic_load(typing: Any, address: Any, index: Any) -> Any:
    """Read an int64 that other threads write."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(pointer(context, builder, args[0], args[1], _I64), "acquire", 8)

    return types.int64(types.int64, types.int64), emit
