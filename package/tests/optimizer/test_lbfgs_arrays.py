"""LBFGS with a closure that returns the gradients, and the reasons for which it stops."""

import itertools

import numpy as np
import pytest
from scipy import optimize, sparse, special

import oarlock as ol
from oarlock.optimizer import LBFGS
from tests.optimizer.common import assert_identical

WOLFE = {"line_search_fn": "strong_wolfe"}


def rosenbrock(x):
    return optimize.rosen(x), optimize.rosen_der(x)


def logistic(seed, lowest):
    """A mean loss whose features have scales from ``10**lowest`` to 1."""
    random, scales = np.random.default_rng(seed), np.logspace(lowest, 0, 40)
    features = random.normal(size=(300, 40))
    signs = np.sign(features @ random.normal(size=40) / 3 + random.normal(size=300))
    rows = features * scales * signs[:, None]

    def loss_and_gradient(w):
        margins = rows @ w
        loss = np.logaddexp(0, -margins).mean() + 1e-6 * w @ w / 2
        return loss, 1e-6 * w - special.expit(-margins) @ rows / len(rows)

    return loss_and_gradient


def solved(function, start, **options):
    """Return the optimizer after one step, the point, and the number of evaluations."""
    x, calls = np.array(start), itertools.count()

    def closure():
        next(calls)
        return function(x)

    optimizer = LBFGS(parameters=x, **{"max_iter": 10**4, **options})
    optimizer.step(closure)
    return optimizer, x, next(calls)


@pytest.mark.parametrize("search", [{}, WOLFE], ids=["fixed", "wolfe"])
def test_returned_gradients_act_as_held_ones(search):
    held = ol.Parameter(np.array([-1.2, 1.0, 0.5]))

    def closure():
        loss, held.grad = rosenbrock(held.numpy())
        return loss

    LBFGS(0.5, 12, parameters=[held], **search).step(closure)
    _, x, _ = solved(rosenbrock, [-1.2, 1.0, 0.5], learning_rate=0.5, max_iter=12, **search)
    assert_identical(x, held.numpy())


def test_it_fits_a_nest_with_complex_and_sparse_leaves():
    random = np.random.default_rng(0)
    matrix, target = random.normal(size=(2, 9, 3)), random.normal(size=(2, 9))
    matrix, target = matrix[0] + 1j * matrix[1], target[0] + 1j * target[1]
    z, table, idle = np.zeros(3, complex), np.ones((2, 2), np.float32), np.ones(1)
    buffer = np.empty_like(z)  # the same array is returned each time

    def closure():
        residual = matrix @ z - target
        buffer[:] = 2 * matrix.conj().T @ residual
        rows = sparse.csr_array(table * [[0], [2]])
        loss = np.vdot(residual, residual).real + table[1] @ table[1]
        return loss, {"rest": (rows, None), "z": buffer}

    optimizer = LBFGS(parameters={"z": z, "rest": [table, idle]}, **WOLFE)
    first = closure()[0]
    assert optimizer.step(closure) == first
    np.testing.assert_allclose(z, np.linalg.lstsq(matrix, target)[0], atol=1e-4)
    np.testing.assert_allclose(table, [[1, 1], [0, 0]], atol=1e-4)
    assert idle.item() == 1


def test_a_closure_may_return_pairs_for_some_of_the_parameters():
    a, b = np.zeros(2), np.zeros(2)
    LBFGS(parameters=[a, b]).step(lambda: (((b - 3) ** 2).sum(), [(b, 2 * (b - 3))]))
    np.testing.assert_allclose([a, b], [[0, 0], [3, 3]])


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (1.0, TypeError, r"must return \(loss, gradients\)"),
        ((1.0, {"w": np.ones(2)}, 3), TypeError, r"must return \(loss, gradients\)"),
        ((1.0, {}), ValueError, "closure's result has no gradient at 'w'"),
        ((1.0, {"w": np.ones(3)}), ValueError, "parameter w has shape"),
        ((1.0, {"w": None}), ValueError, "no parameter a gradient"),
        ((np.ones(2), {"w": np.ones(2)}), TypeError, "one real number"),
        ((np.complex128(1), {"w": np.ones(2)}), TypeError, "one real number"),
    ],
)
def test_a_wrong_result_is_refused(result, error, message):
    w = np.ones(2)
    optimizer = LBFGS(parameters={"w": w})
    with pytest.raises(error, match=message):
        optimizer.step(lambda: result)
    assert (w.tolist(), optimizer.stop_reason) == ([1, 1], None)


def in_float32(x):
    loss, gradient = rosenbrock(x)
    return np.float32(loss + 100), gradient


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (rosenbrock, {"tolerance_grad": 1e-3, "tolerance_change": 0}, "tolerance_grad"),
        (rosenbrock, {"tolerance_grad": 0}, "tolerance_change"),
        (rosenbrock, {"max_iter": 3, "max_eval": 99}, "max_iter"),
        (rosenbrock, {"max_eval": 3}, "max_eval"),
        (rosenbrock, {"learning_rate": 0}, "zero_rate"),
        (in_float32, {"tolerance_grad": 0, "tolerance_change": 0}, "rounding"),
    ],
)
def test_it_says_why_it_stopped(function, options, reason):
    optimizer, x, calls = solved(function, [-1.2, 1.0], **options, **WOLFE)
    assert optimizer.stop_reason == reason
    assert np.allclose(x, 1, atol=0.02) == reason.startswith(("tolerance", "rounding"))
    assert calls < 150


@pytest.mark.parametrize(
    ("function", "options", "reason", "message"),
    [
        (lambda x: (x @ x, -2 * x), WOLFE, "line_search_failed", "gradient is that of the loss"),
        (lambda x: (x @ x, 2 * x + [5, 0]), WOLFE, "line_search_failed", "gradient is that of"),
        (lambda x: (x @ x, -2 * x), {"max_iter": 1, **WOLFE}, "line_search_failed", "gradient"),
        (lambda x: (x.sum(), np.ones(2)), WOLFE, "line_search_failed", "has a minimum"),
        (
            lambda x: (x @ x, 2 * x),
            {"learning_rate": 9, "max_iter": 5},
            "loss_rose",
            "strong_wolfe",
        ),
        (lambda x: (np.nan, x), WOLFE, "not_finite", "not finite"),
    ],
)
def test_a_failure_has_a_reason_and_a_warning(function, options, reason, message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        optimizer, _, calls = solved(function, [1.0, 2.0], **options)
    assert (optimizer.stop_reason, caught[0].filename) == (reason, __file__)
    assert calls < 200


def test_a_jump_to_an_equal_loss_is_not_taken_for_convergence():
    _, x, _ = solved(lambda x: (x @ x, 2 * x), [0.5])
    assert x.item() == 0


def test_steps_after_convergence_stay_there_and_do_not_warn():
    function = logistic(0, -1)
    optimizer, x, _ = solved(function, np.zeros(40, np.float32), **WOLFE)
    for _ in range(3):
        optimizer.step(lambda: function(x))
        LBFGS(parameters=x, **WOLFE).step(lambda: function(x))
    assert optimizer.stop_reason in ("tolerance_grad", "tolerance_change", "rounding")
    assert abs(function(x)[1]).max() < 1e-4


@pytest.mark.parametrize(
    "problems",
    [
        [(rosenbrock, np.tile([-1.2, 1.0], 50))],
        [(logistic(seed, -2), np.zeros(40)) for seed in range(4)],  # each count is chaotic
    ],
    ids=["Rosenbrock", "logistic"],
)
def test_it_needs_about_as_many_evaluations_as_scipy(problems):
    ours = theirs = 0
    for function, start in problems:
        options = {"ftol": 0, "gtol": 1e-5, "maxcor": 10}
        theirs += optimize.minimize(
            function, start, jac=True, method="L-BFGS-B", options=options
        ).nfev
        limits = {"tolerance_change": 0, "tolerance_grad": 1e-5, "history_size": 10}
        _, x, calls = solved(function, start, **limits, **WOLFE)
        assert abs(function(x)[1]).max() <= 1e-5
        ours += calls
    assert ours <= 1.2 * theirs
