import tracemalloc

import numpy as np
import pytest

import oarlock as ol
from oarlock.testing import check_grad, check_output
from tests.ops.cases import CASES, FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradient_are_right(name, dtype):
    case, inputs = CASES[name], CASES[name].inputs(dtype)
    check_output(case.function, inputs, case.reference)
    check_grad(case.function, inputs)

    tensors = [ol.to_tensor(array, stop_gradient=False) for array in inputs]
    output = case.function(*tensors)
    output.backward()
    assert output.dtype == ("float64" if name == "cast" else dtype)
    assert all(getattr(t.grad, "values", t.grad).dtype == dtype for t in tensors)
    assert all(np.array_equal(t, array) for t, array in zip(tensors, inputs, strict=True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_do_not_stall(dtype):
    bias = ol.Parameter(ol.zeros([2], dtype))
    ones = ol.ones([4096, 2], dtype)
    assert ones.sum(0).tolist() == [4096, 4096]
    assert (ones.T @ ones).tolist() == [[4096, 4096]] * 2
    assert ol.full([70000], 2, dtype).mean().item() == 2
    (ones + bias).backward()
    assert bias.grad.tolist() == [4096, 4096]


def test_a_long_float32_sum_down_a_column_does_not_drift():
    assert ol.full([10**6, 2], 0.1).sum(0).tolist() == pytest.approx([1e5, 1e5], rel=1e-6)


def test_a_number_keeps_its_precision_beside_a_16_bit_tensor():
    x = ol.to_tensor([2.0**-10], "float16")
    assert (x * 65536.0).tolist() == [64.0]  # 65536 is not a float16
    assert (x * np.float64(2)).dtype == (np.float32(2) * x).dtype == ol.float16


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float32", "float64", "float64"),
        ("float16", "bfloat16", "float32"),
        ("int64", "bfloat16", "bfloat16"),
        ("int32", "int64", "int64"),
        ("bool", "float32", "float32"),
    ],
)
def test_types_meet_in_the_wider_float(first, second, result):
    x, y = ol.ones([1, 1], first), ol.ones([1, 1], second)
    assert (x * y).dtype == (y * x).dtype == ol.concat([x, y]).dtype == result


def test_a_gradient_has_the_type_of_its_tensor():
    w = ol.Parameter(ol.ones([2, 1], "bfloat16"))
    (np.array([[1.0, 2.0]]) @ w).backward()
    assert (w.grad.dtype, w.grad.tolist()) == (ol.bfloat16, [[1], [2]])


def test_a_long_concat_keeps_its_order():
    parts = [ol.Parameter([float(i)]) for i in range(5000)]
    joined = ol.concat(parts)
    joined.backward(joined)
    assert joined.tolist() == [part.grad.item() for part in parts] == list(range(5000))


def test_integer_arithmetic():
    x = ol.arange(3)
    assert ((x * 2).dtype, (x / 2).tolist(), (x + 0.5).dtype) == (ol.int64, [0, 0.5, 1], ol.float32)
    assert ((x > 0).sum().item(), (x == 1).mean().item()) == (2, pytest.approx(1 / 3))
    assert (ol.to_tensor([1], "int8") + 1000).item() == 1001
    assert ol.sum(ol.to_tensor([0.5, 0.5]), dtype="float64").dtype == ol.float64


def test_infinities_come_without_warnings():
    x = ol.Parameter([0.0])
    ol.log(x).backward()
    assert (x.grad.item(), (x / 0).numpy().size, ol.exp([1e4]).item()) == (np.inf, 1, np.inf)


def test_powers_have_finite_slopes_at_zero():
    x, y = ol.Parameter([0.0, 0.0]), ol.Parameter([0.0, 2.0])
    (x**y).backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([0, 0], [0, 0])


def test_saturated_activations_keep_their_slopes():
    x = ol.Parameter([20.0])
    (ol.tanh(x / 2) + ol.nn.functional.sigmoid(x)).backward()
    assert x.grad.item() == pytest.approx(3 * np.exp(-20), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + ol.ones([2]), ValueError, r"\[2, 3\] and \[2\] do not broadcast"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: x.sum(2), ValueError, "axis 2 is out of range"),
        (lambda x: x.sum([1, -1]), ValueError, "must not repeat"),
        (lambda x: x.reshape([4, -1]), ValueError, r"\[2, 3\] cannot take shape \[4, -1\]"),
        (lambda x: x.reshape([-1, -1]), ValueError, "only once"),
        (lambda x: x.reshape([0, 2]), ValueError, "cannot take shape"),
        (lambda x: x.transpose([0]), ValueError, "each of the 2 axes"),
        (lambda x: ol.concat([x, x.T]), ValueError, "same shape but for axis 0"),
        (lambda x: ol.concat([]), ValueError, "empty"),
        (lambda x: ol.concat(x), TypeError, "list of tensors"),
        (lambda x: x.cast("complex64"), TypeError, "dtype must be"),
        (lambda x: x[[0.5]], TypeError, "must hold integers"),
        (lambda x: x[[2]], IndexError, "out of bounds"),
        (lambda x: x @ x, ValueError, "inner lengths are 3 and 2"),
        (lambda x: ol.exp(["a"]), TypeError, "x must hold real numbers"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(ol.ones([2, 3]))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_empty_batch_has_no_loss(reduction):
    x = ol.Parameter(ol.zeros([0, 3]))
    loss = ol.nn.functional.cross_entropy(x, ol.zeros([0], "int64"), reduction=reduction)
    loss.backward()
    assert (loss.item(), x.grad.shape) == (0, [0, 3])


def test_a_few_rows_of_a_table_with_gaps_cost_only_themselves():
    table = ol.ones([20_000, 65])[:, :64]
    table[[1]]
    tracemalloc.start()
    rows = table[[1, 2, 3]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.tolist() == [[1] * 64] * 3
    assert peak < 100_000


def test_a_tensor_may_have_as_many_axes_as_numpy_allows():
    x = ol.Parameter(np.ones((2,) + (1,) * 62 + (3,)))
    (x * x).mean().backward()
    assert x.grad.numpy().ravel().tolist() == [1 / 3] * 6


def test_a_subnormal_probability_keeps_its_loss():
    probabilities = ol.nn.functional.softmax([[0.0, -90.0]])
    loss = ol.nn.functional.cross_entropy(probabilities, [1], use_softmax=False)
    assert loss.item() == pytest.approx(90)


def test_an_ignored_label_that_would_wrap_around_is_refused():
    with pytest.raises(ValueError, match="ignore_index must fit int64"):
        ol.nn.functional.cross_entropy([[0.0, 1.0]], [0], ignore_index=2**64)
