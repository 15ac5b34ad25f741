"""The moving average of the weights, which the step's own pass keeps."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, Adam, Optimizer, Slot
from tests.optimizer.common import (
    assert_identical,
    each_dtype,
    each_optimizer,
    masters_of,
    normal,
    train,
)


def assert_averages(cls, dtype, **options):
    (weight,), (plain,) = normal([(9, 8)], 0, dtype), normal([(9, 8)], 0, dtype)
    optimizer = cls(0.01, parameters=[weight], ema_decay=0.75, **options)
    expected = weight.astype(float)
    for step in range(5):
        train(optimizer, [weight], [step])
        expected = 0.75 * expected + 0.25 * masters_of(optimizer).astype(float)
    average = optimizer.state_of(weight)["ema"]
    assert average.dtype == (ol.float64 if dtype == ol.float64 else ol.float32)
    np.testing.assert_allclose(average, expected, atol=16 * np.finfo(average.dtype).eps)
    train(cls(0.01, parameters=[plain], **options), [plain], range(5))
    assert_identical(weight, plain)


@each_optimizer
def test_it_starts_from_the_weights_follows_them_and_changes_none(cls):
    assert_averages(cls, ol.float32)


@each_dtype
def test_it_is_wide_and_follows_the_masters_whatever_the_rest_is_stored_in(dtype):
    assert_averages(Adam, dtype, moment_bits=8)


def test_a_sparse_gradient_moves_the_average_of_every_row():
    weight = np.zeros((2, 1))
    optimizer = SGD(1.0, [weight], ema_decay=0.5)
    for row in 0, 1:
        optimizer.apply_gradients([(weight, ol.SparseRows([row], [[-1.0]]))])
    assert optimizer.state_of(weight)["ema"].tolist() == [[0.75], [0.5]]


def test_an_element_that_is_not_finite_keeps_its_average():
    weight = np.float32([1, 1, 3e38])
    optimizer = SGD(1.0, [weight], ema_decay=0.5)
    optimizer.state_of(weight)["ema"] = [0, 0, -3e38]
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.apply_gradients([(weight, [np.nan, -1.0, 0.0])])
    assert_identical(optimizer.state_of(weight)["ema"], np.float32([0, 1, -3e38]))


def test_it_resumes_and_can_be_begun_or_ended_at_a_resume():
    (weight,) = normal([6], 0)
    train(averaging := Adam(0.1, parameters=[weight], ema_decay=0.5), [weight])
    resumed, plain = Adam(0.1, parameters=[weight], ema_decay=0.5), Adam(0.1, parameters=[weight])
    resumed.set_state_dict(averaging.state_dict())
    assert_identical(resumed.state_dict(), averaging.state_dict())
    with pytest.warns(UserWarning, match="ema_decay was 0.5 and is None"):
        plain.set_state_dict(averaging.state_dict())
    with pytest.warns(UserWarning, match="ema_decay was None and is 0.5"):
        resumed.set_state_dict(plain.state_dict())
    weight[:] = 7  # the model is loaded after its optimizer
    assert (resumed.state_of(weight)["ema"] == 7).all()


def test_new_rows_start_from_their_weights():
    weight, grown = np.zeros((2, 1)), np.array([[5.0], [1.0]])
    optimizer = SGD(1.0, [weight], ema_decay=0.5)
    optimizer.apply_gradients([(weight, [[0.0], [-1.0]])])
    optimizer.replace_parameter(weight, grown, rows=[-1, 1])
    assert optimizer.state_of(grown)["ema"].tolist() == [[5], [0.5]]


def test_a_rule_may_have_a_slot_named_ema_but_not_both():
    class Own(Optimizer):
        slots = (Slot("ema"),)

        @staticmethod
        def rule(param, grad, state, coefficients):
            return param, (grad,)

    weight = np.zeros(1)
    optimizer = Own(0.1, [weight])
    optimizer.apply_gradients([(weight, [2.0])])
    assert dict(optimizer.state_of(weight)) == {"step": 1, "ema": [2]}
    with pytest.raises(TypeError, match="has a slot named ema"):
        Own(0.1, [weight], ema_decay=0.5)
