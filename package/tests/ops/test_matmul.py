import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock._kernels import gemm
from oarlock.testing import check_grad, check_output
from tests.ops.cases import FLOATS
from tests.processes import python


def check(x_shape, y_shape, a, b, dtype, stopped=()):
    draws = np.random.default_rng(0)
    inputs = [draws.normal(size=shape).astype(dtype) for shape in (x_shape, y_shape)]
    inner = math.prod(y_shape[:b])

    def reference(x, y):
        return np.tensordot(x.reshape(*x_shape[:a], inner), y.reshape(inner, *y_shape[b:]), 1)

    product = partial(ol.matmul_with_flatten, x_num_col_dims=a, y_num_col_dims=b)
    check_output(product, inputs, reference)
    check_grad(product, inputs, no_grad_set=stopped)


@pytest.mark.parametrize("stopped", [(), (0,), (1,)])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", [((20, 5), (5, 21), 1, 1), ((3, 4, 2, 9), (3, 6, 1, 2, 3), 2, 2)])
def test_the_operator_and_its_gradients(case, dtype, stopped):
    check(*case, dtype, stopped)


def test_the_portable_path_passes_the_same_checks():
    tests = f"{__file__}::test_the_operator_and_its_gradients"
    options = "-q", "-p", "no:cacheprovider", "-k", "16"
    assert "12 passed" in python("-m", "pytest", tests, *options, NUMBA_CPU_NAME="generic")


LENGTHS = st.lists(st.integers(0, 4), min_size=1, max_size=2)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(LENGTHS, LENGTHS, LENGTHS, st.sampled_from(FLOATS), st.sampled_from([(), (0,), (1,)]))
def test_any_shape(rows, inner, columns, dtype, stopped):
    check((*rows, *inner), (*inner[::-1], *columns), len(rows), len(inner), dtype, stopped)


@pytest.mark.parametrize("dtype", FLOATS)
def test_strided_inputs(dtype):
    x, y = (np.random.default_rng(n).normal(size=(6, 4, 3)).astype(dtype) for n in (0, 1))

    def product(x, y):
        return ol.matmul_with_flatten(x[::-2, ::2], y[:, 1].T.T)

    check_output(product, [x, y], lambda x, y: x[::-2, ::2].reshape(3, 6) @ y[:, 1])
    check_grad(product, [x, y])


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_stopped_input_costs_no_product(stopped, monkeypatch):
    products, matmul = [], gemm.matmul
    monkeypatch.setattr(gemm, "matmul", lambda a, b: products.append((a, b)) or matmul(a, b))
    factors = [ol.Parameter(ol.ones([2, 2], "float16"), trainable=i != stopped) for i in (0, 1)]
    ol.matmul_with_flatten(*factors).backward()
    assert len(products) == 2
    assert factors[stopped].grad is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transpose_is_never_copied(dtype):
    x, y = ol.Parameter(ol.ones([3000, 4], dtype)), ol.Parameter(ol.ones([4, 3000], dtype))
    ol.matmul(x, y, True, True).backward()
    assert np.asarray(x.grad).flags.c_contiguous
    assert np.asarray(y.grad).flags.c_contiguous
    tracemalloc.start()
    ol.matmul(x, y, True, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.asarray(x).nbytes


@pytest.mark.parametrize(
    ("y", "splits", "error", "message"),
    [
        (np.ones((5, 6)), (), ValueError, r"\[2, 3, 4\] flattens to \[2, 12\].*\[5, 6\].*12 != 5"),
        (np.ones((4, 6)), (3,), ValueError, "x_num_col_dims must leave at least one axis"),
        (np.ones((4, 6)), (2, 0), ValueError, "y_num_col_dims must leave at least one axis"),
        (np.ones((4, 6)), (1.5,), TypeError, "x_num_col_dims must be an integer"),
    ],
)
def test_bad_input_names_its_cause(y, splits, error, message):
    with pytest.raises(error, match=message):
        ol.matmul_with_flatten(ol.ones([2, 3, 4]), y, *splits)
