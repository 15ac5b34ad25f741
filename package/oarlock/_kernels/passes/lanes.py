"""Loading and storing neighbouring elements of several streams, 128 bits at a time, on a GPU."""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from oarlock._dtypes import COMPUTE, DType
from oarlock._kernels import codecs
from oarlock._kernels.passes import access
from oarlock._kernels.passes.access import INDICES, Streams
from oarlock._kernels.passes.description import Addresses, Indices, Stream, Values
from oarlock._runtime.compiler import primitive

VECTOR_BYTES = 16
_I16, _I32 = ir.IntType(16), ir.IntType(32)


def count_for(streams: Streams) -> int:
    """Return how many elements fill a 128-bit access of the narrowest stream."""
    return VECTOR_BYTES // min(each.dtype.itemsize for each in streams if each.dtype is not None)


def _vectors(context: Any, builder: Any, stream: Stream, args: Any, lanes: int) -> list[Any]:
    """Emit a pointer to each 128-bit piece of ``lanes`` elements."""
    dtype = stream.dtype
    assert dtype is not None
    start = access.element_pointer(context, builder, stream, args[0], args[1])
    # 16-bit numbers go two to a word, since NVVM splits a vector of eight.
    word = _I32 if dtype.itemsize == 2 else access.stored_type(context, dtype)
    vector = ir.VectorType(word, VECTOR_BYTES // max(dtype.itemsize, 4))
    first = builder.bitcast(start, ir.PointerType(vector, start.type.addrspace))
    pieces = range(lanes * dtype.itemsize // VECTOR_BYTES)
    return [builder.gep(first, [ir.IntType(64)(piece)], inbounds=True) for piece in pieces]


def _load(context: Any, builder: Any, dtype: DType, sources: list[Any]) -> list[Any]:
    vectors = [builder.load(source, align=VECTOR_BYTES) for source in sources]
    words = [builder.extract_element(v, _I32(at)) for v in vectors for at in range(v.type.count)]
    if dtype.itemsize > 2:
        return words
    halves = [builder.trunc(builder.lshr(word, _I32(at)), _I16) for word in words for at in (0, 16)]
    return [codecs.decode(context, builder, dtype, half) for half in halves]


def _store(builder: Any, dtype: DType, targets: list[Any], values: list[Any]) -> None:
    if dtype.itemsize == 2:
        wide = [builder.zext(value, _I32) for value in values]
        pairs = zip(wide[::2], wide[1::2], strict=True)
        values = [builder.or_(low, builder.shl(high, _I32(16))) for low, high in pairs]
    words = iter(values)
    for target in targets:
        vector = target.type.pointee(ir.Undefined)
        for at in range(vector.type.count):
            vector = builder.insert_element(vector, next(words), _I32(at))
        builder.store(vector, target, align=VECTOR_BYTES)


@functools.cache
def reader(streams: Streams, absent: DType, lanes: int) -> Any:
    """Return ``read(addresses, indices)``: a tuple of what `access.reader` gives for each lane.

    Each stream must be aligned for a 128-bit access there.
    """
    reals = access.value_types(streams, absent)
    one = types.Tuple([numba.from_dtype(real) for real in reals])
    result = types.UniTuple(one, lanes)

    def body(where: Addresses, indices: Indices) -> tuple[Values, ...]:
        columns = []
        for stream, real in zip(streams, reals, strict=True):
            stored = stream.dtype is not None
            column = access.window(stream, where, indices, lanes) if stored else np.zeros(lanes)
            columns.append(column.astype(real))
        return tuple(zip(*columns, strict=True))

    def column(context: Any, builder: Any, stream: Stream, args: Any) -> list[Any]:
        if stream.dtype is None:
            return [access.stored_type(context, absent)(0)] * lanes
        return _load(
            context, builder, stream.dtype, _vectors(context, builder, stream, args, lanes)
        )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        columns = [column(context, builder, stream, args) for stream in streams]
        each = [context.make_tuple(builder, one, lane) for lane in zip(*columns, strict=True)]
        return context.make_tuple(builder, result, each)

    @primitive(body)
    def read_lanes(typing: Any, where: Any, indices: Any) -> Any:
        return result(types.UniTuple(types.int64, len(where)), INDICES), emit

    return access.labelled(read_lanes, streams, absent, lanes)


@functools.cache
def writer(streams: Streams, lanes: int) -> Any:
    """Return ``write(addresses, indices, results)``, given a `Map`'s result for each lane."""
    written = [(at, each, each.dtype) for at, each in enumerate(streams) if each.dtype is not None]

    @np.errstate(over="ignore")
    def body(where: Addresses, indices: Indices, results: Any) -> None:
        for at, stream, dtype in written:
            column = np.array([values[at] for _, values in results], COMPUTE[dtype])
            access.window(stream, where, indices, lanes)[:] = column

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, value_types = signature.args[2].dtype
        for at, stream, dtype in written:
            values = [builder.extract_value(args[2], (lane, 1, at)) for lane in range(lanes)]
            values = [access.storable(context, builder, dtype, v, value_types[at]) for v in values]
            _store(builder, dtype, _vectors(context, builder, stream, args, lanes), values)

    @primitive(body)
    def write_lanes(typing: Any, where: Any, indices: Any, results: Any) -> Any:
        return types.void(types.UniTuple(types.int64, len(where)), INDICES, results), emit

    return access.labelled(write_lanes, streams, lanes)
