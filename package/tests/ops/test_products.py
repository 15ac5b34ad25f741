"""The CPU's own product of float32 and float64 matrices."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite.binding import get_host_cpu_features

import oarlock as ol
from tests.matrices import LAYOUTS, assert_close, assert_exact, integers, normals
from tests.processes import python

each_type = pytest.mark.parametrize("dtype", [ol.float32, ol.float64], ids=str)
lengths = st.integers(0, 20) | st.sampled_from([31, 32, 47, 48, 49, 100, 257, 400])
layouts = st.sampled_from(list(LAYOUTS.values()))
#: Each takes another path: blocks both ways, few rows, and a vector on either side or both.
LARGE = [(1100, 300, 800), (12, 1024, 1000), (1, 700, 600), (600, 700, 1), (1, 40_000, 1)]


def product(a, b):
    return np.asarray(ol.matmul(a, b))


@each_type
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(lengths, lengths, lengths, layouts, layouts)
def test_any_shape_and_layout_is_exact(dtype, rows, inner, columns, left, right):
    a, b = integers(rows, inner, columns, dtype)
    assert_exact(product(left(a, np.asarray), right(b, np.asarray)), a, b)


@each_type
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_a_large_product_is_close_and_the_same_on_any_threads(shape, layout, dtype):
    a, b = (LAYOUTS[layout](each, np.asarray) for each in normals(*shape, dtype))
    threads, found = ol.get_num_threads(), product(a, b)
    assert_close(found[::50], a[::50], b)
    try:
        for count in 1, 5:
            ol.set_num_threads(count)
            np.testing.assert_array_equal(product(a, b), found)
    finally:
        ol.set_num_threads(threads)


@each_type
@pytest.mark.parametrize("shape", [(1, 3, 5), (9, 300, 50), (16, 20, 96), (5, 0, 3)], ids=str)
def test_a_layer_adds_its_bias_once(shape, dtype):
    x, weight = integers(*shape, dtype)
    with ol.static.program_guard(program := ol.static.Program()):
        bias = ol.Parameter(np.arange(shape[2], dtype=dtype))
        y = ol.nn.functional.relu(ol.static.data("x", x.shape, dtype) @ ol.Parameter(weight) + bias)
    [found] = ol.static.Executor().run(program, {"x": x}, [y])
    np.testing.assert_array_equal(found, np.maximum(x @ weight + bias.numpy(), 0))


def before_a_closed_page(matrix):
    """Return a copy that ends where reading would crash the process."""
    size = -(-matrix.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    end = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - matrix.nbytes : size].view(matrix.dtype).reshape(matrix.shape)
    copy[...] = matrix
    return copy


@each_type
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("shape", [(3, 5, 7), (9, 17, 53), (21, 300, 101)], ids=str)
def test_nothing_past_an_operand_is_read(shape, layout, dtype):
    a, b = integers(*shape, dtype)
    assert_exact(product(*(LAYOUTS[layout](each, before_a_closed_page) for each in (a, b))), a, b)


@pytest.mark.parametrize("features", ["", "+avx2,+fma"], ids=["baseline", "avx2"])
def test_other_processors_pass_too(features):
    if features and not get_host_cpu_features().get("avx2"):
        pytest.skip("this processor has no AVX2")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    accuracy = __file__.replace("test_products", "test_accuracy")
    chosen = "not other_processors and (test_products or last_place)"
    python("-m", "pytest", __file__, accuracy, "-k", chosen, "-p", "no:cacheprovider", **target)
