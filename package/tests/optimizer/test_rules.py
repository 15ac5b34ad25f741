"""What is particular to one element-wise rule."""

import math

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import ASGD, Lion, NAdam, Rprop


def feed(optimizer, weight, gradients):
    for gradient in gradients:
        optimizer.apply_gradients([(weight, gradient)])
    return weight


def test_asgd_forgets_a_huge_gradient():
    gradients = np.random.default_rng(0).standard_normal((20, 50), np.float32)
    gradients[5] *= 1e8
    weight = np.zeros(50, np.float32)
    optimizer = ASGD(1.0, 3, [weight])
    feed(optimizer, weight, gradients[:-1])[...] = 0
    feed(optimizer, weight, gradients[-1:])
    np.testing.assert_allclose(weight, -gradients[-3:].mean(0), atol=1e-6)


def test_asgd_stores_nothing_for_one_batch():
    weight = np.zeros(2)
    optimizer = ASGD(parameters=[weight])
    feed(optimizer, weight, [np.ones(2)])
    assert optimizer.state_dict()["state"] == {"0": {"step": 1}}


def test_asgd_resumes_in_the_middle_of_an_epoch():
    gradients = np.random.default_rng(0).standard_normal((9, 4))
    whole, half = np.zeros(4), np.zeros(4)
    feed(ASGD(0.1, 3, [whole]), whole, gradients)
    first, second = ASGD(0.1, 3, [half]), ASGD(0.1, 3, [half])
    feed(first, half, gradients[:4])
    second.set_state_dict(first.state_dict())
    assert feed(second, half, gradients[4:]).tolist() == whole.tolist()
    with pytest.raises(ValueError, match="shape"):
        ASGD(0.1, 2, [half]).set_state_dict(first.state_dict())


def test_lazy_asgd_keeps_each_rows_gradient_for_each_batch():
    table = np.zeros((2, 1))
    steps = [([0], 2.0), ([1], 4.0), ([1], 8.0), ([0], 16.0)]
    gradients = [ol.SparseRows(rows, np.array([[value]])) for rows, value in steps]
    feed(ASGD(1.0, 2, [table], lazy_mode=True), table, gradients)
    assert table.ravel().tolist() == [-2 - (2 + 16) / 2, -4 / 2 - (8 + 4) / 2]


def test_rprop_sees_the_signs_of_gradients_whose_product_underflows():
    weight = np.zeros(1, np.float32)
    gradients = np.full((3, 1), 1e-30, np.float32)
    assert feed(Rprop(1.0, parameters=[weight], etas=(0.5, 2)), weight, gradients) == -7


def test_lazy_rprop_starts_a_late_row_at_the_learning_rate():
    table = np.zeros((2, 1))
    gradients = [ol.SparseRows([row], np.ones((1, 1))) for row in (0, 1)]
    assert (feed(Rprop(0.5, parameters=[table], lazy_mode=True), table, gradients) == -0.5).all()


def test_a_group_may_have_its_own_etas():
    a, b = np.zeros(1), np.zeros(1)
    optimizer = Rprop(1.0, parameters=[{"params": a, "etas": [0.5, 3]}, {"params": b}])
    for _ in range(2):
        optimizer.apply_gradients([(a, [1.0]), (b, [1.0])])
    assert (a[0], b[0]) == (-4, -2.2)


@pytest.mark.parametrize("cls", [Lion, Rprop])
def test_a_sign_does_not_hide_a_nan(cls):
    weight = np.zeros(1)
    with pytest.warns(RuntimeWarning, match="not finite"):
        feed(cls(parameters=[weight]), weight, [[np.nan]])
    assert np.isfinite(weight)


@pytest.mark.parametrize("step", [30, 200, 5000])
def test_nadam_late_in_training_uses_the_whole_product(step):
    weight, one = np.zeros(1), np.ones(1)
    optimizer = NAdam(1.0, 0.99, 0.0, 0.0, 1.0, [weight])
    optimizer.set_state_dict({"state": {"0": {"step": step - 1, "moment1": one, "moment2": one}}})
    mu = [0.99 * (1 - 0.5 * 0.96**i) for i in range(1, step + 2)]
    expected = mu[-1] / (1 - math.prod(mu)) + (1 - mu[-2]) / (1 - math.prod(mu[:-1]))
    assert feed(optimizer, weight, [one])[0] == pytest.approx(-expected, rel=1e-14)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Rprop, {"etas": (1.2, 0.5)}),
        (Rprop, {"etas": 0.5}),
        (Rprop, {"learning_rate_range": (0, 1)}),
        (ASGD, {"batch_num": 0}),
        (ASGD, {"batch_num": 1.5}),
        (NAdam, {"momentum_decay": -1}),
        (ol.optimizer.Adadelta, {"rho": 1.5}),
        (ol.optimizer.Adagrad, {"initial_accumulator_value": -1}),
    ],
)
def test_a_bad_option_is_named(cls, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cls(0.1, parameters=[np.ones(2)], **options)
