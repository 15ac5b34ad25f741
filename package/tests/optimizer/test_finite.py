"""A step never turns a finite weight or state into NaN or inf."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, Adagrad, Adam, AdamW, Lamb, Momentum, Muon, Optimizer, Slot
from oarlock.optimizer.functional import adam_, adamw_
from tests.optimizer.common import (
    assert_identical,
    each_dtype,
    each_element_wise,
    gradients_for,
    normal,
    train,
)


def spoiling(name="w"):
    return pytest.warns(RuntimeWarning, match=f"update of parameter {name} was not finite")


@each_element_wise
@each_dtype
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_only_the_element_with_a_bad_gradient_keeps_its_weight_and_state(cls, dtype, bad):
    def run(value):
        weights = normal([(70,), (3,)], 0, dtype)
        optimizer = cls(0.01, parameters=dict(zip("wb", weights, strict=True)))
        train(optimizer, weights, [0])
        before = {"weight": weights[0].copy()} | optimizer.state_dict()["state"]["w"]
        gradients = gradients_for(weights, 1)
        # With the last gradient's sign, since Rprop forgets one that has turned.
        gradients[0][[1, -1]] = value * np.sign(gradients_for(weights, 0)[0][[1, -1]].astype(float))
        if np.isfinite(value):
            optimizer.apply_gradients(zip(weights, gradients, strict=True))
        else:
            with spoiling():
                optimizer.apply_gradients(zip(weights, gradients, strict=True))
        return before, {"weight": weights[0]} | optimizer.state_dict()["state"]["w"]

    (before, found), (_, expected) = run(bad), run(1.0)
    for name in expected.keys() - {"step"}:
        expected[name][[1, -1]] = before[name][[1, -1]]
    assert_identical(found, expected)


@pytest.mark.parametrize("cls", [Lamb, Muon, ol.optimizer.Adafactor])
@each_dtype
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_whole_tensor_rule_leaves_out_the_tensor_and_steps_the_others(cls, dtype, bad):
    def start():
        weights = normal([(130, 131), (4, 3), (5,)], 0, dtype)
        optimizer = cls(0.01, parameters=dict(zip("wvb", weights, strict=True)))
        return optimizer, train(optimizer, weights, [0])

    (optimizer, weights), (twin, expected) = start(), start()
    gradients = gradients_for(weights, 1)
    twin.apply_gradients(zip(expected[1:], gradients[1:], strict=True))
    gradients[0][-1, -1] = bad
    with spoiling():
        optimizer.apply_gradients(zip(weights, gradients, strict=True))
    assert_identical(optimizer.state_dict(), twin.state_dict())
    assert_identical(train(optimizer, weights, [2]), train(twin, expected, [2]))


@pytest.mark.parametrize("cls", [Adam, Adagrad, Lamb])
def test_a_weight_goes_on_learning_after_a_gradient_whose_square_overflows(cls):
    weight = np.ones(1, np.float32)
    optimizer = cls(0.1, parameters={"w": weight})
    with spoiling():
        optimizer.apply_gradients([(weight, [1e21])])
    seen = [weight.item()]
    for _ in range(3):
        optimizer.apply_gradients([(weight, [1.0])])
        seen.append(weight.item())
    assert seen[0] == 1
    assert (np.diff(seen) < -0.05).all()


def test_lamb_holds_the_tensor_when_only_a_moment_would_overflow():
    weight = np.ones(2, np.float32)
    with spoiling():
        Lamb(0.1, parameters={"w": weight}).apply_gradients([(weight, [1e21, 1.0])])
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("master", [True, False])
def test_a_float16_weight_does_not_round_to_infinity(master):
    weight = np.array([65000, 1], np.float16)
    with spoiling():
        SGD(1.0, {"w": weight}, multi_precision=master).apply_gradients([(weight, [-9000, 1])])
    assert weight.tolist() == [64992, 0]


def test_a_bfloat16_moment_does_not_round_to_infinity():
    weight = np.zeros(64, np.float32)
    optimizer = Momentum(0.0, parameters={"w": weight}, use_lowprecision_moment=True)
    with spoiling():
        optimizer.apply_gradients([(weight, np.full(64, np.finfo(np.float32).max))])
    assert np.isfinite(optimizer.state_dict()["state"]["w"]["velocity"].astype(float)).all()


def test_zero_over_zero_is_left_out():
    weight = np.ones(2)
    with spoiling():
        Adam(0.5, epsilon=0.0, parameters={"w": weight}).apply_gradients([(weight, [0.0, 1.0])])
    np.testing.assert_allclose(weight, [1, 0.5])


@pytest.mark.parametrize("lazy", [False, True])
def test_so_is_an_element_of_a_sparse_row_or_of_a_strided_weight(lazy):
    weight = np.ones((3, 4))[:, ::2]
    gradient = ol.SparseRows([2], [[np.nan, 1.0]])
    with spoiling():
        SGD(1.0, {"w": weight}, lazy_mode=lazy).apply_gradients([(weight, gradient)])
    assert weight.tolist() == [[1, 1], [1, 1], [1, 0]]


def test_a_weight_that_is_a_mask_of_minus_infinity_does_not_become_nan():
    weight = np.array([-np.inf, 1.0])
    optimizer = AdamW(0.5, parameters={"w": weight}, weight_decay=1.0)
    with spoiling():
        optimizer.apply_gradients([(weight, [0.0, 0.0])])
    assert weight.tolist() == [-np.inf, 0.5]


@pytest.mark.parametrize("start", [np.inf, float(np.finfo(np.float32).max)])
def test_a_slot_that_starts_at_infinity_or_near_it_may_stay_there(start):
    class Least(Optimizer):
        slots = (Slot("least", initial=start),)

        @staticmethod
        def rule(param, grad, state, coefficients):
            return param - grad, (grad if 0 < grad < state[0] else state[0],)

    weight = np.zeros(2, ol.bfloat16)
    optimizer = Least(1.0, {"w": weight})
    optimizer.apply_gradients([(weight, [-1.0, 2.0])])
    assert weight.tolist() == [1, -2]
    assert optimizer.state_dict()["state"]["w"]["least"].tolist() == [start, 2]


def test_the_warning_names_a_few_parameters_and_points_at_the_caller():
    weights = {name: np.ones(1) for name in "abcdefg"}
    with pytest.warns(RuntimeWarning, match="parameter a, b, c, d, e and 2 more") as caught:
        SGD(1.0, weights).apply_gradients((weight, [np.nan]) for weight in weights.values())
    assert caught[0].filename == __file__


@pytest.mark.parametrize("function", [adam_, adamw_])
def test_the_functions_leave_it_out_too(function):
    param, moment1, moment2 = np.zeros((3, 2))
    with pytest.warns(RuntimeWarning, match="not finite") as caught:
        function(param, [np.nan, 1.0], moment1=moment1, moment2=moment2, step=1)
    assert caught[0].filename == __file__
    assert [array.astype(bool).tolist() for array in (param, moment1, moment2)] == [[0, 1]] * 3
