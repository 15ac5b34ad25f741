"""The product on a GPU: cuBLAS, through CuPy, and a tiled kernel for what is too small for it."""

import functools
from typing import Any

import numpy as np

from oarlock._backend import codecs, devices
from oarlock._backend.compiler import scalar
from oarlock._backend.memory import load, store
from oarlock._dtypes import COMPUTE, DType, bfloat16, float16

cuda = devices.cuda()  # a global, because the simulator replaces it there while a kernel runs

TILE = 16
_SIMULATED_TILE = 4  # each simulated thread is a Python thread
_SMALL = 128  # the longest side of a small product


@scalar
def _unchanged(value: Any) -> Any:
    return value


_CODECS = {
    float16: (np.uint16, codecs.from_float16, codecs.to_float16),
    bfloat16: (np.uint16, codecs.from_bfloat16, codecs.to_bfloat16),
}


@functools.cache
def tiled_kernel(dtype: DType, tile: int) -> Any:
    """Return the kernel in which ``tile`` by ``tile`` threads compute a tile of the result.

    Its arguments are addresses, sizes and steps in bytes.
    """
    stored, widen, narrow = _CODECS.get(dtype, (dtype.type, _unchanged, _unchanged))
    real = COMPUTE[dtype].type

    def multiply(
        out: int,
        rows: int,
        columns: int,
        inner: int,
        a: int,
        a_row: int,
        a_inner: int,
        b: int,
        b_inner: int,
        b_column: int,
    ) -> None:
        left = cuda.shared.array((tile, tile), real)
        right = cuda.shared.array((tile, tile), real)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        across = (columns + tile - 1) // tile
        row = cuda.blockIdx.x // across * tile + y
        column = cuda.blockIdx.x % across * tile + x
        total = real(0)
        for done in range(0, inner, tile):
            left[y, x] = right[y, x] = real(0)
            if row < rows and done + x < inner:
                left[y, x] = widen(load(a + row * a_row + (done + x) * a_inner, 0, stored))
            if column < columns and done + y < inner:
                right[y, x] = widen(load(b + (done + y) * b_inner + column * b_column, 0, stored))
            cuda.syncthreads()
            part = real(0)
            for index in range(tile):
                part += left[y, index] * right[index, x]
            total += part
            cuda.syncthreads()
        if row < rows and column < columns:
            store(out, row * columns + column, narrow(total))

    return cuda.jit(multiply)


def multiply_tiled(a: Any, b: Any, tile: int) -> Any:
    """Return the product by the tiled kernel, on the current device."""
    (rows, inner), columns = a.shape, b.shape[1]
    out = devices.empty((rows, columns), a.dtype, devices.place_of(a))
    if out.size:
        devices.launch(
            tiled_kernel(a.dtype, tile),
            -(-rows // tile) * -(-columns // tile),
            (tile, tile),
            *(devices.address(out), rows, columns, inner),
            *(devices.address(a), *a.strides),
            *(devices.address(b), *b.strides),
        )
    return out


def matmul(a: Any, b: Any) -> Any:
    """Return the product of two matrices on one GPU."""
    if devices.simulated():
        return multiply_tiled(a, b, _SIMULATED_TILE)
    with devices.using(devices.place_of(a)):
        # CuPy takes a 1 x 1 result to a reduction of its own, in the type of the inputs.
        if max(*a.shape, *b.shape) <= _SMALL or len(a) == b.shape[1] == 1:
            return multiply_tiled(a, b, TILE)
        return devices.namespace(a).matmul(a, b)
