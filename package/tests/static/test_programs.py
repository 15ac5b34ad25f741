import numpy as np
import pytest

import oarlock as ol
from oarlock import static
from oarlock.nn import functional as F
from tests.ops.cases import CASES

run = static.Executor().run


@pytest.fixture
def program():
    with static.program_guard(program := static.Program()):
        yield program


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_a_program_with_unknown_lengths_gives_the_eager_bits(name, dtype):
    case, arrays = CASES[name], CASES[name].inputs(dtype)
    tensors = [ol.to_tensor(array, stop_gradient=False) for array in arrays]
    eager = case.function(*tensors)
    (eager * eager).backward()
    dense = [
        t.grad.to_dense(len(t)) if isinstance(t.grad, ol.SparseRows) else t.grad for t in tensors
    ]

    with static.program_guard(program := static.Program()):
        shapes = [
            [None, *a.shape[1:]] if a.ndim and "embedding" not in name else a.shape for a in arrays
        ]
        inputs = [static.data(str(i), shape, dtype) for i, shape in enumerate(shapes)]
        for tensor in inputs:
            tensor.stop_gradient = False
        output = case.function(*inputs)
        fetches = [output, *(g for _, g in static.append_backward(output * output, inputs))]
    results = run(program, {str(i): array for i, array in enumerate(arrays)}, fetches)
    for fetch, result, expected in zip(fetches, results, [eager, *dense], strict=True):
        np.testing.assert_array_equal(result, np.asarray(expected), strict=True)
        assert fetch.dtype == result.dtype
        assert all(a in (-1, b) for a, b in zip(fetch.shape, result.shape, strict=True))


def test_lengths_are_known_wherever_they_can_be(program):
    x = static.data("x", [None, 4, 6])
    results = [
        x.reshape([0, -1]),
        x.reshape([-1, 8]),
        x[:, 1:],
        x[:9],
        x[-1],
        x + ol.ones([5, 1, 1]),
    ]
    shapes = [[-1, 24], [-1, 8], [-1, 3, 6], [-1, 4, 6], [4, 6], [5, 4, 6]]
    assert [result.shape for result in results] == shapes


def test_lengths_that_turn_out_to_differ_are_refused(program):
    loss = F.mse_loss(static.data("x", [None]), static.data("y", [None]))
    assert run(program, {"x": [1, 2], "y": [1, 4]}, [loss]) == [2]
    with pytest.raises(ValueError, match="wrong pairs"):
        run(program, {"x": [1, 2], "y": [1]}, [loss])


def test_a_gradient_is_summed_over_a_length_that_turns_out_to_be_1(program):
    x = static.data("x", [None])
    x.stop_gradient = False
    [(_, gradient)] = static.append_backward(x * static.data("y", [None]), [x])
    assert run(program, {"x": [1], "y": [2, 3]}, [gradient])[0].tolist() == [5]


def test_only_the_wanted_gradients_are_appended(program):
    hidden = static.nn.fc(static.data("x", [None, 3]), 2, activation="relu")
    loss = static.nn.fc(hidden, 1, name="head").mean()
    pairs = static.append_backward(loss, ["head.weight", "head.bias"], {"head.bias"})
    assert [parameter.name for parameter, _ in pairs] == ["head.weight"]
    assert "relu_grad" not in [op.name() for op in program.global_block().ops]


def test_a_detached_value_can_be_a_leaf(program):
    w = ol.Parameter([3.0])
    leaf = w.detach()
    leaf.stop_gradient = False
    pairs = static.append_backward(leaf * leaf * w, [w, leaf])
    assert run(program, fetch_list=[gradient for _, gradient in pairs]) == [9, 18]


def test_fc_flattens_and_adds_its_inputs(program):
    x, ones = static.data("x", [None, 2, 3]), ol.nn.initializer.Assign(np.ones(3))
    y = static.nn.fc([x, x], 1, -1, ones, ol.nn.initializer.Assign([0.5]))
    assert run(program, {"x": np.ones((1, 2, 3))}, y)[0].tolist() == [[[6.5], [6.5]]]


def test_random_operations_draw_anew_in_each_run(program):
    noise = ol.rand([4])
    assert not np.array_equal(run(program, None, [noise]), run(program, None, [noise]))


def test_a_fetch_is_a_copy(program):
    w = ol.Parameter([1.0])
    for array in run(program, fetch_list=[w, w.reshape([1])]):
        array[0] = 5
    assert w.item() == 1


def test_a_clone_grows_apart(program):
    x = static.data("x", [1])
    clone = program.clone()
    with static.program_guard(clone):
        y = x * 2
    assert run(clone, {"x": [2]}, [y]) == [4]
    with pytest.raises(ValueError, match="not in this program"):
        run(program, {"x": [2]}, [y])
    with pytest.raises(ValueError, match="another Program"):
        y + 1


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "feed has no 'x'"),
        ({"x": [[1]], "z": 1}, r"feed has \['z'\]"),
        ({"x": [1]}, r"must have shape \[-1, 1\], not \[1\]"),
        ({"x": [[0.5]]}, "must hold integers"),
        ({"x": [[2**40]]}, "do not fit int32"),
    ],
)
def test_a_bad_feed_names_its_cause(program, feed, message):
    x = static.data("x", [None, 1], "int32")
    with pytest.raises((TypeError, ValueError), match=message):
        run(program, feed, [x])


def test_a_symbolic_tensor_explains_itself(program):
    y = static.data("x", [1]) * ol.Parameter([1.0])
    with pytest.raises(RuntimeError, match="fetch_list"):
        y.numpy()
    with pytest.raises(RuntimeError, match="minimize"):
        y.backward()
    with pytest.raises(ValueError, match="already"):
        static.data("x", [1])
