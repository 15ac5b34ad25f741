import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock._dtypes import bfloat16, float16, float32
from oarlock._kernels import gemm
from oarlock._runtime import pool
from tests.matrices import FLOATS, HALVES, LAYOUTS, assert_close, assert_exact, integers, normals
from tests.processes import python

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
every_half = pytest.mark.parametrize("dtype", HALVES, ids=str)


def unaligned(x):
    view = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


@every_float
@pytest.mark.parametrize(
    "shape",
    [
        *[(0, 3, 4), (3, 0, 4), (3, 4, 0), (0, 0, 0)],
        *[(1, 1, 1), (1, 700, 1), (1, 70, 90), (90, 70, 1), (40, 1, 50)],
        *[(20, 5, 21), (64, 512, 48), (65, 513, 49), (1030, 530, 20), (9, 1100, 800)],
    ],
    ids=str,
)
def test_a_product_of_any_shape_is_rounded_once(dtype, shape):
    a, b = integers(*shape, dtype)
    assert_exact(gemm.matmul(a, b), a, b)
    assert_exact(gemm.matmul(b.T, a.T), b.T, a.T)


@every_float
@pytest.mark.parametrize("shape", [(37, 67, 53), (1, 67, 53), (37, 67, 1), (37, 1, 53)], ids=str)
def test_every_pair_of_layouts_gives_the_same_product(dtype, shape):
    a, b = integers(*shape, dtype)
    for left, right, put in itertools.product(LAYOUTS, LAYOUTS, [np.asarray, unaligned]):
        assert_exact(gemm.matmul(LAYOUTS[left](a, put), LAYOUTS[right](b, put)), a, b)


@every_float
def test_broadcast_operands_are_read_by_logical_index(dtype):
    a, b = integers(35, 70, 50, dtype)
    for cut in [np.s_[:1], np.s_[:, :1], np.s_[:1, :1]]:
        left, right = np.broadcast_to(a[cut], a.shape), np.broadcast_to(b[cut], b.shape)
        assert_exact(gemm.matmul(left, right), left, right)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.tuples(st.integers(1, 140), st.integers(1, 600), st.integers(1, 140)),
    st.sampled_from(FLOATS),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(list(LAYOUTS)),
)
def test_random_products_are_as_accurate_as_their_type(shape, dtype, left, right):
    a, b = normals(*shape, dtype)
    assert_close(gemm.matmul(LAYOUTS[left](a, np.asarray), LAYOUTS[right](b, np.asarray)), a, b)


@every_half
def test_a_long_sum_of_ones_does_not_stall(dtype):
    assert gemm.matmul(np.ones((1, 4096), dtype), np.ones((4096, 1), dtype)) == 4096


def test_a_float16_sum_may_pass_through_values_too_large_for_float16():
    a = np.array([[60000, 60000, -60000, -59968]], float16)
    assert gemm.matmul(a, np.full((4, 1), 2, float16)) == 64


@every_half
def test_every_value_survives_a_product_with_one(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)[:, None]
    one = np.ones((1, 1), dtype)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        assert_exact(gemm.matmul(values, one), values, one)
        assert_exact(gemm.matmul(one, values.T), one, values.T)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        pytest.param([2.0**-130, 0], [2.0**100, 1], id="a factor"),
        pytest.param([2.0**-65, 0], [2.0**-65, 1], id="a product"),
        pytest.param(
            [129 * 2.0**-64, -130 * 2.0**-64], [129 * 2.0**-63, 128 * 2.0**-63], id="a difference"
        ),
    ],
)
def test_bfloat16_subnormals_are_not_flushed(left, right):
    a, b = np.zeros((600, 600), bfloat16), np.zeros((600, 40), bfloat16)
    a[530, 300:302], b[300:302, 33] = left, right
    expected = float(np.dot(left, right))
    assert expected > 0
    assert float(gemm.matmul(a, b)[530, 33]) == expected
    assert float(gemm.matmul(b.T, a.T)[33, 530]) == expected


@every_float
@pytest.mark.parametrize("inner", [1, 33])
def test_non_finite_values_reach_their_own_row_and_column_without_a_warning(dtype, inner):
    a, b = integers(19, inner, 21, dtype)
    a[18, -1], a[3, 0], b[-1, 20], b[-1, 2] = np.inf, np.nan, -np.inf, 0
    assert_exact(ol.matmul(a, b).numpy(), a, b)


@every_float
@pytest.mark.parametrize("shape", [(300, 700, 310), (5, 2100, 1100), (900, 1300, 30)], ids=str)
def test_the_result_does_not_depend_on_the_thread_count(dtype, shape):
    a, b = normals(*shape, dtype)
    before, results = pool.get_num_threads(), set()
    try:
        for threads in [1, 2, 7]:
            pool.set_num_threads(threads)
            results.add(gemm.matmul(a, b).tobytes())
    finally:
        pool.set_num_threads(before)
    assert len(results) == 1


def test_threads_can_multiply_at_once():
    pairs = [integers(200 + n, 300, 290, HALVES[n % 2]) for n in range(8)]
    with ThreadPoolExecutor(4) as threads:
        products = list(threads.map(gemm.matmul, *zip(*pairs, strict=True)))
    for product, pair in zip(products, pairs, strict=True):
        assert_exact(product, *pair)


@pytest.mark.parametrize("b", [np.ones((4, 2), float16), np.ones((3, 2), float32)])
def test_operands_that_do_not_match_are_refused(b):
    with pytest.raises(ValueError, match=r"cannot multiply float16 \(2, 3\)"):
        gemm.matmul(np.ones((2, 3), float16), b)


def test_float32_does_not_import_numba():
    code = (
        "import sys, numpy; from oarlock._kernels import gemm;"
        "x = numpy.ones((2, 2), 'float32'); print(gemm.matmul(x, x).sum(), 'numba' in sys.modules)"
    )
    assert python("-c", code).split() == ["8.0", "False"]


@pytest.mark.parametrize("features", ["", "+avx2,+fma,+f16c"], ids=["baseline", "avx2"])
def test_the_portable_path_passes_the_16_bit_tests(features):
    from llvmlite.binding import get_host_cpu_features

    if features and not get_host_cpu_features().get("avx2"):
        pytest.skip("this processor has no AVX2")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    code = "from oarlock._kernels.gemm import vectors; print(vectors.HAS_DOT, vectors.LANES)"
    assert python("-c", code, **target).split() == ["False", "8"]
    python("-m", "pytest", __file__, "-k", "float16 or random", "-p", "no:cacheprovider", **target)


@every_float
@pytest.mark.parametrize("size", [255, 256, 257, 391])
def test_a_symmetric_product_is_the_whole_product(dtype, size):
    a, _ = integers(size, 9, 1, dtype)
    assert_exact(gemm.stacked_matmul(a[None], a.T[None], symmetric=True)[0], a, a.T)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("count", "size", "inner"), [(1, 65, 700), (5, 130, 40), (1, 600, 530)])
def test_a_symmetric_product_does_not_depend_on_the_threads(dtype, count, size, inner, request):
    """The two halves of this product differ, as rounding makes them differ in Muon."""
    a, b = np.random.default_rng(0).normal(size=(2, count, size, inner)).astype(dtype)
    whole = gemm.stacked_matmul(a, b.swapaxes(1, 2))
    strip = np.arange(size) // 64
    expected = np.where(strip[:, None] <= strip, whole, whole.swapaxes(1, 2))
    before = pool.get_num_threads()
    request.addfinalizer(lambda: pool.set_num_threads(before))
    for threads in 1, 3:
        pool.set_num_threads(threads)
        product = gemm.stacked_matmul(a, b.swapaxes(1, 2), symmetric=True)
        np.testing.assert_array_equal(product, expected)
