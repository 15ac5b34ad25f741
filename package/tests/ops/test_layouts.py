"""Operations on arrays of any shape and layout give what NumPy gives."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oarlock as ol
from oarlock.autograd import _run

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
shapes = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4)


@pytest.fixture(autouse=True, scope="module")
def _kernels_take_small_arrays_too():
    with mock.patch.object(_run, "_LARGE", 0):
        yield


def laid_out(data, shape, dtype=np.float64):
    """Return whole numbers with their axes in any order, each dense, spaced or reversed."""
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    stored = [shape[axis] * abs(steps[axis]) for axis in order]
    array = np.array(np.random.default_rng(len(shape)).integers(-9, 10, stored), dtype)
    return array.transpose(np.argsort(order).astype(int))[
        (*(slice(None, None, s) for s in steps), ...)
    ]


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@quick
@given(st.data(), arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=5, max_side=3))
def test_a_product_broadcasts_and_its_gradients_sum(data, pair):
    x, y = (ol.Parameter(laid_out(data, shape)) for shape in pair.input_shapes)
    g, product = laid_out(data, pair.result_shape), x * y
    assert_equal(product, x.numpy() * y.numpy())
    product.backward(g)
    for one, other in (x, y), (y, x):
        numbers = np.broadcast_to(np.arange(one.size).reshape(one.shape), g.shape)
        sums = np.bincount(numbers.ravel(), (g * other.numpy()).ravel(), one.size)
        assert_equal(one.grad, sums.reshape(one.shape))


@quick
@given(st.data(), shapes, st.booleans())
def test_a_sum_takes_any_axes(data, shape, keepdim):
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans())) or None
    x = ol.Parameter(laid_out(data, shape))
    sums = x.sum(axes, keepdim=keepdim)
    assert_equal(sums, x.numpy().sum(axes, keepdims=keepdim))
    g = laid_out(data, tuple(sums.shape))
    sums.backward(g)
    kept = x.numpy().sum(axes, keepdims=True).shape
    assert_equal(x.grad, np.broadcast_to(g.reshape(kept), shape))


@quick
@given(st.data(), shapes.filter(len), st.sampled_from(["float64", "int8", "float16"]))
def test_parts_are_joined_and_copied(data, shape, dtype):
    axis = data.draw(st.integers(0, len(shape) - 1))
    parts = [laid_out(data, (*shape[:axis], n, *shape[axis + 1 :]), dtype) for n in (2, 0, 1)]
    joined = ol.concat(parts, axis)
    assert_equal(joined, np.concatenate(parts, axis))
    assert_equal(joined.T.clone(), joined.numpy().T)


@quick
@given(st.data(), arrays.array_shapes(max_dims=4, max_side=4))
def test_softmax_takes_any_axis(data, shape):
    axis, x = data.draw(st.integers(0, len(shape) - 1)), laid_out(data, shape)
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    np.testing.assert_allclose(ol.nn.functional.softmax(x, axis), expected, rtol=1e-14)


@quick
@given(st.data(), arrays.array_shapes(max_dims=3, max_side=4))
def test_an_index_passes_its_gradient_to_what_it_took(data, shape):
    rows = arrays.arrays(np.int64, shapes, elements=st.integers(-shape[0], shape[0] - 1))
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True) | rows)
    x = ol.Parameter(laid_out(data, shape))
    taken, expected = x[index], np.zeros(shape)
    assert_equal(taken, x.numpy()[index])
    g = laid_out(data, tuple(taken.shape))
    taken.backward(g)
    np.add.at(expected.reshape(-1), np.arange(x.size).reshape(shape)[index], g)
    assert_equal(x.grad, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_table_sums_the_gradients_of_repeated_rows(dtype):
    table, ids = ol.nn.Embedding(1001, 70, 3, dtype=dtype), np.arange(300_000) % 1000
    table(ids).backward()
    assert table.weight.grad.tolist() == [
        [300 * (row not in (3, 1000))] * 70 for row in range(1001)
    ]


@pytest.mark.parametrize("shape", [(2, 40_000, 1), (3, 70_000, 2), (2, 300, 2100), (1, 257, 5)])
def test_long_sums_are_cut_up_and_put_together(shape):
    x = np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)
    assert_equal(ol.sum(x, 1), x.sum(1))
    assert_equal(ol.sum(x), x.sum())
    assert_equal(ol.concat([x.ravel(), x.ravel()[::-1]]), np.r_[x.ravel(), x.ravel()[::-1]])


def test_an_operand_need_not_be_aligned():
    x = np.frombuffer(bytearray(4 * 300 + 1), np.float32, offset=1).reshape(3, 100)
    x[...] = np.arange(100)
    assert_equal(ol.abs(x), x)
    assert_equal(ol.matmul(x, x.T), x @ x.T)


@pytest.mark.parametrize("size", [6, 600_000])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.reshape([2, -1]).T, lambda x: x + 1])
def test_a_gradient_never_shares_the_memory_of_the_given_one(size, view):
    x = ol.Parameter(np.zeros(size))
    g = ol.ones(view(x).shape, "float64") * 2
    view(x).backward(g)
    g.set_value(g * 0)
    assert (x.grad.numpy() == 2).all()
