"""Reading and writing one element of several arrays at once, whatever their types.

Values are float32 or float64 in between, so no other part of a kernel knows of 16-bit storage.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from oarlock._backend import codecs, memory
from oarlock._backend.compiler import primitive
from oarlock._dtypes import COMPUTE, DType

Kinds = tuple[DType | None, ...]


def _stored(context: Any, kind: DType) -> Any:
    return ir.IntType(16) if kind.itemsize == 2 else context.get_value_type(numba.from_dtype(kind))


def _label(made: Any, *details: Any) -> Any:
    """Name a primitive after what it was made for, since the disk cache goes by names."""
    made._name += repr(details)
    return made


@functools.cache
def reader(kinds: Kinds, absent: DType) -> Any:
    """Return ``read(addresses, index)``, a tuple with a zero of type ``absent`` for each None."""
    reals = [absent if kind is None else COMPUTE[kind] for kind in kinds]
    result = types.Tuple([numba.from_dtype(real) for real in reals])

    def body(addresses: Any, index: Any) -> Any:
        return tuple(
            real.type(0 if kind is None else memory.window(address, index, kind)[0])
            for kind, real, address in zip(kinds, reals, addresses, strict=True)
        )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = []
        for kind, address in zip(kinds, cgutils.unpack_tuple(builder, args[0]), strict=True):
            if kind is None:
                values.append(_stored(context, absent)(0))
                continue
            source = memory.pointer(context, builder, address, args[1], _stored(context, kind))
            value = builder.load(source, align=memory.alignment(context, kind.itemsize))
            narrow = kind.itemsize == 2
            values.append(codecs.decode(context, builder, kind, value) if narrow else value)
        return context.make_tuple(builder, result, values)

    @primitive(body)
    def read(typing: Any, addresses: Any, index: Any) -> Any:
        return result(types.UniTuple(types.int64, len(kinds)), types.int64), emit

    return _label(read, kinds, absent)


@functools.cache
def writer(kinds: Kinds) -> Any:
    """Return ``write(addresses, index, values)``, which rounds to nearest and skips each None."""

    @np.errstate(over="ignore")
    def body(addresses: Any, index: Any, values: Any) -> None:
        for kind, address, value in zip(kinds, addresses, values, strict=True):
            if kind is not None:
                memory.window(address, index, kind)[0] = COMPUTE[kind].type(value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        addresses, values = (cgutils.unpack_tuple(builder, args[at]) for at in (0, 2))
        for kind, address, value, given in zip(
            kinds, addresses, values, signature.args[2], strict=True
        ):
            if kind is not None:
                value = context.cast(builder, value, given, numba.from_dtype(COMPUTE[kind]))
                if kind.itemsize == 2:
                    value = codecs.encode(context, builder, kind, value)
                target = memory.pointer(context, builder, address, args[1], value.type)
                builder.store(value, target, align=memory.alignment(context, kind.itemsize))

    @primitive(body)
    def write(typing: Any, addresses: Any, index: Any, values: Any) -> Any:
        return types.void(types.UniTuple(types.int64, len(kinds)), types.int64, values), emit

    return _label(write, kinds)


@functools.cache
def tuple_reader(kind: DType, count: int) -> Any:
    """Return ``read(address)``, the first ``count`` numbers there."""
    result = types.Tuple([numba.from_dtype(kind)] * count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored, word = _stored(context, kind), args[0].type
        indices = map(word, range(count))
        sources = [memory.pointer(context, builder, args[0], at, stored) for at in indices]
        return context.make_tuple(builder, result, [builder.load(source) for source in sources])

    @primitive(lambda address: tuple(memory.window(address, at, kind)[0] for at in range(count)))
    def read_tuple(typing: Any, address: Any) -> Any:
        return result(types.int64), emit

    return _label(read_tuple, kind, count)


@np.errstate(over="ignore")
def _write_tuple(address: Any, values: Any, kind: Any) -> None:
    for index, value in enumerate(values):
        memory.window(address, index, kind)[0] = value


@primitive(_write_tuple)
def write_tuple(typing: Any, address: Any, values: Any, kind: Any) -> Any:
    """Write a tuple of numbers from ``address`` on, each converted to ``kind``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for index, value in enumerate(cgutils.unpack_tuple(builder, args[1])):
            value = context.cast(builder, value, values[index], kind.instance_type)
            at = args[0].type(index)
            builder.store(value, memory.pointer(context, builder, args[0], at, value.type))

    return types.void(types.int64, values, kind), emit


@primitive(np.errstate(over="ignore")(lambda total, value: total + np.float64(value) ** 2))
def add_square(typing: Any, total: Any, value: Any) -> Any:
    """Add a square to a float64 total, in an order that the compiler may choose once for all."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        square = builder.fmul(args[1], args[1], flags=("contract",))
        return builder.fadd(args[0], square, flags=("reassoc", "contract"))

    return types.float64(types.float64, types.float64), emit
