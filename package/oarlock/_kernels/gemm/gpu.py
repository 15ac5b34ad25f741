"""The product on a GPU: cuBLAS, through CuPy, and a tiled kernel for what is too small for it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from oarlock._dtypes import COMPUTE, Array, DType, bfloat16, float16, float32, float64
from oarlock._kernels import codecs
from oarlock._runtime import cuda_launch, devices
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store

cuda: Any = None  # `cuda_launch` fills it in

_Value = TypeVar("_Value")

TILE = 16
_SIMULATED_TILE = 4  # each simulated thread is a Python thread
_SMALL = 128  # the longest side of a small product
# The values of cudaDataType and cublasComputeType_t.
_DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}
_COMPUTE_TYPES = {float32: 68, float64: 70}
_ZERO_AND_ONE = {real: np.array([0, 1], real) for real in _COMPUTE_TYPES}


@scalar
def _unchanged(value: _Value) -> _Value:
    return value


_CODECS = {
    float16: (np.uint16, codecs.from_float16, codecs.to_float16),
    bfloat16: (np.uint16, codecs.from_bfloat16, codecs.to_bfloat16),
}


@functools.cache
def tiled_kernel(dtype: DType, tile: int) -> Callable[..., None]:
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

    return multiply


def multiply_tiled(a: Array, b: Array, tile: int) -> Array:
    """Return the product by the tiled kernel, on the current device."""
    (rows, inner), columns = a.shape, b.shape[1]
    out: Array = devices.empty((rows, columns), a.dtype, devices.place_of(a))
    if out.size:
        cuda_launch.launch(
            tiled_kernel(a.dtype, tile),
            -(-rows // tile) * -(-columns // tile),
            (tile, tile),
            *(devices.address(out), rows, columns, inner),
            *(devices.address(a), *a.strides),
            *(devices.address(b), *b.strides),
        )
    return out


def matmul(a: Array, b: Array) -> Array:
    """Return the product of two matrices on one GPU."""
    if devices.simulated():
        return multiply_tiled(a, b, _SIMULATED_TILE)
    with devices.using(devices.place_of(a)):
        if max(*a.shape, *b.shape) <= _SMALL:
            return multiply_tiled(a, b, TILE)
        if len(a) == b.shape[1] == 1:  # CuPy would sum this itself, in the type of the inputs
            real = COMPUTE[a.dtype]
            product: Array = (a.astype(real) * b.T.astype(real)).sum(keepdims=True).astype(a.dtype)
        else:
            product = devices.namespace(a).matmul(a, b)
        return product


def _blas_operand(stack: Array) -> tuple[bool, int]:
    """Return whether cuBLAS must transpose a stack's matrices, and their leading dimension."""
    if stack.flags.c_contiguous:
        return False, stack.shape[2]
    assert stack.swapaxes(1, 2).flags.c_contiguous
    return True, stack.shape[1]


def stacked_matmul(a: Array, b: Array) -> Array:
    """Return the products of two stacks on the current device, in one call of cuBLAS.

    Each stack is C-ordered, or is that with its matrices transposed. CuPy's own batched product
    does not take bfloat16.
    """
    (count, rows, inner), columns = a.shape, b.shape[2]
    out: Array = devices.empty((count, rows, columns), a.dtype, devices.place_of(a))
    if devices.simulated():
        out[...] = list(map(matmul, a, b))
        return out
    gpu = devices.namespace(a).cuda
    kind, real = _DATA_TYPES[a.dtype], COMPUTE[a.dtype]
    (turn_a, lead_a), (turn_b, lead_b) = _blas_operand(a), _blas_operand(b)
    zero = devices.address(_ZERO_AND_ONE[real])
    # cuBLAS takes matrices by columns, so it computes the transpose of the product.
    gpu.cublas.gemmStridedBatchedEx(
        *(gpu.device.get_cublas_handle(), turn_b, turn_a, columns, rows, inner),
        zero + real.itemsize,
        *(devices.address(b), kind, lead_b, inner * columns),
        *(devices.address(a), kind, lead_a, rows * inner),
        zero,
        *(devices.address(out), kind, columns, rows * columns),
        *(count, _COMPUTE_TYPES[real], gpu.cublas.CUBLAS_GEMM_DEFAULT),
    )
    return out
