import copy
import pickle

import numpy as np
import pytest

import oarlock as ol


def test_a_parameter_shares_memory_and_to_tensor_copies():
    base = np.zeros((2, 4))
    shared, copied = ol.Parameter(base[:, ::2]), ol.to_tensor(base)
    shared.set_value(np.ones((2, 2)))
    assert (base.tolist(), copied.sum().item()) == ([[1, 0, 1, 0]] * 2, 0)
    assert np.shares_memory(np.asarray(shared), base)
    assert not np.shares_memory(shared.numpy(), base)


def test_to_tensor_stacks_a_list_of_tensors():
    stacked = ol.to_tensor([ol.ones([2], "float64"), ol.zeros([2], "float64")])
    assert (stacked.dtype, stacked.tolist()) == (ol.float64, [[1, 1], [0, 0]])


def test_an_array_in_the_other_byte_order_is_converted():
    assert (ol.to_tensor(np.array([1.5], ">f4")) * 2).tolist() == [3]


def test_a_tensor_acts_as_a_python_number_or_sequence():
    x = ol.to_tensor([1.5, 2.0])
    assert (float(x[0]), f"{x[1]:.1f}", "abc"[ol.to_tensor(1)], len(x)) == (1.5, "2.0", "b", 2)
    assert [item.item() for item in x] == [1.5, 2]
    assert {x: 1}[x] == 1
    with pytest.raises(ValueError, match="not one number"):
        bool(x == x)


def test_an_array_on_the_left_gives_a_tensor():
    w = ol.Parameter([1.0, 2.0])
    (np.array([3.0, 4.0]) * w).backward()
    assert w.grad.tolist() == [3, 4]


def test_numpy_takes_a_tensor_as_an_array():
    array, x = np.ones(2), ol.to_tensor([1.0, 3.0])
    alias = array
    alias -= x
    assert (array.tolist(), np.mean(x), np.concatenate([x, x]).max()) == ([0, -2], 2, 3)
    assert np.isfinite(x).all()


def test_assignment_is_refused_where_it_would_lose_a_gradient():
    w, x = ol.Parameter([1.0, 2.0]), ol.zeros([2])
    for target, value in (w, 0), (x, w[0]):
        with pytest.raises(RuntimeError, match="no_grad"):
            target[0] = value
    with ol.no_grad():
        w[w > 1] = 7
    assert (w.tolist(), x.tolist()) == ([1, 7], [0, 0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_new_leaf_with_the_same_settings(duplicate):
    w = ol.Parameter([1.0], "w", learning_rate=0.5, need_clip=False)
    twin = duplicate(w)
    twin.set_value([2.0])
    twin.backward()
    assert (type(twin), twin.name, twin.learning_rate, twin.need_clip) == (type(w), "w", 0.5, False)
    assert (w.item(), w.grad) == (1, None)


def test_an_assigned_gradient_is_not_copied_but_is_checked():
    w, gradient = ol.Parameter(np.zeros((2, 3))), np.ones((3, 2), np.float32).T
    w.grad = gradient
    for wrong in gradient.T, ol.SparseRows([0], [[1.0]]):
        with pytest.raises(ValueError, match="does not fit"):
            w.grad = wrong
    assert np.shares_memory(np.asarray(w.grad), gradient)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ol.Parameter(np.arange(2)), "convert it with astype"),
        (lambda: ol.Parameter(np.broadcast_to(1.0, 2)), "read-only"),
        (lambda: ol.Parameter(np.ma.array([1.0])), "mask"),
        (lambda: ol.to_tensor([1], stop_gradient=False), "cast them to a float"),
        (lambda: ol.to_tensor([1j]), "real numbers"),
        (lambda: ol.ones([2]).set_value([1.0]), r"must have shape \[2\]"),
        (lambda: ol.SparseRows([-1], [[1.0]]), "negative"),
        (lambda: ol.SparseRows([0, 1], [[1.0]]), "one row for each"),
        (lambda: ol.SparseRows([2], [[1.0]]).to_dense(2), "from 0 to 1"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
