"""Loading and storing one element of several streams at once, whatever their types.

Values are float32, float64 or int32 in between, so no other part of a kernel knows of their width.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from oarlock._dtypes import COMPUTE, DType, int32
from oarlock._kernels import codecs
from oarlock._kernels.passes.description import INDEXING, Addresses, Indices, Stream, Values
from oarlock._runtime import memory
from oarlock._runtime.compiler import primitive

Streams = tuple[Stream, ...]
INDICES = types.UniTuple(types.int64, len(INDEXING))


def value_type(dtype: DType) -> DType:
    """Return the type in which a stored number is read and written."""
    return COMPUTE.get(dtype, int32)


def stored_type(context: Any, dtype: DType) -> Any:
    """Return LLVM's type for an element in memory."""
    narrow = dtype.itemsize == 2
    return ir.IntType(16) if narrow else context.get_value_type(numba.from_dtype(dtype))


def storable(context: Any, builder: Any, dtype: DType, value: Any, given: Any) -> Any:
    """Emit the form in memory of a value that has been rounded, whose Numba type is ``given``."""
    if dtype not in COMPUTE:
        return context.cast(builder, value, given, numba.from_dtype(dtype))
    value = context.cast(builder, value, given, numba.from_dtype(COMPUTE[dtype]))
    return codecs.pack(context, builder, dtype, value) if dtype.itemsize == 2 else value


def widened(context: Any, builder: Any, dtype: DType, stored: Any) -> Any:
    """Emit the value of an element that has been loaded."""
    if dtype.itemsize > 2:
        return stored
    if dtype in COMPUTE:
        return codecs.decode(context, builder, dtype, stored)
    return builder.sext(stored, ir.IntType(32))


def element_pointer(context: Any, builder: Any, stream: Stream, where: Any, indices: Any) -> Any:
    """Emit a pointer into a stream, given tuples of all addresses and all indices."""
    assert stream.dtype is not None
    address = builder.extract_value(where, stream.position)
    index = builder.extract_value(indices, stream.indexing)
    return memory.pointer(context, builder, address, index, stored_type(context, stream.dtype))


def window(stream: Stream, where: Addresses, indices: Indices, count: int = 1) -> Any:
    """Return the simulator's view of some elements of a stream."""
    assert stream.dtype is not None
    return memory.window(where[stream.position], indices[stream.indexing], stream.dtype, count)


def value_types(streams: Streams, absent: DType) -> list[DType]:
    """Return the type in which each stream is read."""
    return [absent if stream.dtype is None else value_type(stream.dtype) for stream in streams]


def labelled(made: Any, *details: object) -> Any:
    """Name a primitive after what it was made for, since the disk cache goes by names."""
    made._name += repr(details)
    return made


@functools.cache
def reader(streams: Streams, absent: DType) -> Callable[[Addresses, Indices], Values]:
    """Return ``read(addresses, indices)``. A stream that is not stored gives an ``absent`` zero."""
    reals = value_types(streams, absent)
    result = types.Tuple([numba.from_dtype(real) for real in reals])

    def body(where: Addresses, indices: Indices) -> Values:
        return tuple(
            real.type(0 if stream.dtype is None else window(stream, where, indices)[0])
            for stream, real in zip(streams, reals, strict=True)
        )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = []
        for stream in streams:
            dtype = stream.dtype
            if dtype is None:
                values.append(stored_type(context, absent)(0))
                continue
            source = element_pointer(context, builder, stream, *args)
            value = builder.load(source, align=memory.alignment(context, dtype.itemsize))
            memory.mark_apart(context, builder, value, stream.position)
            values.append(widened(context, builder, dtype, value))
        return context.make_tuple(builder, result, values)

    @primitive(body)
    def read(typing: Any, where: Any, indices: Any) -> Any:
        return result(types.UniTuple(types.int64, len(where)), INDICES), emit

    return labelled(read, streams, absent)  # type: ignore[no-any-return]


@functools.cache
def writer(streams: Streams) -> Callable[[Addresses, Indices, Values], None]:
    """Return ``write(addresses, indices, values)``, for values that have been rounded."""

    @np.errstate(over="ignore")
    def body(where: Addresses, indices: Indices, values: Values) -> None:
        for stream, value in zip(streams, values, strict=True):
            if stream.dtype is not None:
                window(stream, where, indices)[0] = value_type(stream.dtype).type(value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[2])
        for stream, value, given in zip(streams, values, signature.args[2], strict=True):
            if (dtype := stream.dtype) is not None:
                value = storable(context, builder, dtype, value, given)
                target = element_pointer(context, builder, stream, args[0], args[1])
                store = builder.store(value, target, memory.alignment(context, dtype.itemsize))
                memory.mark_apart(context, builder, store, stream.position)

    @primitive(body)
    def write(typing: Any, where: Any, indices: Any, values: Any) -> Any:
        return types.void(types.UniTuple(types.int64, len(where)), INDICES, values), emit

    return labelled(write, streams)  # type: ignore[no-any-return]


@functools.cache
def tuple_reader(dtype: DType, positions: tuple[int, ...]) -> Any:
    """Return ``read(address)``, the numbers at these positions of the array there."""
    result = types.Tuple([numba.from_dtype(dtype)] * len(positions))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored, (address,) = stored_type(context, dtype), args
        indices = map(address.type, positions)
        sources = [memory.pointer(context, builder, address, at, stored) for at in indices]
        return context.make_tuple(builder, result, [builder.load(source) for source in sources])

    @primitive(lambda address: tuple(memory.window(address, at, dtype)[0] for at in positions))
    def read_tuple(typing: Any, address: Any) -> Any:
        return result(types.int64), emit

    return labelled(read_tuple, dtype, positions)


@np.errstate(over="ignore")
def _write_tuple(address: int, values: Values, kind: type) -> None:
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


@primitive(lambda good, new, old: (not good, tuple(new if good else old)))
def accept_if(typing: Any, good: Any, new: Any, old: Any) -> Any:
    """Return what a `Map` wants: an element's new values if they are good, or else its old ones.

    There is no branch, so the loop around it vectorises.
    """
    result = types.Tuple([types.boolean, old])

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = []
        for at in range(len(old)):
            value = context.cast(builder, builder.extract_value(args[1], at), new[at], old[at])
            values.append(builder.select(args[0], value, builder.extract_value(args[2], at)))
        chosen = context.make_tuple(builder, old, values)
        return context.make_tuple(builder, result, [builder.not_(args[0]), chosen])

    return result(types.boolean, new, old), emit


@primitive(lambda total, value: total + (value if type(total) is np.float32 else np.float64(value)))
def add(typing: Any, total: Any, value: Any) -> Any:
    """Add to a total in its type, in an order that the compiler may choose once for all."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc",))

    return total(total, total), emit


@primitive(np.errstate(over="ignore")(lambda total, value: total + np.float64(value) ** 2))
def add_square(typing: Any, total: Any, value: Any) -> Any:
    """Add a square to a float64 total, in an order that the compiler may choose once for all."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        square = builder.fmul(args[1], args[1], flags=("contract",))
        return builder.fadd(args[0], square, flags=("reassoc", "contract"))

    return types.float64(types.float64, types.float64), emit
