"""The vector instructions of the 16-bit product, as Numba intrinsics.

A *word* is 32 bits: two 16-bit floats that are neighbours along the summed axis, or one float32.
A *line* is a row of the left matrix or a column of the right. A *panel* holds ``LANES`` lines as
one vector of words for each step along the summed axis. Addresses and steps are in bytes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from oarlock._runtime.compiler import cpu_has, primitive

HAS_DOT = cpu_has(cpu_target.target_context, "avx512bf16")
LANES = 16 if cpu_has(cpu_target.target_context, "avx512f") else 8
VECTOR = 4 * LANES
#: A tile of sums is ROWS by PANELS vectors: three quarters of the registers of AVX2 or AVX-512.
ROWS, PANELS = LANES // 2, 3
_ROWS_AHEAD = 8


_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_I32, LANES)
_HALVES = ir.VectorType(_I16, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _instructions(emit: Callable[..., None]) -> Any:
    """Make ``emit(builder, *integers)`` callable from a kernel, with the integers as one tuple."""

    def typer(context: Any, integers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emit(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value()

        return types.none(types.UniTuple(types.int64, len(integers))), generate

    return primitive()(typer)


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _at(builder: Any, address: Any, index: Any, step: Any) -> Any:
    index, step = (_I64(value) if isinstance(value, int) else value for value in (index, step))
    return builder.add(address, builder.mul(index, step))


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _prefetch(builder: Any, address: Any) -> None:
    operands = [builder.inttoptr(address, _I16.as_pointer()), _I32(0), _I32(3), _I32(1)]
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)  # data to read, in every cache


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _interleave(builder: Any, first: Any, second: Any, start: int, count: int) -> Any:
    lanes = [lane + side for lane in range(start, start + count) for side in (0, LANES)]
    return _shuffle(builder, first, second, lanes)


def _lines(builder: Any, source: Any, step: Any, count: Any) -> list[Any]:
    """Return the addresses of a panel's lines; the last of ``count`` stands in for missing ones."""
    lines = [source]
    for lane in range(1, LANES):
        exists = builder.icmp_signed("<", _I64(lane), count)
        lines.append(builder.add(lines[-1], builder.select(exists, step, _I64(0))))
    return lines


@_instructions
def pack_adjacent(builder: Any, target: Any, first: Any, second: Any) -> None:
    """Write one vector of a panel whose lines lie side by side in memory."""
    for source in (first, second):  # the hardware does not foresee a jump to the next row
        _prefetch(builder, _at(builder, source, builder.sub(second, first), _ROWS_AHEAD))
    halves = [_load(builder, source, _HALVES) for source in (first, second)]
    _store(builder, target, _interleave(builder, halves[0], halves[1], 0, LANES))


@_instructions
def pack_contiguous(builder: Any, target: Any, source: Any, line_step: Any, count: Any) -> None:
    """Write ``LANES`` vectors of a panel whose lines are each contiguous, by a transposition."""
    vectors = [_load(builder, line, _WORDS) for line in _lines(builder, source, line_step, count)]
    half = LANES // 2
    for _ in range(half.bit_length()):
        vectors = [
            _interleave(builder, vectors[index], vectors[index + half], start, half)
            for index in range(half)
            for start in (0, half)
        ]
    for index, vector in enumerate(vectors):
        _store(builder, _at(builder, target, index, VECTOR), vector)


def _add_products(builder: Any, total: Any, left: Any, right: Any, dot: bool) -> Any:
    if dot:
        # LLVM 15 takes only words, which later versions convert to their vectors of bfloat.
        name, kind = "llvm.x86.avx512bf16.dpbf16ps.512", _WORDS
    else:
        name, kind = f"llvm.fmuladd.v{LANES}f32", _FLOATS
    factors = [builder.bitcast(left, kind), builder.bitcast(right, kind)]
    return _call(builder, name, _FLOATS, [total, *factors] if dot else [*factors, total])


def _tile(rows: int, panels: int, dot: bool) -> Callable[..., None]:
    """Return the emitter of one shape of tile, whose sums stay in registers."""

    def emit(
        builder: Any,
        sums: Any,
        row_step: Any,
        left: Any,
        right: Any,
        panel_step: Any,
        depth: Any,
        resume: Any,
    ) -> None:
        cells = [(row, panel) for row in range(rows) for panel in range(panels)]
        totals = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
        with cgutils.for_range(builder, depth) as loop:
            words, first = (_at(builder, start, loop.index, VECTOR) for start in (left, right))
            vectors = [
                _load(builder, _at(builder, first, panel, panel_step), _WORDS)
                for panel in range(panels)
            ]
            for row in range(rows):
                word = _load(builder, _at(builder, words, row, 4), ir.VectorType(_I32, 1))
                spread = _shuffle(builder, word, word, [0] * LANES)
                for panel, vector in enumerate(vectors):
                    total = totals[row, panel]
                    added = _add_products(builder, builder.load(total), spread, vector, dot)
                    builder.store(added, total)
        homes = {
            (row, panel): _at(builder, _at(builder, sums, row, row_step), panel, VECTOR)
            for row, panel in cells
        }
        with builder.if_then(cgutils.is_not_null(builder, resume)):
            for cell, total in totals.items():
                earlier = _load(builder, homes[cell], _FLOATS)
                builder.store(builder.fadd(earlier, builder.load(total)), total)
        for cell, total in totals.items():
            _store(builder, homes[cell], builder.load(total))

    return emit


@_instructions
def multiply_tile(builder: Any, dot: Any, rows: Any, panels: Any, *operands: Any) -> None:
    """Multiply ``rows`` lines of the left panel by ``panels`` right panels.

    ``rows`` is ``ROWS`` or half of it and ``panels`` is ``PANELS`` or 1. Words are bfloat16 pairs
    if ``dot``, else float32. The operands are: the float32 sums and the step between their rows,
    the left words, the right panels and the step between them, the number of vectors in a panel,
    and whether to add to the sums rather than replace them.
    """
    done = builder.append_basic_block()
    switch = builder.switch(_at(builder, _at(builder, dot, panels, 2), rows, 8), done)
    for use_dot in {False, HAS_DOT}:
        for height in (ROWS, ROWS // 2):
            for width in (PANELS, 1):
                case = builder.append_basic_block()
                switch.add_case(_I64(use_dot + 2 * width + 8 * height), case)
                builder.position_at_end(case)
                _tile(height, width, use_dot)(builder, *operands)
                builder.branch(done)
    builder.position_at_end(done)
