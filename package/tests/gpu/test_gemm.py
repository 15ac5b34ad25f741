import functools

import ml_dtypes
import numpy as np
import pytest

from oarlock._dtypes import float32
from oarlock._kernels import gemm
from oarlock._runtime import devices
from tests.matrices import FLOATS, HALVES, LAYOUTS, assert_close, assert_exact, integers, normals

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
put = functools.partial(devices.move, place="gpu")


def fetch(product):
    assert devices.place_of(product) == devices.resolve("gpu")
    assert product.flags.c_contiguous
    return devices.move(product, "cpu")


@every_float
@pytest.mark.parametrize(
    "shape", [(0, 3, 2), (2, 0, 3), (1, 1, 1), (1, 130, 1), (1, 5, 9), (6, 9, 5)], ids=str
)
def test_a_product_of_any_shape_is_rounded_once(dtype, shape):
    a, b = integers(*shape, dtype)
    assert_exact(fetch(gemm.matmul(put(a), put(b))), a, b)


@every_float
@pytest.mark.parametrize("inner", [7, 131], ids=["small", "large"])
def test_random_products_are_as_accurate_as_their_type(dtype, inner):
    a, b = normals(3, inner, 4, dtype)
    assert_close(fetch(gemm.matmul(put(a), put(b))), a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inner", [7, 131], ids=["small", "large"])
def test_every_layout_gives_the_same_product(layout, inner):
    a, b = integers(3, inner, 4, float32)
    assert_exact(fetch(gemm.matmul(LAYOUTS[layout](a, put), LAYOUTS[layout](b, put))), a, b)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("side", [1, 2])
def test_16_bit_sums_are_kept_in_float32(dtype, side):
    a, b = np.ones((side, 130), dtype), np.ones((130, side), dtype)
    a[:, 0], a[:, -1] = 8192, -8192
    assert (fetch(gemm.matmul(put(a), put(b))) == 128).all()


def test_non_finite_values_stay_in_their_own_row():
    a, b = np.ones((3, 5), float32), np.ones((5, 2), float32)
    a[1, 0], a[2, 4] = np.nan, np.inf
    assert_exact(fetch(gemm.matmul(put(a), put(b))), a, b)


def test_the_kernel_is_right_at_its_real_block_size():
    from oarlock._kernels.gemm import gpu

    a, b = integers(gpu.TILE + 1, gpu.TILE + 2, gpu.TILE + 3, float32)
    assert_exact(fetch(gpu.multiply_tiled(put(a), put(b), gpu.TILE)), a, b)


@every_float
def test_a_long_dot_product_does_not_drift(dtype):
    length = 500 if devices.simulated() else 160_000
    a, b = np.full((1, length), 0.1, dtype), np.full((length, 1), 0.3, dtype)
    exact = length * float(a[0, 0]) * float(b[0, 0])
    found = fetch(gemm.matmul(put(a), put(b))).astype(float).item()
    roundings = 1 if dtype.itemsize == 2 else 32
    assert abs(found - exact) <= roundings * float(ml_dtypes.finfo(dtype).eps) * exact


@every_float
@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
def test_stacks_are_multiplied_pair_by_pair(dtype, turn_a, turn_b):
    def stacked(matrices, turn):
        stack = np.stack(matrices)
        return put(stack.swapaxes(1, 2).copy()).swapaxes(1, 2) if turn else put(stack)

    a, b = integers(3, 5, 4, dtype)
    lefts, rights = [a, -a[::-1]], [b, b[::-1]]
    products = fetch(gemm.stacked_matmul(stacked(lefts, turn_a), stacked(rights, turn_b)))
    for product, left, right in zip(products, lefts, rights, strict=True):
        assert_exact(product, left, right)
