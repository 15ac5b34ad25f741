"""What is particular to Adafactor, ScheduleFreeAdamW and Prodigy."""

from collections import defaultdict

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import Adafactor, Prodigy, ScheduleFreeAdamW
from tests.optimizer import reference
from tests.optimizer.common import assert_identical, gradients_for, normal, train

RISING = {"d0": 0.01, "d_coef": 200.0}


def test_adafactor_factors_each_matrix_of_a_stack():
    (weight,) = normal([(3, 5, 300)], 0, np.float64)
    expected, state = weight.copy(), defaultdict(float)
    train(optimizer := Adafactor(0.1, parameters=[weight]), [weight])
    for step in range(3):
        (gradient,) = gradients_for([weight], step)
        expected = reference.adafactor(expected, gradient, state, step + 1, 0.1)
    np.testing.assert_allclose(weight, expected, rtol=0, atol=1e-14)
    np.testing.assert_allclose(optimizer.state_of(weight)["col_var"], state["columns"], rtol=1e-14)


def test_the_schedule_free_average_is_the_weighted_mean_of_every_z():
    options = {"warmup_steps": 3, "r": 1.0, "weight_decay": 0.1}
    (weight,) = normal([(7,)], 0, np.float64)
    expected, state = weight.copy(), defaultdict(float)
    train(optimizer := ScheduleFreeAdamW(0.1, parameters=[weight], **options), [weight], range(6))
    for step in range(6):
        (gradient,) = gradients_for([weight], step)
        expected = reference.schedule_free_adamw(
            expected, gradient, state, step + 1, 0.1, **options
        )
    with optimizer.averaged():
        np.testing.assert_allclose(weight, state["x"], rtol=0, atol=1e-14)


def test_schedule_free_survives_a_first_rate_of_zero():
    weight = np.ones(2)
    optimizer = ScheduleFreeAdamW(0.0, parameters=[weight])
    optimizer.apply_gradients([(weight, [1.0, -1.0])])
    assert weight.tolist() == [1, 1]
    optimizer.set_lr(0.5)
    optimizer.apply_gradients([(weight, [1.0, -1.0])])
    np.testing.assert_allclose(weight, [0.5, 1.5])


def test_schedule_free_leaves_out_only_the_element_with_a_bad_gradient():
    weight = np.ones(2)
    optimizer = ScheduleFreeAdamW(0.5, parameters=[weight])
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.apply_gradients([(weight, [np.nan, 1.0])])
    np.testing.assert_allclose([weight, optimizer.state_of(weight)["z"]], [[1, 0.5]] * 2)


@pytest.mark.parametrize(("cls", "slot"), [(ScheduleFreeAdamW, "z"), (Prodigy, "p0")])
def test_a_slot_that_holds_weights_is_not_stored_in_fewer_bits(cls, slot):
    (weight,) = normal([(40,)], 0)
    optimizer = cls(0.0, parameters=[weight], moment_bits=16)
    train(optimizer, [weight], [0])
    assert_identical(optimizer.state_of(weight)[slot], normal([(40,)], 0)[0])


def test_the_cases_of_prodigy_raise_its_estimate_and_each_option_shows():
    cases = {case.id: case for case in reference.CASES if case.optimizer == "Prodigy"}
    rising = cases.pop("Prodigy-rising")
    fixed = rising._replace(options=rising.options | {"d_coef": 1e-9})

    def paths(case):
        return [reference.flatten(reference.trajectory(case, s)) for s in reference.SCALES]

    for case in [fixed, *cases.values()]:
        assert max(map(reference.update_error, paths(case), paths(rising))) > 1e-3, case.id


@pytest.mark.parametrize("idle", ["rate", "gradient"])
def test_prodigy_is_not_moved_by_a_step_with_no_rate_or_no_gradient_yet(idle):
    def run(*, wait):
        weights = normal([(5, 3), (4,)], 0, np.float64)
        options = {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True}
        optimizer = Prodigy(float(idle != "rate"), parameters=weights, **options, **RISING)
        if wait:
            train(optimizer, weights, [9], lambda gradient: gradient * (idle == "rate"))
        optimizer.set_lr(1.0)
        return train(optimizer, weights), optimizer.state_dict()["common"]

    assert_identical(run(wait=True), run(wait=False))


def test_prodigy_leaves_a_group_with_no_rate_out_of_everything():
    weights, alone = normal([(5, 3), (4,)], 0, np.float64), normal([(5, 3)], 0, np.float64)
    frozen = weights[1].copy()
    options = {"weight_decay": 0.1, "safeguard_warmup": True, **RISING}
    groups = [{"params": weights[1:], "learning_rate": 0}, {"params": weights[:1]}]
    train(Prodigy(parameters=groups, **options), weights, range(5))
    train(Prodigy(parameters=alone, **options), alone, range(5))
    assert_identical(weights, [*alone, frozen])


def test_prodigy_leaves_out_a_whole_step_for_one_bad_gradient():
    weights = normal([(5, 3), (4,)], 0)
    train(optimizer := Prodigy(parameters=weights, **RISING), weights)
    before = [weight.copy() for weight in weights], optimizer.state_dict()
    gradients = gradients_for(weights, 3)
    gradients[1][0] = np.nan
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.apply_gradients(zip(weights, gradients, strict=True))
    assert_identical((weights, optimizer.state_dict()), before)


@pytest.mark.parametrize("option", [{"d0": 1.0}, {"d_coef": 2}, {"beta2": 0.9}, {"growth_rate": 2}])
def test_prodigy_refuses_groups_that_would_estimate_differently(option):
    optimizer = Prodigy(parameters=[np.ones(2)])
    with pytest.raises(ValueError, match=next(iter(option))):
        optimizer.add_param_group({"params": [np.ones(2)], **option})
    assert len(optimizer.state_dict()["state"]) == 1


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Adafactor, {"beta2_decay": 0.5}),
        (Adafactor, {"epsilon1": -1}),
        (Adafactor, {"clip_threshold": 0.5}),
        (ScheduleFreeAdamW, {"beta1": 0}),
        (ScheduleFreeAdamW, {"warmup_steps": 0.5}),
        (Prodigy, {"d0": 0}),
        (Prodigy, {"growth_rate": 0.5}),
        (Prodigy, {"beta3": 1}),
        (Prodigy, {"weight_decay": ol.regularizer.L1Decay(0.1)}),
    ],
)
def test_a_bad_option_is_named(cls, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cls(0.1, parameters=[np.ones(2)], **options)
