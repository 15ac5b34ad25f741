"""What is particular to Muon."""

import copy
from collections import defaultdict

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import AdamW, Muon
from tests.optimizer import reference
from tests.optimizer.common import assert_identical, normal, train, trained


def error_of_a_step(gradient, dtype=np.float32, ns_dtype=None, **options):
    weight, exact = np.zeros(gradient.shape, dtype), gradient.astype(np.float64)
    Muon(1.0, [weight], ns_dtype=ns_dtype, **options).apply_gradients([(weight, gradient)])
    expected = reference.muon(0 * exact, exact, defaultdict(float), 1, 1.0, **options)
    return np.linalg.norm(weight - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "shape", [(64, 64), (200, 33), (33, 200), (520, 515), (1, 40), (40, 1), (1, 1)]
)
@pytest.mark.parametrize("size", [1.0, 1e30, 1e-12])
def test_a_step_is_as_exact_as_the_type_of_the_iteration(shape, size):
    gradient = normal([shape], 0)[0] * size
    # Each of five rounds rounds a few times, and the polynomial's slope reaches 3.4.
    assert error_of_a_step(gradient) < 10 * 2.0**-7
    assert error_of_a_step(gradient, ns_dtype="float32") < 50 * 2.0**-23


@pytest.mark.parametrize("coefficients", [(1.5, -0.5, 0.0), (1.25, 0.25, -0.5)])
def test_the_last_coefficient_may_be_zero_or_negative(coefficients):
    gradient = normal([(5, 9)], 0)[0]
    assert error_of_a_step(gradient, np.float64, ns_coefficients=coefficients) < 1e-13


@pytest.mark.parametrize("epsilon", [1e-7, 0.0])
def test_a_zero_gradient_only_decays(epsilon):
    weight = np.ones((3, 2), np.float32)
    Muon(0.5, [weight], 0.5, ns_epsilon=epsilon).apply_gradients([(weight, 0 * weight)])
    assert (weight == 0.75).all()


def test_what_is_not_orthogonalized_gets_adamw():
    shapes = [(4, 3), (5,), (1, 3, 4), (3, 1, 1)]
    weights = normal(shapes, 0)
    groups = [{"params": weights[0], "orthogonalize": False}, {"params": weights[1:]}]
    train(Muon(0.01, groups, beta1=0.5), weights)
    assert_identical(weights, trained(AdamW, normal(shapes, 0), weight_decay=0.1, beta1=0.5))


def movement(parameter, gradient, **options):
    before = np.array(parameter)
    Muon(1.0, [parameter], 0.0, **options).apply_gradients([(parameter, gradient)])
    return np.array(parameter) - before


def fc_weight():
    with ol.static.program_guard(program := ol.static.Program()):
        ol.static.nn.fc(ol.static.data("x", [None, 4], "float64"), 16, bias_attr=False)
    return program.all_parameters()[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ol.nn.Linear(4, 16).to(dtype="float64").weight,
        lambda: copy.deepcopy(ol.nn.Linear(4, 16).to(dtype="float64")).weight,
        fc_weight,
    ],
    ids=["Linear", "copied", "fc"],
)
def test_a_layer_stored_as_inputs_by_outputs_moves_as_its_transpose_would(make):
    (gradient,) = normal([(16, 4)], 0, np.float64)
    expected = reference.muon(0 * gradient, gradient, defaultdict(float), 1, 1.0)
    np.testing.assert_allclose(movement(make(), gradient.T), expected.T, atol=1e-12)
    halved = movement(make(), gradient.T, weight_layout="out_in")
    np.testing.assert_allclose(halved, expected.T / 2, atol=1e-12)


@pytest.mark.parametrize("shape", [(4, 2, 3, 3), (24, 2, 3)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_kernel_is_orthogonalized_as_outputs_by_inputs(shape, order):
    (gradient,) = normal([shape], 0, np.float64)
    flat = gradient.reshape(len(gradient), -1)
    expected = reference.muon(0 * flat, flat, defaultdict(float), 1, 1.0).reshape(shape)
    np.testing.assert_allclose(
        movement(np.zeros(shape, order=order), gradient), expected, atol=1e-12
    )
    last = np.moveaxis(gradient, 0, -1)
    found = movement(np.zeros(last.shape, order=order), last, weight_layout="in_out")
    np.testing.assert_allclose(found, np.moveaxis(expected, 0, -1), atol=1e-12)


def test_a_skipped_step_moves_no_matrix():
    matrix, bias = np.ones((2, 2)), np.ones(2)
    optimizer = Muon(0.1, [matrix, bias], grad_clip=ol.nn.ClipGradByGlobalNorm(1))
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.apply_gradients([(matrix, np.eye(2)), (bias, [0.0, np.nan])])
    assert (matrix == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"adjust_lr_fn": "adamw"},
        {"ns_coefficients": (1.0, 2.0)},
        {"ns_steps": 1.5},
        {"weight_layout": "io"},
        {"momentum": 1.0},
        {"lazy_mode": True},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Muon(parameters=[{"params": np.ones((2, 2)), **options}])
