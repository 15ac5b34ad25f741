"""Loading and storing neighbouring elements of several streams, 128 bits at a time, on a GPU.

Streams of bytes go 64 bits at a time, since sixteen elements would not fit a thread's registers.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from oarlock._dtypes import DType
from oarlock._kernels.passes import access
from oarlock._kernels.passes.access import INDICES, Streams
from oarlock._kernels.passes.description import PER_BLOCK, Addresses, Indices, Stream, Values
from oarlock._runtime.compiler import primitive

VECTOR_BYTES = 16
_I32 = ir.IntType(32)


def count_for(streams: Streams) -> int:
    """Return how many elements fill an access of the narrowest stream."""
    narrowest = min(each.dtype.itemsize for each in streams if each.dtype is not None)
    return VECTOR_BYTES // max(narrowest, 2)


def _access_bytes(dtype: DType) -> int:
    return VECTOR_BYTES // 2 if dtype.itemsize == 1 else VECTOR_BYTES


def _vectors(context: Any, builder: Any, stream: Stream, args: Any, lanes: int) -> list[Any]:
    """Emit a pointer to each piece of ``lanes`` elements."""
    dtype = stream.dtype
    assert dtype is not None
    start = access.element_pointer(context, builder, stream, args[0], args[1])
    # Narrow numbers go several to a word, since NVVM splits a vector of eight.
    word = _I32 if dtype.itemsize < 4 else access.stored_type(context, dtype)
    vector = ir.VectorType(word, _access_bytes(dtype) // max(dtype.itemsize, 4))
    first = builder.bitcast(start, ir.PointerType(vector, start.type.addrspace))
    pieces = range(lanes * dtype.itemsize // _access_bytes(dtype))
    return [builder.gep(first, [ir.IntType(64)(piece)], inbounds=True) for piece in pieces]


def _load(context: Any, builder: Any, dtype: DType, sources: list[Any]) -> list[Any]:
    vectors = [builder.load(source, align=_access_bytes(dtype)) for source in sources]
    words = [builder.extract_element(v, _I32(at)) for v in vectors for at in range(v.type.count)]
    if dtype.itemsize > 2:
        return words
    bits = 8 * dtype.itemsize
    shifted = [builder.lshr(word, _I32(at)) for word in words for at in range(0, 32, bits)]
    parts = [builder.trunc(word, ir.IntType(bits)) for word in shifted]
    return [access.widened(context, builder, dtype, part) for part in parts]


def _store(builder: Any, dtype: DType, targets: list[Any], values: list[Any]) -> None:
    if dtype.itemsize < 4:
        values = [builder.zext(value, _I32) for value in values]
        for bits in (8, 16)[dtype.itemsize - 1 :]:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [builder.or_(low, builder.shl(high, _I32(bits))) for low, high in pairs]
    words = iter(values)
    for target in targets:
        vector = target.type.pointee(ir.Undefined)
        for at in range(vector.type.count):
            vector = builder.insert_element(vector, next(words), _I32(at))
        builder.store(vector, target, align=_access_bytes(dtype))


@functools.cache
def reader(streams: Streams, absent: DType, lanes: int) -> Any:
    """Return ``read(addresses, indices)``: a tuple of what `access.reader` gives for each lane.

    Each stream must be aligned for its accesses there, and the lanes must be in one block.
    """
    reals = access.value_types(streams, absent)
    one = types.Tuple([numba.from_dtype(real) for real in reals])
    result = types.UniTuple(one, lanes)

    def body(where: Addresses, indices: Indices) -> tuple[Values, ...]:
        columns = []
        for stream, real in zip(streams, reals, strict=True):
            count = 1 if stream.indexing == PER_BLOCK else lanes
            stored = 0 if stream.dtype is None else access.window(stream, where, indices, count)
            columns.append(np.broadcast_to(stored, lanes).astype(real))
        return tuple(zip(*columns, strict=True))

    def column(context: Any, builder: Any, stream: Stream, args: Any) -> list[Any]:
        if stream.dtype is None:
            return [access.stored_type(context, absent)(0)] * lanes
        if stream.indexing == PER_BLOCK:
            source = access.element_pointer(context, builder, stream, args[0], args[1])
            return [builder.load(source, align=stream.dtype.itemsize)] * lanes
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
            column = np.array([values[at] for _, values in results], access.value_type(dtype))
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
