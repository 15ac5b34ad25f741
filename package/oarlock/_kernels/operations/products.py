"""The product of float32 or float64 matrices on the CPU.

Threads take blocks of the result. An element's sum is taken in the same order however the result
is cut into blocks. `gemm.vectors` has the terms.
"""

import ctypes
import functools
from collections.abc import Callable

from oarlock._kernels.gemm import blocks
from oarlock._kernels.gemm.vectors import PANELS, ROWS, VECTOR, instructions_for
from oarlock._kernels.operations import calls, copies, sums
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes.tiles import quotient
from oarlock._runtime import cores, pool
from oarlock._runtime.compiler import Native, native
from oarlock._runtime.memory import call, records, stack
from oarlock._runtime.structs import dtype_of, struct

#: Which of a call's arrays the bias is. The factors come before it, and the result after.
BIAS = 2

_DEPTH = 256
#: The panels of a block fit the second cache, and a thread's stack.
_BLOCK_PANELS = 8 * PANELS
_BLOCK_ROWS = 1024
#: A right matrix of up to so many bytes stays in the first cache, so it is read in place.
_SMALL_BYTES = 2**15
#: A vector times a larger matrix than this waits for memory alone, if its lines are long enough.
_LARGE_BYTES, _LONG_LINE = 2**17, 128

# A spare vector keeps panels on different cache sets, and `pack_contiguous` writes whole squares.
_PANEL_STEP = (_DEPTH + 1) * VECTOR
_RIGHT_BYTES = _BLOCK_PANELS * _PANEL_STEP
_TILE_ROW = PANELS * VECTOR
_TILE_BYTES = ROWS * _TILE_ROW


@struct
class Product(calls.Call):
    """Its result is ``height`` by ``width``, and an item is a block of that."""

    inner: int
    a_row: int
    a_inner: int
    b_inner: int
    b_column: int
    block_height: int
    block_width: int
    #: How many words are summed before the sums go to memory.
    depth: int
    packs_right: int
    #: Whether a result that is not positive becomes zero.
    rectifies: int
    #: The addresses of what `_packer`, `_tiler` and `_finisher` compile. Numba would optimise them
    #: again in a function that called them by name.
    pack: int
    multiply_rows: int
    finish: int


@struct
class _Block(ctypes.Structure):
    """The part of the right matrix that a thread is multiplying by."""

    #: The end of the rows of the result that it is for.
    bottom: int
    left: int
    columns: int
    #: The words of the summed axis that come before it, and those in it.
    done: int
    depth: int
    #: So many of its first columns are read from the source, and the rest from their panels.
    in_place: int
    source: int
    packed: int


_product_at = calls.accessor(Product)
_block_at: Callable[[int, int], _Block] = records(dtype_of(_Block))
_BLOCK_BYTES = ctypes.sizeof(_Block)


@functools.cache
def _packer(size: int) -> Native:
    pack_adjacent, pack_contiguous, _, _ = instructions_for(size)
    lanes = VECTOR // size

    def pack(target: int, source: int, lines: int, line_step: int, depth: int, step: int) -> None:
        """Write lines as panels. One of the two steps is that between neighbours."""
        if line_step == size:
            for word in range(depth):
                home, start = target + word * VECTOR, source + word * step
                for line in range(0, lines, lanes):
                    pack_adjacent((home, start + line * size, step, lines - line))
                    home += _PANEL_STEP
        else:
            for line in range(0, lines, lanes):
                start = source + line * line_step
                for word in range(0, depth, lanes):
                    home = target + word * VECTOR
                    pack_contiguous(
                        (home, start + word * size, line_step, lines - line, depth - word)
                    )
                target += _PANEL_STEP

    return native(pack)


@functools.cache
def _finisher(size: int) -> Native:
    """It is a function apart, or its constants would take registers that AVX2's tile needs."""
    finish_panel, lanes = instructions_for(size).finish_panel, VECTOR // size

    def finish(
        out: int,
        out_row: int,
        sums: int,
        rows: int,
        count: int,
        done: int,
        bias: int,
        rectifies: int,
    ) -> None:
        for first in range(0, count, lanes):
            tile = out + first * size, out_row, sums + first * size, _TILE_ROW
            biases = bias + first * size if bias else 0
            finish_panel((*tile, rows, count - first, done, biases, rectifies))

    return native(finish)


@functools.cache
def _tiler(size: int) -> Native:
    multiply_tile = instructions_for(size).multiply_tile
    lanes = VECTOR // size

    def multiply_rows(address: int, block: int, row: int, a: int, a_row: int, a_inner: int) -> None:
        """Multiply up to `ROWS` rows of the left matrix, given where they are, by a block."""
        job, right, spare = _product_at(address, 0), _block_at(block, 0), stack(_TILE_BYTES)
        rows, out_row = min(ROWS, right.bottom - row), job.width * size
        is_last = right.done + right.depth == job.inner
        bias, rectifies = (job.address2, job.rectifies) if is_last else (0, 0)
        for column in range(0, right.columns, PANELS * lanes):
            count = min(PANELS * lanes, right.columns - column)
            b = right.source + column * size, VECTOR, job.b_inner
            if column >= right.in_place:
                panel = quotient(column - right.in_place, lanes)
                b = right.packed + panel * _PANEL_STEP, _PANEL_STEP, VECTOR
            offset = (right.left + column) * size
            out = job.address3 + row * out_row + offset
            # Only a whole tile that needs no finishing can go straight to the result.
            is_plain = not (bias | rectifies | count & (lanes - 1) | rows & (ROWS // 2 - 1))
            home, resume = ((out, out_row), right.done) if is_plain else ((spare, _TILE_ROW), 0)
            shape = 0, rows, quotient(count + lanes - 1, lanes)
            multiply_tile((*shape, *home, a, a_row, a_inner, *b, right.depth, resume))
            if not is_plain:
                ending = right.done, bias + offset if bias else 0, rectifies
                call(job.finish, (out, out_row, spare, rows, count, *ending))

    return native(multiply_rows)


@functools.cache
def _kernel(size: int) -> Native:
    lanes = VECTOR // size

    def multiply(address: int, a: int, b: int, first: int, end: int, unused: int) -> None:
        job, block, packed_left = _product_at(address, 0), stack(_BLOCK_BYTES), stack(_PANEL_STEP)
        right, down = _block_at(block, 0), quotient(job.height - 1, job.block_height) + 1
        right.packed = stack(_RIGHT_BYTES)
        for number in range(first, end):
            across = quotient(number, down)
            top = (number - across * down) * job.block_height
            right.bottom = min(top + job.block_height, job.height)
            right.left = across * job.block_width
            right.columns = min(job.block_width, job.width - right.left)
            right.in_place = 0 if job.packs_right else right.columns
            if right.in_place & (lanes - 1):  # the last tile's vectors would reach past the matrix
                right.in_place = quotient(right.columns, PANELS * lanes) * PANELS * lanes
            packs_left = job.a_inner != size and right.columns > PANELS * lanes
            for done in range(0, job.inner, job.depth):
                right.done = done
                right.depth = min(job.depth, job.inner - done)
                right.source = b + right.left * job.b_column + done * job.b_inner
                if right.in_place < right.columns:
                    lines = right.source + right.in_place * size, right.columns - right.in_place
                    call(job.pack, (right.packed, *lines, job.b_column, right.depth, job.b_inner))
                for row in range(top, right.bottom, ROWS):
                    left = a + row * job.a_row + done * job.a_inner, job.a_row, job.a_inner
                    lane = (row - top) & (lanes - 1)
                    if packs_left and not lane:
                        lines = left[0], min(lanes, right.bottom - row)
                        call(job.pack, (packed_left, *lines, size, right.depth, job.a_inner))
                    if packs_left:
                        left = packed_left + lane * size, size, VECTOR
                    call(job.multiply_rows, (address, block, row, *left))

    return native(multiply)


def _readable(matrix: View) -> View:
    """Return a matrix whose rows or columns are contiguous, and say so even if it has only one."""
    size, (rows, columns) = matrix.itemsize, matrix.shape
    row_step, column_step = matrix.strides
    if column_step == size or (columns == 1 and row_step != size):
        return matrix.laid_out(matrix.shape, (row_step, size))
    if row_step == size or rows == 1:
        return matrix.laid_out(matrix.shape, (size, column_step))
    return copies.copy(matrix)


def _most_threads() -> int:
    """A routine outlives a change of the pool's size."""
    return max(pool.get_num_threads(), cores.usable())


def _by_kernel(a: View, b: View) -> View:
    a, b = _readable(a), _readable(b)
    (rows, inner), columns, size = a.shape, b.shape[1], a.itemsize
    result, lanes = a.recorder.empty((rows, columns), a.dtype), VECTOR // size
    job = Product(height=rows, width=columns, inner=inner)
    job.pack = _packer(size).address
    job.multiply_rows = _tiler(size).address
    job.finish = _finisher(size).address
    job.a_row, job.a_inner = a.strides
    job.b_inner, job.b_column = b.strides
    job.packs_right = job.b_column != size or b.size * size > _SMALL_BYTES
    job.depth = -(-inner // -(-inner // _DEPTH))
    tasks = blocks.task_count(rows, columns, inner, lanes, _most_threads)
    shape = blocks.block_shape(
        (rows, columns), (_BLOCK_ROWS, _BLOCK_PANELS * lanes), (lanes, lanes), tasks
    )
    job.block_height, job.block_width = shape
    job.items = -(-rows // job.block_height) * -(-columns // job.block_width)
    job.grain = 1 if tasks > 1 else job.items
    a.recorder.add(Step(_kernel(size), job, [a, b, None, result], role="product"))
    return result


def product(a: View, b: View) -> View:
    """Record ``a @ b``, for two matrices of one type. The result is in C order."""
    shape = len(a), b.shape[1]
    if not (a.size and b.size):
        return copies.copy(a.recorder.constant(0, a.dtype).broadcast_to(shape))
    if shape[1] == 1 and shape[0] > 1:  # the kernel's vectors lie along a row
        return copies.reshape(product(b.T, a.T), shape)
    is_streamed = b.size * b.itemsize > _LARGE_BYTES and b.shape[b.memory_order[-1]] >= _LONG_LINE
    if shape[0] == 1 and (is_streamed or shape[1] == 1):
        return copies.reshape(sums.weighted_rows(b, a), shape)
    return _by_kernel(a, b)
