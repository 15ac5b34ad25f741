"""The vector instructions of a product, as Numba intrinsics.

A *word* is one float32 or float64, or two 16-bit floats that are neighbours along the summed axis.
A *line* is a row of the left matrix or a column of the right. A *panel* holds a vector's worth of
lines, as one vector of words for each step along the summed axis. Addresses and steps are in bytes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from oarlock._runtime.compiler import cpu_has, primitive

HAS_FMA = cpu_has(cpu_target.target_context, "fma")
HAS_DOT = cpu_has(cpu_target.target_context, "avx512bf16")
#: The words of 32 bits in a vector.
LANES = 16 if cpu_has(cpu_target.target_context, "avx512f") else 8
VECTOR = 4 * LANES
#: A tile of sums is ROWS by PANELS vectors: three quarters of the registers of AVX2 or AVX-512.
ROWS, PANELS = LANES // 2, 3
_ROWS_AHEAD = 8

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_HALVES = ir.VectorType(_I16, LANES)
_FLOATS = {4: ir.VectorType(ir.FloatType(), LANES), 8: ir.VectorType(ir.DoubleType(), LANES // 2)}


def _instructions(emit: Callable[..., None], *variant: object) -> Any:
    """Make ``emit(builder, *variant, *integers)`` callable from a kernel, on one tuple."""

    def typer(context: Any, integers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emit(builder, *variant, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value()

        return types.none(types.UniTuple(types.int64, len(integers))), generate

    typer.__name__ = f"{emit.__name__}{variant}"  # the disk cache goes by names
    return primitive()(typer)


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _name_of(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _at(builder: Any, address: Any, index: Any, step: Any) -> Any:
    index, step = (_I64(value) if isinstance(value, int) else value for value in (index, step))
    return builder.add(address, builder.mul(index, step))


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    alone = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
    return _shuffle(builder, alone, alone, [0] * lanes)


def _first_lanes(builder: Any, count: Any, kind: Any) -> Any:
    """Emit the mask of a vector's first ``count`` lanes."""
    numbers = ir.VectorType(_I32, kind.count)(list(range(kind.count)))
    return builder.icmp_signed(
        "<", numbers, _spread(builder, builder.trunc(count, _I32), kind.count)
    )


def _load_some(builder: Any, address: Any, mask: Any, kind: Any) -> Any:
    operands = [
        builder.inttoptr(address, kind.as_pointer()),
        _I32(1),
        mask,
        kind(None),
    ]
    return _call(builder, f"llvm.masked.load.{_name_of(kind)}.p0", kind, operands)


def _store_some(builder: Any, address: Any, mask: Any, value: Any) -> None:
    operands = [value, builder.inttoptr(address, value.type.as_pointer()), _I32(1), mask]
    _call(builder, f"llvm.masked.store.{_name_of(value.type)}.p0", ir.VoidType(), operands)


def _prefetch(builder: Any, address: Any) -> None:
    operands = [builder.inttoptr(address, _I16.as_pointer()), _I32(0), _I32(3), _I32(1)]
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)  # data to read, in every cache


def _interleave(builder: Any, first: Any, second: Any, start: int, count: int) -> Any:
    lanes = [lane + side for lane in range(start, start + count) for side in (0, first.type.count)]
    return _shuffle(builder, first, second, lanes)


def _lines(builder: Any, source: Any, step: Any, count: Any, wanted: int) -> list[Any]:
    """Return the addresses of some lines; the last of ``count`` stands in for missing ones."""
    lines = [source]
    for line in range(1, wanted):
        exists = builder.icmp_signed("<", _I64(line), count)
        lines.append(builder.add(lines[-1], builder.select(exists, step, _I64(0))))
    return lines


@_instructions
def pack_pairs(builder: Any, target: Any, first: Any, second: Any) -> None:
    """Write one vector of a 16-bit panel whose lines lie side by side in memory."""
    for source in (first, second):  # the hardware does not foresee a jump to the next row
        _prefetch(builder, _at(builder, source, builder.sub(second, first), _ROWS_AHEAD))
    halves = [_load(builder, source, _HALVES) for source in (first, second)]
    _store(builder, target, _interleave(builder, halves[0], halves[1], 0, LANES))


def _pack_adjacent(
    builder: Any, size: int, target: Any, source: Any, step: Any, count: Any
) -> None:
    kind = _FLOATS[size]
    _prefetch(builder, _at(builder, source, step, _ROWS_AHEAD))
    _store(builder, target, _load_some(builder, source, _first_lanes(builder, count, kind), kind))


def _pack_contiguous(
    builder: Any, size: int, target: Any, source: Any, line_step: Any, count: Any, words: Any
) -> None:
    kind = _FLOATS[size]
    lines, mask = (
        _lines(builder, source, line_step, count, kind.count),
        _first_lanes(builder, words, kind),
    )
    vectors, half = [_load_some(builder, line, mask, kind) for line in lines], kind.count // 2
    for line in lines:  # for the next panel
        _prefetch(builder, _at(builder, line, line_step, kind.count))
    for _ in range(half.bit_length()):
        vectors = [
            _interleave(builder, vectors[index], vectors[index + half], start, half)
            for index in range(half)
            for start in (0, half)
        ]
    for index, vector in enumerate(vectors):
        _store(builder, _at(builder, target, index, VECTOR), vector)


def _add_products(builder: Any, total: Any, left: Any, right: Any, dot: bool) -> Any:
    if not dot:
        return _call(
            builder, f"llvm.fmuladd.{_name_of(total.type)}", total.type, [left, right, total]
        )
    # LLVM 15 takes only integers, which later versions convert to their vectors of bfloat.
    factors = [builder.bitcast(each, ir.VectorType(_I32, LANES)) for each in (left, right)]
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, [total, *factors])


class _Tile(NamedTuple):
    """The integers that `multiply_tile` takes."""

    #: 1 if the words are pairs of bfloat16, for the dot instruction.
    dot: Any
    #: How many rows there are. ROWS or half of it are written, whichever is the least that will do.
    rows: Any
    panels: Any
    sums: Any
    sums_row: Any
    left: Any
    left_row: Any
    left_inner: Any
    right: Any
    right_panel: Any
    right_inner: Any
    #: How many words are summed over.
    depth: Any
    #: Whether to add to the sums rather than replace them.
    resume: Any


def _multiply(builder: Any, kind: Any, rows: int, panels: int, dot: bool, tile: _Tile) -> None:
    """Emit one shape of tile, whose sums stay in registers."""
    homes = {
        (row, panel): _at(builder, _at(builder, tile.sums, row, tile.sums_row), panel, VECTOR)
        for row in range(rows)
        for panel in range(panels)
    }
    resumes = cgutils.is_not_null(builder, tile.resume)
    with builder.if_then(resumes):
        for home in homes.values():
            _prefetch(builder, home)
    totals = {cell: cgutils.alloca_once_value(builder, kind(None)) for cell in homes}
    lines = _lines(builder, tile.left, tile.left_row, tile.rows, rows)
    with cgutils.for_range(builder, tile.depth) as loop:
        first = _at(builder, tile.right, loop.index, tile.right_inner)
        vectors = [
            _load(builder, _at(builder, first, at, tile.right_panel), kind) for at in range(panels)
        ]
        for row, line in enumerate(lines):
            word = _load(builder, _at(builder, line, loop.index, tile.left_inner), kind.element)
            spread = _spread(builder, word, kind.count)
            for panel, vector in enumerate(vectors):
                total = totals[row, panel]
                builder.store(
                    _add_products(builder, builder.load(total), spread, vector, dot), total
                )
    with builder.if_then(resumes):
        for cell, total in totals.items():
            builder.store(
                builder.fadd(_load(builder, homes[cell], kind), builder.load(total)), total
            )
    for cell, total in totals.items():
        _store(builder, homes[cell], builder.load(total))


def _multiply_tile(builder: Any, size: int, may_dot: bool, *integers: Any) -> None:
    tile, done = _Tile(*integers), builder.append_basic_block()
    is_tall = builder.zext(builder.icmp_signed(">", tile.rows, _I64(ROWS // 2)), _I64)
    switch = builder.switch(_at(builder, _at(builder, tile.dot, is_tall, 2), tile.panels, 4), done)
    for dot in {False, may_dot}:
        for tall in False, True:
            for panels in range(1, PANELS + 1):
                case = builder.append_basic_block()
                switch.add_case(_I64(dot + 2 * tall + 4 * panels), case)
                builder.position_at_end(case)
                _multiply(builder, _FLOATS[size], ROWS if tall else ROWS // 2, panels, dot, tile)
                builder.branch(done)
    builder.position_at_end(done)


def _finish_panel(builder: Any, size: int, *integers: Any) -> None:
    out, out_row, sums, sums_row, rows, count, resume, bias, rectifies = integers
    kind = _FLOATS[size]

    mask = _first_lanes(builder, count, kind)

    def addend(is_wanted: Any, address: Any) -> Any:
        """Emit a load, or else -0.0, which changes no number. A load of no lanes can be slow."""
        value = cgutils.alloca_once_value(builder, kind([-0.0] * kind.count))
        with builder.if_then(cgutils.is_not_null(builder, is_wanted)):
            builder.store(_load_some(builder, address, mask, kind), value)
        return builder.load(value)

    biases = addend(bias, bias)
    zeroed = _spread(builder, cgutils.is_not_null(builder, rectifies), kind.count)
    is_whole = builder.icmp_signed(">=", count, _I64(kind.count))
    with cgutils.for_range(builder, rows) as loop:
        home = _at(builder, out, loop.index, out_row)
        own = _load(builder, _at(builder, sums, loop.index, sums_row), kind)
        total = builder.fadd(builder.fadd(addend(resume, home), own), biases)
        is_cut = builder.and_(zeroed, builder.fcmp_ordered("<=", total, kind(None)))
        total = builder.select(is_cut, kind(None), total)
        with builder.if_else(is_whole) as (whole, partial):  # AMD's masked stores are slow on AVX2
            with whole:
                _store(builder, home, total)
            with partial:
                _store_some(builder, home, mask, total)


class Instructions(NamedTuple):
    """Each takes one tuple of integers."""

    #: (target, source, step to the next source, lines): write one vector of a panel whose lines
    #: lie side by side in memory.
    pack_adjacent: Callable[[tuple[int, ...]], None]
    #: (target, source, step between lines, lines, words): write a vector's worth of vectors of a
    #: panel whose lines are each contiguous, by a transposition.
    pack_contiguous: Callable[[tuple[int, ...]], None]
    #: See `_Tile`.
    multiply_tile: Callable[[tuple[int, ...]], None]
    #: (out, its row step, sums, their row step, rows, columns, resume, bias or 0, rectifies): move
    #: up to a vector of each row of a tile to the product.
    finish_panel: Callable[[tuple[int, ...]], None]


@functools.cache
def instructions_for(size: int, *, may_dot: bool = False) -> Instructions:
    """Return the instructions for words of 4 or 8 bytes."""
    return Instructions(
        _instructions(_pack_adjacent, size),
        _instructions(_pack_contiguous, size),
        _instructions(_multiply_tile, size, may_dot),
        _instructions(_finish_panel, size),
    )
