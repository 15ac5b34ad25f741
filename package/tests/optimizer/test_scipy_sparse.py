"""SciPy's sparse matrices and arrays as gradients."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import oarlock as ol
from oarlock.optimizer import SGD, Adam, Momentum
from tests.optimizer.common import assert_identical

FORMATS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]


def dense(height=40, seed=0):
    random = np.random.default_rng(seed)
    mask = (random.random((height, 1)) < 0.3) & (random.random((height, 6)) < 0.6)
    return random.normal(size=(height, 6)) * mask


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_acts_as_its_dense_form(name, kind):
    w, expected = np.ones((40, 6)), np.ones((40, 6))
    ours, reference = Adam(0.1, parameters={"w": w}), Adam(0.1, parameters=[expected])
    for gradient in dense(seed=1), np.zeros((40, 6)), dense(seed=2):
        ours.apply_gradients({"w": getattr(sparse, f"{name}_{kind}")(gradient)})
        reference.apply_gradients([gradient])
    assert_identical(w, expected)


@pytest.mark.parametrize("height", [1, 2, 15, 16, 17, 256, 257, 5000])
def test_the_rows_of_csr_are_found_at_any_height(height):
    w, gradient = np.zeros((height, 6)), dense(height)
    gradient[[0, -1]] = 1
    SGD(1.0, w).apply_gradients(sparse.csr_array(gradient))
    assert np.array_equal(w, -gradient)


@pytest.mark.parametrize(
    "gradient",
    [
        sparse.coo_array(([1.0, 2.0, 4.0, 8.0], ([3, 0, 3, 3], [1, 0, 1, 0])), shape=(4, 2)),
        sparse.csr_array(([1.0, 2.0, 4.0], [1, 0, 1], [0, 0, 3, 3, 3]), shape=(4, 2)),
        sparse.bsr_array(np.arange(16.0).reshape(8, 2) // 12, blocksize=(2, 2)),
        sparse.csr_array(np.array([[0, 2**24 + 1], [0, 0]])),
        sparse.csr_array(np.eye(2, dtype=bool)),
        sparse.csr_array(np.eye(2, dtype=np.float32)),
        sparse.coo_array(([1.0, 2.0, 4.0], ([3, 0, 3],)), shape=(5,)),
        sparse.csr_array(np.array([0.0, 2.0, 0.0])),
        sparse.dok_array(np.array([0.0, 2.0, 0.0])),
        sparse.coo_array(np.arange(12.0).reshape(3, 2, 2) // 7),
    ],
    ids=lambda each: f"{each.format}-{each.dtype}-{each.shape}",
)
def test_duplicates_blocks_types_and_ranks(gradient):
    w, count = np.zeros(gradient.shape), gradient.nnz
    SGD(1.0, w).apply_gradients(gradient)
    assert np.array_equal(-w, gradient.toarray())
    assert gradient.nnz == count  # its duplicates are still there


@pytest.mark.parametrize("make", [sparse.coo_array, sparse.csr_array, sparse.csc_array])
def test_lazy_mode_updates_the_rows_that_have_a_stored_entry(make):
    w = np.zeros((3, 2))
    optimizer = Momentum(1.0, 0.5, w, lazy_mode=True)
    optimizer.apply_gradients(np.ones((3, 2)))
    optimizer.apply_gradients(make(([1.0, 0.0], ([0, 2], [1, 0])), shape=(3, 2)))
    assert w.tolist() == [[-1.5, -2.5], [-1, -1], [-1.5, -1.5]]


@pytest.mark.parametrize("name", ["bsr", "coo", "csc", "csr", "dok"])
def test_a_step_makes_nothing_as_long_as_the_table(name):
    height = 10**6
    w = np.zeros((height, 2), np.float32)
    entries = sparse.coo_array(([1.0, 2.0], ([5, height - 1], [0, 1])), shape=w.shape)
    optimizer, gradient = SGD(1.0, w), entries.asformat(name)
    optimizer.apply_gradients(gradient)
    tracemalloc.start()
    optimizer.apply_gradients(gradient)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < height // 10
    assert (w[5, 0], w[-1, 1]) == (-2, -4)


def test_a_tensor_holds_one_as_sparse_rows():
    w = ol.Parameter(np.zeros((3, 1)))
    w.grad = sparse.csr_array([[0.0], [2.0], [0.0]])
    SGD(1.0, [w]).step()
    assert (w.grad.rows.tolist(), w.tolist()) == ([1], [[0], [-2], [0]])


@pytest.mark.parametrize("shape", [(3, 2), (5, 2), (4, 3), (1, 8), (8,)])
def test_its_whole_shape_must_be_the_parameters(shape):
    with pytest.raises(ValueError, match=r"parameter w has shape .* not fit \[4, 2\]"):
        SGD(1.0, {"w": np.zeros((4, 2))}).apply_gradients({"w": sparse.coo_array(shape)})


@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: {"w": w}])
@pytest.mark.parametrize("make", [sparse.csr_array, sparse.dok_array])
def test_a_sparse_parameter_is_refused(make, wrap):
    with pytest.raises(TypeError, match="must be dense"):
        SGD(1.0, wrap(make(np.eye(2))))
