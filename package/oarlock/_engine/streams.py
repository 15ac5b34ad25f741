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

from oarlock._dtypes import COMPUTE, DType
from oarlock._kernels import codecs
from oarlock._runtime import memory
from oarlock._runtime.compiler import primitive

Kinds = tuple[DType | None, ...]
VECTOR_BYTES = 16
_I16, _I32 = ir.IntType(16), ir.IntType(32)


def _stored(context: Any, kind: DType) -> Any:
    return ir.IntType(16) if kind.itemsize == 2 else context.get_value_type(numba.from_dtype(kind))


def _storable(context: Any, builder: Any, kind: DType, value: Any, given: Any) -> Any:
    value = context.cast(builder, value, given, numba.from_dtype(COMPUTE[kind]))
    return codecs.pack(context, builder, kind, value) if kind.itemsize == 2 else value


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
    """Return ``write(addresses, index, values)``, for rounded values; it skips each None."""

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
                value = _storable(context, builder, kind, value, given)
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


@primitive(lambda good, new, old: (not good, *(new if good else old)[1:]))
def new_if(typing: Any, good: Any, new: Any, old: Any) -> Any:
    """Return an element's new values if they are good, or else its old ones, with no branch.

    The first value is replaced by whether they were not good.
    """
    result = types.Tuple([types.boolean, *old.types[1:]])

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.not_(args[0])]
        for at in range(1, len(old)):
            value = context.cast(builder, builder.extract_value(args[1], at), new[at], old[at])
            before = builder.extract_value(args[2], at)
            values.append(builder.select(args[0], value, before))
        return context.make_tuple(builder, result, values)

    return result(types.boolean, new, old), emit


def lanes_of(*groups: Kinds | None) -> int:
    """Return how many elements fill a 128-bit access of the narrowest stream."""
    used = [kind for kinds in groups for kind in kinds or () if kind is not None]
    return VECTOR_BYTES // min(kind.itemsize for kind in used)


def _vectors(context: Any, builder: Any, kind: DType, address: Any, index: Any, lanes: int) -> Any:
    """Emit a pointer to each 128-bit piece of ``lanes`` elements."""
    start = memory.pointer(context, builder, address, index, _stored(context, kind))
    # 16-bit numbers go two to a word, since NVVM splits a vector of eight.
    word = _I32 if kind.itemsize == 2 else _stored(context, kind)
    vector = ir.VectorType(word, VECTOR_BYTES // max(kind.itemsize, 4))
    first = builder.bitcast(start, ir.PointerType(vector, start.type.addrspace))
    pieces = range(lanes * kind.itemsize // VECTOR_BYTES)
    return [builder.gep(first, [index.type(piece)], inbounds=True) for piece in pieces]


def _load_lanes(context: Any, builder: Any, kind: DType, sources: list[Any]) -> list[Any]:
    vectors = [builder.load(source, align=VECTOR_BYTES) for source in sources]
    words = [builder.extract_element(v, _I32(at)) for v in vectors for at in range(v.type.count)]
    if kind.itemsize > 2:
        return words
    halves = [builder.trunc(builder.lshr(word, _I32(at)), _I16) for word in words for at in (0, 16)]
    return [codecs.decode(context, builder, kind, half) for half in halves]


def _store_lanes(builder: Any, kind: DType, targets: list[Any], values: list[Any]) -> None:
    if kind.itemsize == 2:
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
def lanes_reader(kinds: Kinds, absent: DType, lanes: int) -> Any:
    """Return ``read(addresses, index)``, which gives what `reader` does for ``lanes`` elements.

    It makes 128-bit accesses, so each stream must be aligned for them at ``index``.
    """
    reals = [absent if kind is None else COMPUTE[kind] for kind in kinds]
    one = types.Tuple([numba.from_dtype(real) for real in reals])
    result = types.UniTuple(one, lanes)

    def body(addresses: Any, index: Any) -> Any:
        columns = [
            (np.zeros(lanes) if kind is None else memory.window(at, index, kind, lanes)).astype(
                real
            )
            for kind, real, at in zip(kinds, reals, addresses, strict=True)
        ]
        return tuple(zip(*columns, strict=True))

    def column(context: Any, builder: Any, kind: DType | None, address: Any, index: Any) -> Any:
        if kind is None:
            return [_stored(context, absent)(0)] * lanes
        sources = _vectors(context, builder, kind, address, index, lanes)
        return _load_lanes(context, builder, kind, sources)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sources = zip(kinds, cgutils.unpack_tuple(builder, args[0]), strict=True)
        columns = [column(context, builder, kind, address, args[1]) for kind, address in sources]
        each = [context.make_tuple(builder, one, lane) for lane in zip(*columns, strict=True)]
        return context.make_tuple(builder, result, each)

    @primitive(body)
    def read_lanes(typing: Any, addresses: Any, index: Any) -> Any:
        return result(types.UniTuple(types.int64, len(kinds)), types.int64), emit

    return _label(read_lanes, kinds, absent, lanes)


@functools.cache
def lanes_writer(kinds: Kinds, lanes: int) -> Any:
    """Return ``write(addresses, index, values)``, the counterpart of `lanes_reader`."""
    written = [(stream, kind) for stream, kind in enumerate(kinds) if kind is not None]

    @np.errstate(over="ignore")
    def body(addresses: Any, index: Any, values: Any) -> None:
        for stream, kind in written:
            column = np.array([lane[stream] for lane in values], COMPUTE[kind])
            memory.window(addresses[stream], index, kind, lanes)[:] = column

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for stream, kind in written:
            values = [builder.extract_value(args[2], (lane, stream)) for lane in range(lanes)]
            given = signature.args[2][0][stream]
            values = [_storable(context, builder, kind, value, given) for value in values]
            address = builder.extract_value(args[0], stream)
            targets = _vectors(context, builder, kind, address, args[1], lanes)
            _store_lanes(builder, kind, targets, values)

    @primitive(body)
    def write_lanes(typing: Any, addresses: Any, index: Any, values: Any) -> Any:
        return types.void(types.UniTuple(types.int64, len(kinds)), types.int64, values), emit

    return _label(write_lanes, kinds, lanes)
