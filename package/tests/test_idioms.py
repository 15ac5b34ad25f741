"""Habits of Paddle programs, and input at the edge of a type."""

import numpy as np
import pytest

import oarlock as ol
from tests.processes import python

F = ol.nn.functional


def test_a_program_may_label_its_layers_and_operations():
    start = ol.nn.initializer.Assign(np.eye(2), name="start")
    model = ol.nn.Sequential(ol.nn.Linear(2, 2, start, name="fc"), ol.nn.ReLU(name="act"))
    x = ol.reshape(ol.arange(4, name="x"), [2, 2], name="rows")
    losses = F.mse_loss(model(x), ol.zeros([2, 2], name="y"), "none", name="losses")
    assert ol.mean(losses, name="loss").item() == 3.5


def test_set_dict_is_a_second_name():
    first, second = ol.nn.Linear(2, 2), ol.nn.Linear(2, 2)
    second.set_dict(first.state_dict())
    assert second.weight.tolist() == first.weight.tolist()


@pytest.mark.parametrize("decorator", [ol.no_grad, ol.no_grad()])
def test_no_grad_decorates_functions_and_generators(decorator):
    w, seen = ol.Parameter([1.0]), []

    @decorator
    def items():
        try:
            factor = yield w * 2
            yield w * factor
        finally:
            seen.append((w * 2).stop_gradient)

    assert decorator(lambda: w * 2)().stop_gradient
    generator = items()
    assert next(generator).stop_gradient
    assert not (w * 2).stop_gradient
    assert generator.send(3).item() == 3
    generator.close()
    assert seen == [True]
    assert len(list(decorator(lambda: (yield w))())) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: ol.to_tensor([1, 300], "uint8"),
        lambda: ol.to_tensor([1.0, float("nan")], "int64"),
        lambda: ol.to_tensor(2**31, "int32"),
        lambda: ol.arange(300, dtype="uint8"),
        lambda: ol.arange(2) + 2**70,
    ],
)
def test_a_number_is_not_wrapped_into_an_integer_type(make):
    with pytest.raises(ValueError, match="does not fit"):
        make()


def test_a_program_does_not_reshape_an_empty_tensor_into_a_full_one():
    with ol.static.program_guard(ol.static.Program()):
        x = ol.static.data("x", [0, 3])
        assert x.reshape([0, 5]).shape == [0, 5]
        with pytest.raises(ValueError, match="cannot take shape"):
            x.reshape([5, 5])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_stacked_16_bit_products_and_their_gradients_accumulate_in_float32(dtype):
    rows, columns = (ol.Parameter(ol.ones(s, dtype)) for s in ([2, 1, 4096], [2, 4096, 1]))
    assert (rows @ columns).tolist() == [[[4096]]] * 2
    one = ol.Parameter(ol.ones([1, 1, 1], dtype))
    (columns @ one).backward()
    assert one.grad.item() == 8192


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_tensor_equals_the_number_that_it_was_made_from(dtype):
    x = ol.to_tensor(0.1, dtype)
    assert [bool(result) for result in (x == 0.1, x < 0.1, x > 0.1)] == [True, False, False]


def test_a_list_keeps_its_digits_until_it_meets_its_type():
    assert ol.sum([0.1, 0.2], dtype="float64").item() == 0.1 + 0.2
    assert F.softmax([0.0, 0.1], dtype="float64").tolist()[0] == pytest.approx(
        1 / (1 + np.exp(0.1)), rel=1e-15
    )
    wide = np.array([0.1])
    assert F.mse_loss([0.1], wide).item() == F.mse_loss(wide, [0.1]).item() == 0
    assert ol.concat([ol.ones([1]), [0.1], wide]).tolist() == [1, 0.1, 0.1]


@pytest.mark.parametrize("label", [[2049.0], [2049], np.array([2049]), ol.to_tensor([2049])])
def test_a_label_is_not_rounded_to_the_16_bits_of_its_input(label):
    assert F.mse_loss(ol.to_tensor([2048], "float16"), label).item() == 1


def test_a_soft_label_is_not_rounded_to_the_16_bits_of_its_input():
    scores = ol.to_tensor([[0, -6e4]], "float16")
    loss = F.cross_entropy(scores, [[1.0, 2e-8]], soft_label=True)
    assert loss.item() == np.float16(2e-8 * 6e4)


def test_a_number_that_does_not_fit_is_not_written():
    x = ol.zeros([2], "int8")
    with pytest.raises(ValueError, match="300 does not fit int8"):
        x[0] = 300
    with pytest.raises(ValueError, match="-129 does not fit int8"):
        x.set_value([1, -129])
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize("form", [float, lambda x: [x], np.float32, lambda x: ol.to_tensor([x])])
def test_integers_keep_their_digits_when_compared_with_floats(form):
    assert (ol.to_tensor([2**24, 2**24 + 1]) > form(2.0**24)).tolist() == [False, True]


def test_numpy_gives_one_kind_of_result_for_two_tensors():
    x, w = ol.ones([2]), ol.Parameter([1.0, 2.0])
    assert {type(np.add(a, b)) for a in (x, w) for b in (x, w)} == {np.ndarray}


def test_clear_grad_refuses_a_word_for_a_flag():
    w = ol.Parameter([1.0])
    for owner in w, ol.optimizer.SGD(parameters=[w]):
        with pytest.raises(TypeError, match="set_to_zero must be True or False"):
            owner.clear_grad("False")


def test_a_subpackage_loads_at_its_first_use():
    program = (
        "import sys, oarlock as ol; loaded = lambda: 'oarlock.optimizer' in sys.modules; "
        "print(loaded(), 'optimizer' in dir(ol), ol.optimizer.SGD.__name__, loaded(), "
        "hasattr(ol, 'optimiser'))"
    )
    assert python("-c", program).split() == ["False", "True", "SGD", "True", "False"]
