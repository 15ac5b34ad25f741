"""``with optimizer.averaged():``."""

import copy
import pickle

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import LBFGS, SGD, AdamW, Optimizer, ScheduleFreeAdamW, Slot
from tests.optimizer.common import assert_identical, each_dtype, each_optimizer, normal, train

SHAPES = [(5, 7), (33,), (), (0, 3)]
KINDS = {
    "ema": lambda weights, **options: AdamW(0.01, parameters=weights, ema_decay=0.5, **options),
    "own": lambda weights, **options: ScheduleFreeAdamW(0.1, parameters=weights, **options),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def copies(weights):
    return [weight.copy() for weight in weights]


def started(make, dtype=np.float32, **options):
    weights = normal(SHAPES, 0, dtype)
    optimizer = make(weights, **options)
    return optimizer, train(optimizer, weights)


@each_optimizer
def test_the_parameters_hold_the_moving_average(cls):
    weights = normal(SHAPES[:2], 0, np.float64)
    optimizer, expected = cls(0.1, parameters=weights, ema_decay=0.75), copies(weights)
    for step in range(3):
        pairs = zip(expected, train(optimizer, weights, [step]), strict=True)
        expected = [0.75 * average + 0.25 * weight for average, weight in pairs]
    with optimizer.averaged():
        for weight, average in zip(weights, expected, strict=True):
            np.testing.assert_allclose(weight, average, rtol=0, atol=1e-15)


@each_kind
@each_dtype
def test_a_run_goes_on_as_if_it_had_not_been_averaged(make, dtype):
    (optimizer, weights), (twin, expected) = started(make, dtype), started(make, dtype)
    with pytest.raises(KeyError), optimizer.averaged():  # noqa: PT012
        assert (weights[0] != expected[0]).any()
        raise KeyError
    assert_identical(weights, expected)
    assert_identical(train(optimizer, weights, [3]), train(twin, expected, [3]))
    assert_identical(optimizer.state_dict(), twin.state_dict())


@each_kind
def test_a_16_bit_average_is_the_float32_one_rounded(make):
    narrow = normal([(500,)], 0, ol.bfloat16)
    wide = [narrow[0].astype(np.float32)]
    optimizers = make(narrow), make(wide)
    for gradient in normal([(500,)] * 3, 1, ol.bfloat16):
        for optimizer, (weight,) in zip(optimizers, (narrow, wide), strict=True):
            optimizer.apply_gradients([(weight, gradient.astype(weight.dtype))])
    with optimizers[0].averaged(), optimizers[1].averaged():
        assert_identical(narrow[0], wide[0].astype(ol.bfloat16))


@each_kind
def test_a_loaded_or_strided_parameter_has_the_same_average(make):
    optimizer, weights = started(make)
    strided = [np.stack([weight, weight], -1)[..., 0] for weight in weights]
    resumed = make(strided)
    resumed.set_state_dict(optimizer.state_dict())
    with optimizer.averaged(), resumed.averaged():
        assert_identical(strided, weights)
    assert_identical(strided, weights)


REFUSED = {
    "step": lambda optimizer, weights, saved: train(optimizer, weights, [3]),
    "empty step": lambda optimizer, weights, saved: optimizer.apply_gradients([]),
    "state_dict": lambda optimizer, weights, saved: optimizer.state_dict(),
    "set_state_dict": lambda optimizer, weights, saved: optimizer.set_state_dict(saved),
    "replace": lambda optimizer, weights, saved: optimizer.replace_parameter("1", np.ones(33)),
    "copy": lambda optimizer, weights, saved: copy.deepcopy(optimizer),
    "pickle": lambda optimizer, weights, saved: pickle.dumps(optimizer),
}


@each_kind
@pytest.mark.parametrize("action", REFUSED.values(), ids=REFUSED)
def test_what_would_take_the_average_for_the_weights_is_refused(make, action):
    optimizer, weights = started(make)
    before, saved = copies(weights), optimizer.state_dict()
    with optimizer.averaged(), pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
        action(optimizer, weights, saved)
    assert_identical([weights, optimizer.state_dict()], [before, saved])


@each_kind
def test_blocks_nest_and_the_last_to_end_restores(make):
    optimizer, weights = started(make)
    before, first, second = copies(weights), optimizer.averaged(), optimizer.averaged()
    first.__enter__()
    averages = copies(weights)
    with second:
        assert_identical(weights, averages)
        first.__exit__(None, None, None)
        assert_identical(weights, averages)
    assert_identical(weights, before)


@each_kind
def test_an_edit_inside_is_discarded_with_a_warning(make):
    optimizer, weights = started(make)
    before = copies(weights)
    with pytest.warns(RuntimeWarning, match="parameter 1 was changed") as caught:  # noqa: SIM117
        with optimizer.averaged():
            weights[1][5] += 1
    assert caught[0].filename == __file__
    assert_identical(weights, before)


def test_a_parameter_with_no_average_or_no_step_is_left_alone():
    kept, plain, idle, late = (np.zeros(1) for _ in range(4))
    optimizer = SGD(1.0, [{"params": [kept, idle], "ema_decay": 0.5}, {"params": [plain]}])
    optimizer.apply_gradients([(kept, [1.0]), (plain, [1.0])])
    with optimizer.averaged():
        optimizer.add_param_group({"params": [late]})
        assert [kept, plain, idle, late] == [-0.5, -1, 0, 0]
    assert [kept, plain, idle, late] == [-1, -1, 0, 0]


def test_backward_refuses_a_graph_from_the_other_side_of_a_swap():
    weight = ol.Parameter([1.0, 2.0])
    optimizer = ScheduleFreeAdamW(0.1, parameters=[weight])
    (weight * weight).sum().backward()
    optimizer.step()
    outside = (weight * weight).sum()
    with optimizer.averaged():
        inside = (weight * weight).sum()
        with pytest.raises(RuntimeError, match="overwritten"):
            outside.backward()
    with pytest.raises(RuntimeError, match="overwritten"):
        inside.backward()


def test_an_optimizer_with_no_average_says_so_and_goes_on():
    weight = np.zeros(1)
    optimizer = SGD(1.0, [weight])
    with pytest.raises(RuntimeError, match="ema_decay"), optimizer.averaged():
        pass
    optimizer.apply_gradients([(weight, [1.0])])
    assert weight == -1
    with pytest.raises(TypeError, match="LBFGS keeps no average"):  # noqa: SIM117
        with LBFGS(parameters=[ol.Parameter([1.0])]).averaged():
            pass


def test_an_error_in_a_users_average_leaves_every_parameter_as_it_was():
    class Halved(Optimizer):
        slots = (Slot("last"),)

        @staticmethod
        def rule(param, grad, state, coefficients):
            return param - grad, (param,)

        @staticmethod
        def average_of(weights, state, settings):
            return ((weights + state["last"]) / 2)[:2]

    short, long = np.zeros(2), np.zeros(3)
    optimizer = Halved(1.0, {"short": short, "long": long})
    optimizer.apply_gradients([(short, np.ones(2))])
    with optimizer.averaged():
        assert short.tolist() == [-0.5, -0.5]
    optimizer.apply_gradients([(long, np.ones(3))])
    with pytest.raises(ValueError, match="shape of parameter long"), optimizer.averaged():
        pass
    assert (short.tolist(), long.tolist()) == ([-1] * 2, [-1] * 3)


@each_kind
def test_a_change_in_any_piece_of_a_large_parameter_is_noticed_and_undone(make):
    weights = normal([(300, 333)], 0, np.float32)
    optimizer = make(weights)
    expected = copies(train(optimizer, weights))
    with pytest.warns(RuntimeWarning, match="was changed inside"), optimizer.averaged():
        weights[0][-1, -1] *= 2
    assert_identical(weights, expected)
